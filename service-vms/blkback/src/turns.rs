//! Shares BlkBack's time evenly among those who want it, whatever they send. Trusts nobody.
//!
//! Each party has a clock that counts the time that has been spent on it, and one that is ahead of
//! another waits for it. A guest with one request at a time never has any waiting while it looks at
//! the last reply, and a flood would take each of those moments for a long batch. So such a guest
//! is expected back for a short while, during which those who ask for much more keep waiting.
//!
//! All times count from any fixed start.

use std::collections::BTreeMap;
use std::time::Duration;

/// A party may be this far ahead, so that the requests of equals share a batch and its flush.
const TOLERANCE: Duration = Duration::from_millis(1);
/// A party whose last turn had this many units shares no batch, so that its time is known exactly.
const LARGE_TURN: u32 = 16;
/// One that has been away is at most this far behind.
const CREDIT: Duration = Duration::from_millis(20);
/// Time that is spent on work in the background counts this many times.
const BACKGROUND_WEIGHT: u32 = 8;
/// A guest is expected for this many times as long as its last turn took.
const PATIENCE: u32 = 5;
const MAX_PATIENCE: Duration = Duration::from_millis(50);
/// Together with the waits for it, a guest takes at most this many times as long as a flood.
const MAX_LEAD: u32 = 3;
/// After this many vain waits in a row, only every [`RETRY`]th turn is followed by one.
const MAX_MISSES: u32 = 4;
const RETRY: u32 = 16;
/// A party has company for this long after another's turn.
const COMPANY: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Party {
    /// This stands for all the disks of a domain.
    Guest(u16),
    /// This stands for a Toolstack's imports, exports and own volumes.
    Toolstack(u16),
    Requests,
    Reclaiming,
}

impl Party {
    pub fn is_background(self) -> bool {
        !matches!(self, Self::Guest(_))
    }
}

#[derive(Default)]
struct Clock {
    spent: Duration,
    /// This is the size of its last turn.
    units: u32,
    turns: u32,
    misses: u32,
    /// Another party has been held since its last turn, although it had nothing waiting.
    is_awaited: bool,
    /// Its last turn ended then.
    ended: Duration,
    expected_until: Duration,
    /// Others may wait this much longer for it before its clock counts that.
    free_wait: Duration,
}

impl Clock {
    /// The guest has come back while another party was held for it.
    fn settle(&mut self, now: Duration) {
        self.misses = if now <= self.expected_until { 0 } else { self.misses.saturating_add(1) };
        let wait = now.min(self.expected_until).saturating_sub(self.ended);
        self.spent += wait.saturating_sub(self.free_wait) / MAX_LEAD;
        self.free_wait = self.free_wait.saturating_sub(wait);
    }
}

#[derive(Default)]
pub struct Turns {
    clocks: BTreeMap<Party, Clock>,
    /// These guests may be expected.
    expected: Vec<Party>,
    /// These guests are having their turn, which began then.
    served: (Vec<Party>, Duration),
    /// Other lanes have blocked that turn for this long.
    blocked: Duration,
    /// This is the latest that the slowest clock of those that wanted a turn has been.
    floor: Duration,
    /// These are the two parties that had the last turns, and when.
    latest: [Option<(Party, Duration)>; 2],
}

pub struct Choice {
    /// These may have a turn now.
    pub chosen: Vec<Party>,
    /// If some are held, choose again by then.
    pub again: Option<Duration>,
}

impl Turns {
    /// Chooses among the parties that have work waiting, each of which is named once.
    pub fn choose(&mut self, now: Duration, waiting: &[Party]) -> Choice {
        for party in waiting {
            let clock = self.clocks.entry(*party).or_default();
            clock.spent = clock.spent.max(self.floor.saturating_sub(CREDIT));
            if std::mem::take(&mut clock.is_awaited) {
                clock.settle(now);
            }
        }
        let clocks = &mut self.clocks;
        let is_due = |party: &Party| clocks.get(party).is_some_and(|it| now < it.expected_until);
        self.expected.retain(|party| is_due(party) && !waiting.contains(party));
        let spent = |party: &Party| clocks[party].spent;
        let Some(slowest) = waiting.iter().map(spent).min() else {
            return Choice { chosen: Vec::new(), again: None };
        };
        self.floor = self.floor.max(self.expected.iter().map(spent).fold(slowest, Duration::min));

        let mut choice = Choice { chosen: Vec::new(), again: None };
        let mut free = Vec::with_capacity(waiting.len());
        for &party in waiting {
            let Clock { spent, units, .. } = clocks[&party];
            let is_background = party.is_background();
            let outranks = |other: &Clock| {
                other.spent + TOLERANCE < spent && (is_background || 2 * other.units <= units)
            };
            let other = self.expected.iter().find(|other| outranks(&clocks[other]));
            match other.and_then(|other| clocks.get_mut(other)) {
                Some(other) => {
                    other.is_awaited = true;
                    choice.again = choice.again.into_iter().chain([other.expected_until]).min();
                }
                None => free.push((party, spent)),
            }
        }
        let Some(&(first, slowest)) = free.iter().min_by_key(|(_, spent)| *spent) else {
            return choice;
        };
        let is_small = |party| clocks[&party].units < LARGE_TURN;
        for (party, spent) in free {
            if party == first || is_small(first) && is_small(party) && spent <= slowest + TOLERANCE
            {
                choice.chosen.push(party);
            } else {
                choice.again = Some(now);
            }
        }
        self.served.0.extend(choice.chosen.iter().filter(|party| !party.is_background()));
        (self.served.1, self.blocked) = (now, Duration::ZERO);
        choice
    }

    /// Lists the guests that are having their turn or are expected.
    fn active(&self, now: Duration) -> impl Iterator<Item = (Party, &Clock)> {
        let clock = |party: &Party| Some((*party, self.clocks.get(party)?));
        let expected = self.expected.iter().filter_map(clock);
        self.served
            .0
            .iter()
            .filter_map(clock)
            .chain(expected.filter(move |it| now < it.1.expected_until))
    }

    /// Says until when a party of another lane must wait for this lane's guests, before a turn that
    /// would block them. A guest that `blocks` too is waited for only by one that asks for much more.
    pub fn holds(
        &mut self,
        now: Duration,
        party: Party,
        blocks: impl Fn(Party) -> bool,
    ) -> Option<Duration> {
        let &Clock { spent, units, .. } = self.clocks.get(&party)?;
        let (other, clock) = self.active(now).find(|&(other, clock)| {
            let outranks = party.is_background() || !blocks(other) || 2 * clock.units <= units;
            other != party && clock.spent + TOLERANCE < spent && outranks
        })?;
        let lead = spent - clock.spent - TOLERANCE;
        let until = clock.expected_until.clamp(now + TOLERANCE, now + lead.max(TOLERANCE));
        self.clocks.get_mut(&other)?.is_awaited |= !self.served.0.contains(&other);
        Some(until)
    }

    /// Counts the time of a turn in another lane, which has blocked this one.
    pub fn bear(&mut self, now: Duration, party: Party, units: u32, time: Duration) {
        let is_idle = self.active(now).next().is_none();
        let clock = self.clocks.entry(party).or_default();
        let weight = if party.is_background() { BACKGROUND_WEIGHT } else { 1 };
        clock.spent = clock.spent.max(self.floor.saturating_sub(CREDIT)) + time * weight;
        clock.units = units;
        if is_idle {
            self.floor = self.floor.max(clock.spent);
        }
        // The turn under way here has been waiting meanwhile, which is not its own time.
        self.blocked += time.min(now.saturating_sub(self.served.1));
    }

    /// Whether `party` should keep its turn short, because another has had one lately.
    pub fn has_company(&self, party: Party, now: Duration) -> bool {
        self.latest.iter().flatten().any(|&(other, when)| other != party && now < when + COMPANY)
    }

    /// Divides the time of a turn that has just ended among its parties, by their units of work.
    pub fn charge(&mut self, began: Duration, now: Duration, shares: &[(Party, u32)]) {
        let all: u32 = shares.iter().map(|(_, units)| units).sum();
        let whole = (now - began).saturating_sub(std::mem::take(&mut self.blocked));
        self.served.0.clear();
        for &(party, units) in shares.iter().filter(|(_, units)| *units > 0) {
            let (time, clock) = (whole * units / all, self.clocks.entry(party).or_default());
            (clock.units, clock.turns) = (units, clock.turns.wrapping_add(1));
            if let Party::Guest(_) = party {
                (clock.spent, clock.ended) = (clock.spent + time, now);
                clock.free_wait = (clock.free_wait + time * (MAX_LEAD - 1)).min(CREDIT);
                if clock.misses < MAX_MISSES || clock.turns.is_multiple_of(RETRY) {
                    clock.expected_until = now + ((now - began) * PATIENCE).min(MAX_PATIENCE);
                    self.expected.push(party);
                }
            } else {
                clock.spent += time * BACKGROUND_WEIGHT;
            }
            if self.latest[0].is_some_and(|(other, _)| other != party) {
                self.latest[1] = self.latest[0];
            }
            self.latest[0] = Some((party, now));
        }
    }

    pub fn forget(&mut self, party: Party) {
        self.clocks.remove(&party);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A party whose turns have that many units and microseconds, with pauses of that many between.
    struct Load(Party, u32, u64, u64);

    /// Returns each load's turns in a second, as a part of those that it has alone.
    fn kept<const N: usize>(loads: [Load; N]) -> [f64; N] {
        let micros = Duration::from_micros;
        let (mut turns, mut now) = (Turns::default(), Duration::ZERO);
        let (mut ready, mut counts) = ([now; N], [0; N]);
        while now < Duration::from_secs(1) {
            let waiting = (0..N).filter(|&index| ready[index] <= now).map(|index| loads[index].0);
            let Choice { chosen, again } = turns.choose(now, &Vec::from_iter(waiting));
            let served = Vec::from_iter((0..N).filter(|&index| chosen.contains(&loads[index].0)));
            let began = now;
            now += served.iter().map(|&index| micros(loads[index].2)).sum();
            turns.charge(
                began,
                now,
                &Vec::from_iter(served.iter().map(|&it| (loads[it].0, loads[it].1))),
            );
            for &index in &served {
                (ready[index], counts[index]) = (now + micros(loads[index].3), counts[index] + 1);
            }
            if served.is_empty() {
                now = ready.into_iter().chain(again).filter(|time| *time > now).min().unwrap();
            }
        }
        std::array::from_fn(|index| {
            (counts[index] * (loads[index].2 + loads[index].3)) as f64 / 1e6
        })
    }

    const FLOOD: Load = Load(Party::Guest(1), 40, 4000, 0);

    #[test]
    fn a_guest_with_one_request_at_a_time_keeps_half_beside_a_flood() {
        let [flood, modest] = kept([FLOOD, Load(Party::Guest(2), 1, 100, 100)]);
        assert!(modest > 0.5 && flood > 0.3, "{modest} {flood}");
    }

    #[test]
    fn two_floods_get_the_same_time_whatever_their_requests_cost() {
        let [one, other] = kept([FLOOD, Load(Party::Guest(2), 40, 500, 0)]);
        assert!(one > 0.45 && other > 0.45, "{one} {other}");
    }

    #[test]
    fn a_guest_that_dawdles_leaves_a_flood_a_quarter() {
        let [flood, _] = kept([FLOOD, Load(Party::Guest(2), 1, 100, 490)]);
        assert!(flood > 0.24, "{flood}");
    }

    #[test]
    fn a_guest_that_seldom_asks_costs_a_flood_little() {
        let [flood, _] = kept([FLOOD, Load(Party::Guest(2), 1, 100, 5000)]);
        assert!(flood > 0.9, "{flood}");
    }

    #[test]
    fn work_in_the_background_gives_way_but_goes_on() {
        for guest in [Load(Party::Guest(2), 1, 100, 100), FLOOD] {
            let [reclaiming, guest] = kept([Load(Party::Reclaiming, 1, 10_000, 0), guest]);
            assert!(guest > 0.8 && reclaiming > 0.04, "{guest} {reclaiming}");
        }
    }
}
