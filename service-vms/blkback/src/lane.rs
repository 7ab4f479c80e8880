//! One vCPU's part of the work: it serves the rings that it was given, with a buffer of its own and
//! its own queue to the disks. Trusts no frontend.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use linux_agent::vcpus;
use parking_lot::MutexGuard;

use crate::batch::{Batch, SHORT_TURN, Served, Turn};
use crate::devices::{BELL, RingId, Waker};
use crate::shared::Shared;
use crate::turns::Party;

pub struct Lane {
    index: usize,
    batch: Batch,
    pub waker: Arc<Waker>,
}

/// What has come of one look at a lane's rings.
pub struct Round {
    /// These have had their turn, or are to have it now if they are no rings.
    pub chosen: Vec<Party>,
    /// If work is left, this is when to come back to it.
    pub again: Option<Duration>,
    /// Some lane has found a broken ring.
    pub has_broken: bool,
}

impl Lane {
    pub fn new(index: usize) -> Result<Self> {
        Ok(Self { index, batch: Batch::new()?, waker: Arc::new(Waker::new()?) })
    }

    /// Serves its rings for ever. The first lane has BlkBack's other work too, and does not use this.
    pub fn run(mut self, shared: &Shared) -> Result<Infallible> {
        vcpus::pin(self.index)?;
        loop {
            let again = self.take_turn(shared, &[])?.again;
            let timeout = again.map(|again| again.saturating_sub(shared.storage.lock().now()));
            self.wait(shared, timeout)?;
        }
    }

    /// Serves the rings whose turn it is. The `chores` compete with them.
    pub fn take_turn(&mut self, shared: &Shared, chores: &[Party]) -> Result<Round> {
        let (_rings, mut storage) = (shared.rings.read(), shared.storage.lock());
        let began = storage.now();
        let mut demand = storage.devices.demand(self.index, began);
        let mut waiting = Vec::from_iter(demand.ready.iter().map(|(party, _)| *party));
        waiting.dedup();
        waiting.extend(chores);
        let choice = storage.rota.choose(self.index, began, &waiting);

        let turn = |rings: &[(Party, RingId)]| {
            let party = Some(rings[0].0).filter(|party| choice.chosen.contains(party))?;
            let is_short = waiting.len() > 1 || storage.rota.has_company(party, began);
            let (rings, most_units) = (
                rings.iter().map(|(_, id)| *id).collect(),
                if is_short { SHORT_TURN } else { u32::MAX },
            );
            Some(Turn { party, rings, most_units, units: 0 })
        };
        let mut turns =
            Vec::from_iter(demand.ready.chunk_by(|one, next| one.0 == next.0).filter_map(turn));
        if !turns.is_empty() {
            let before = (storage.version(), storage.devices.pause_changes);
            let Served { was_alone, ports } =
                self.batch.serve(shared, &mut storage, &mut turns, began)?;
            let shares = Vec::from_iter(turns.iter().map(|turn| (turn.party, turn.units)));
            let now = storage.now();
            storage.rota.charge(self.index, began..now, &shares, was_alone);
            // A guest that is woken may take this CPU, and that time is no part of its turn.
            MutexGuard::unlocked(&mut storage, || ports.iter().try_for_each(|port| port.notify()))?;
            if self.index > 0 && before != (storage.version(), storage.devices.pause_changes) {
                storage.devices.wake(0);
            }
            // A ring that has no more requests goes to rest here, which saves a round of the loop.
            let now = storage.now();
            demand = storage.devices.demand(self.index, now);
        }
        let is_more = !choice.chosen.is_empty() && !demand.ready.is_empty();
        let times = [is_more.then_some(began), choice.again, demand.opens];
        let (again, has_broken) =
            (times.into_iter().flatten().min(), !storage.devices.broken.is_empty());
        Ok(Round { chosen: choice.chosen, again, has_broken })
    }

    /// Sleeps until there is work or the time is up, and returns the keys of what has woken it.
    pub fn wait(&self, shared: &Shared, timeout: Option<Duration>) -> Result<Vec<u64>> {
        let ready = self.waker.poller.wait(timeout)?;
        if ready.contains(&BELL) {
            self.waker.bell.clear();
        }
        for id in ready.iter().copied().filter_map(RingId::from_key) {
            // The port must be closed by the time that its device is.
            let _rings = shared.rings.read();
            let port = shared.storage.lock().devices.rouse(id);
            port.map(|port| port.clear()).transpose()?;
        }
        Ok(ready)
    }
}
