//! How a client ends a migration, so that one host runs the guest and the other forgets it.
//!
//! The target alone decides. It takes the guest only after the source has given it away, and the
//! source then does as the target has said. Each step can be repeated, so a client that is cut off
//! calls [`settle`] later.

use crate::{MoveState, MoveStep};

/// The guest is suspended once a round has been this small, or after so many rounds.
const LITTLE: u64 = 1 << 20;
const MAX_LIVE_ROUNDS: usize = 8;

/// Takes a step of the migration on one host.
pub type Host<'a, E> = &'a dyn Fn(MoveStep) -> Result<MoveState, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Moved,
    Stayed,
    /// The source has given the guest away, and the target knows nothing of that migration.
    Unknown,
}

/// Is called once the target has received the last round.
pub fn hand_over<E>(source: Host<E>, target: Host<E>) -> Result<Outcome, E> {
    match source(MoveStep::Give) {
        Ok(MoveState::Given) => settle(source, target),
        Ok(_) => call_off(source, target),
        Err(error) => call_off(source, target).and(Err(error)),
    }
}

/// Ends a migration whose source has given the guest away.
pub fn settle<E>(source: Host<E>, target: Host<E>) -> Result<Outcome, E> {
    follow(target(MoveStep::Take)?, source, target)
}

/// Undoes a migration, unless the target has taken the guest.
pub fn call_off<E>(source: Host<E>, target: Host<E>) -> Result<Outcome, E> {
    // A guest that has not been given away need not wait for the target.
    let at_source = source(MoveStep::Cancel);
    match (follow(target(MoveStep::Cancel)?, source, target)?, at_source) {
        (Outcome::Unknown, Ok(MoveState::Over)) => Ok(Outcome::Stayed),
        (outcome, _) => Ok(outcome),
    }
}

fn follow<E>(verdict: MoveState, source: Host<E>, target: Host<E>) -> Result<Outcome, E> {
    let (step, outcome) = match verdict {
        MoveState::Arrived => (MoveStep::Finish, Outcome::Moved),
        MoveState::Discarded => (MoveStep::Resume, Outcome::Stayed),
        _ => return Ok(Outcome::Unknown),
    };
    source(step)?;
    // The target keeps its verdict for as long as the source may ask for it.
    target(MoveStep::Finish).map(|_| outcome)
}

/// Another live round helps only while the rounds shrink. `rounds` has the bytes of each so far.
pub fn is_time_to_stop(rounds: &[u64]) -> bool {
    match *rounds {
        [] => false,
        [.., before, last] if last > before / 4 * 3 => true,
        [.., last] => last <= LITTLE || rounds.len() >= MAX_LIVE_ROUNDS,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn live_rounds_go_on_while_they_shrink_and_much_is_left() {
        let stops = |mib: &[u64]| is_time_to_stop(&Vec::from_iter(mib.iter().map(|mib| mib << 20)));
        assert!(!stops(&[]) && !stops(&[900]) && !stops(&[900, 40, 20]));
        assert!(
            stops(&[900, 1]) && stops(&[900, 40, 38]) && stops(&[900, 400, 200, 90, 40, 20, 9, 4])
        );
    }
}
