//! Decides whose turn it is in each lane. Trusts nobody.
//!
//! Each lane shares its own time, with [`Turns`] of its own. But a turn that changes the pool keeps
//! all lanes from the disks, and so counts in each. The party of such a turn, and all work in the
//! background, gets its next only when it is due in the other lanes too.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use crate::turns::{Choice, Party, Turns};

pub struct Rota {
    lanes: Vec<Turns>,
    /// The last turns of these guests in these lanes have kept the other lanes waiting.
    blockers: BTreeSet<(Party, usize)>,
}

impl Rota {
    pub fn new(lanes: usize) -> Self {
        Self { lanes: (0..lanes).map(|_| Turns::default()).collect(), blockers: BTreeSet::new() }
    }

    /// Chooses among the parties that have work waiting in a lane, each of which is named once.
    pub fn choose(&mut self, lane: usize, now: Duration, waiting: &[Party]) -> Choice {
        if self.lanes.len() == 1 {
            return self.lanes[0].choose(now, waiting);
        }
        let (mut free, mut again) = (Vec::new(), None);
        for &party in waiting {
            let blocks = party.is_background() || self.blockers.contains(&(party, lane));
            let others = self.lanes.iter_mut().enumerate().filter(|it| blocks && it.0 != lane);
            let held = others.filter_map(|(index, turns)| {
                turns.holds(now, party, |other| self.blockers.contains(&(other, index)))
            });
            match held.max() {
                Some(until) => again = again.into_iter().chain([until]).min(),
                None => free.push(party),
            }
        }
        let choice = self.lanes[lane].choose(now, &free);
        Choice { again: again.into_iter().chain(choice.again).min(), ..choice }
    }

    /// Whether `party` should keep its turn short, because another has had one lately.
    pub fn has_company(&self, party: Party, now: Duration) -> bool {
        self.lanes.iter().any(|turns| turns.has_company(party, now))
    }

    /// Counts a turn that has just ended. If it `was_alone`, no other lane could use the disks.
    pub fn charge(
        &mut self,
        lane: usize,
        time: Range<Duration>,
        shares: &[(Party, u32)],
        was_alone: bool,
    ) {
        self.lanes[lane].charge(time.start, time.end, shares);
        if self.lanes.len() == 1 {
            return;
        }
        let all: u32 = shares.iter().map(|(_, units)| units).sum();
        for &(party, units) in shares.iter().filter(|(_, units)| *units > 0) {
            if was_alone || party.is_background() {
                self.blockers.insert((party, lane));
                for (_, turns) in self.lanes.iter_mut().enumerate().filter(|it| it.0 != lane) {
                    turns.bear(time.end, party, units, (time.end - time.start) * units / all);
                }
            } else {
                self.blockers.remove(&(party, lane));
            }
        }
    }

    pub fn forget(&mut self, party: Party) {
        self.lanes.iter_mut().for_each(|turns| turns.forget(party));
        self.blockers.retain(|(other, _)| *other != party);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A party in a lane of its own. Its turns have that many units and microseconds, with pauses
    /// of that many between, and may keep the other lane from the disks.
    struct Load(Party, u32, u64, u64, bool);

    /// Returns each load's turns in a second, as a part of those that it has alone.
    fn kept(loads: [Load; 2]) -> [f64; 2] {
        let micros = Duration::from_micros;
        let (mut rota, mut counts) = (Rota::new(2), [0; 2]);
        let (mut next, mut turns) = ([Duration::ZERO; 2], [None::<Duration>; 2]);
        while let lane = usize::from(next[1] < next[0])
            && next[lane] < Duration::from_secs(1)
        {
            let (now, Load(party, units, time, pause, is_alone)) = (next[lane], &loads[lane]);
            if let Some(began) = turns[lane].take() {
                rota.charge(lane, began..now, &[(*party, *units)], *is_alone);
                (next[lane], counts[lane]) = (now + micros(*pause), counts[lane] + 1);
                continue;
            }
            let Choice { chosen, again } = rota.choose(lane, now, &[*party]);
            let must_wait = turns[1 - lane].is_some() && (*is_alone || loads[1 - lane].4);
            turns[lane] = chosen.first().map(|_| now);
            next[lane] = match turns[lane] {
                Some(_) => micros(*time) + if must_wait { next[1 - lane] } else { now },
                None => again.unwrap(),
            };
        }
        [0, 1].map(|lane| (counts[lane] * (loads[lane].2 + loads[lane].3)) as f64 / 1e6)
    }

    const MODEST: Load = Load(Party::Guest(2), 1, 100, 100, false);
    const FLOOD: Load = Load(Party::Guest(1), 40, 4000, 0, false);
    const FILLING: Load = Load(Party::Guest(3), 40, 4000, 0, true);

    #[test]
    fn lanes_that_leave_the_pool_as_it_is_do_not_slow_each_other() {
        let [flood, modest] = kept([FLOOD, MODEST]);
        assert!(flood > 0.99 && modest > 0.99, "{flood} {modest}");
    }

    #[test]
    fn a_flood_of_first_writes_leaves_a_guest_in_another_lane_its_share() {
        for guest in [MODEST, Load(Party::Guest(2), 1, 100, 100, true), FLOOD] {
            let [filling, guest] = kept([FILLING, guest]);
            assert!(guest > 0.4 && filling > 0.24, "{guest} {filling}");
        }
    }

    #[test]
    fn work_in_the_background_gives_way_to_every_lane_but_goes_on() {
        for guest in [MODEST, FLOOD] {
            let [reclaiming, guest] = kept([Load(Party::Reclaiming, 1, 10_000, 0, true), guest]);
            assert!(guest > 0.8 && reclaiming > 0.04, "{guest} {reclaiming}");
        }
    }
}
