//! In a Mover's place: random calls with a move under way, mostly on the domain that it moves.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::string::String;

use fastrand::Rng;
use nanos::abi::{Class, sys};
use nanos::{DomId, XEN};

use crate::arguments::{Arguments, COMMANDS, edgy};
use crate::domains;

const CALLS: u32 = 2000;
/// These would end the move, so they come only near the end.
const FINAL: [u32; 2] = [sys::XOAR_note_move, sys::XOAR_seal];

/// Says how often each command has succeeded. The domain's id picks the arguments.
pub fn report(arguments: &Arguments, own: DomId, class: Class) -> String {
    let (rng, mut successes) = (&mut Rng::with_seed(own.into()), BTreeMap::<u32, u32>::new());
    probe_mover::note(own, class, sys::XOAR_MOVE_begin).expect("beginning");
    for call in 0..CALLS {
        let target = if rng.u8(..4) > 0 { own } else { domains::any(rng) };
        let command = match rng.u8(..8) {
            0 => {
                let _ = XEN.populate(target, &mut [edgy(rng)], rng.u32(..4));
                sys::XOAR_copy_in
            }
            1..6 => rng.u32(sys::XOAR_note_move..=sys::XOAR_set_state),
            _ => rng.u32(..COMMANDS),
        };
        let is_due = !FINAL.contains(&command) || call > CALLS / 10 * 9;
        if is_due && arguments.call(rng, command, target).is_ok() {
            *successes.entry(command).or_default() += 1;
        }
    }
    successes
        .iter()
        .fold(String::new(), |all, (command, count)| format!("{all}succeeded {command} {count};"))
}
