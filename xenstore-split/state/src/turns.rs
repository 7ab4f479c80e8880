//! Gives clients their turns, one request each. Trusts no guest to be brief.

use crate::notice::Reason;
use crate::quota::Refusal;
use crate::store::Store;
use alloc::vec::Vec;
use core::time::Duration;
use tainted::Tainted;
use xenstore_mailbox::Job;
use xenstore_wire::{DomId, Errno, Message};

/// A guest whose request hangs Logic holds everyone up until the watchdog fires. It then waits
/// this long, counted from the start of that request, before it can do so again.
const REST: Duration = Duration::from_secs(8);

/// Turns are fair only if they are short. A guest waits a microsecond for each byte of nodes that
/// its request went through beyond these.
const FREE_WORK: usize = 32 * 1024;

impl Store {
    /// Serves one request, of the next client in turn that has one, and says whether there was
    /// any. `logic` carries a job to Logic and returns its step, or `None` if it failed.
    /// After `true`, Logic must be rolled back before the next call.
    pub fn serve_next(
        &mut self,
        now: Duration,
        mut logic: impl FnMut(&Job) -> Option<Tainted<Vec<u8>>>,
    ) -> bool {
        let Some((id, request, position)) = self.take_turn(now) else { return false };
        self.requests += 1;
        self.work = 0;
        let outcome = self.serve(id, &request, &mut logic);
        match outcome {
            None => self.report(id, Reason::LogicFailed),
            Some(Err(Refusal::Over(payer, quota))) => self.report(payer, Reason::Over(quota)),
            Some(_) => {}
        }
        if let Some(client) = self.clients.get_mut(&id) {
            if client.domain.is_guest() {
                let excess = Duration::from_micros(self.work.saturating_sub(FREE_WORK) as u64);
                client.rests_until = now + if outcome.is_none() { REST } else { excess };
            }
            let result = outcome.map_or(Err(Errno::Io), |result| result.map_err(Refusal::errno));
            client.connection.queue_reply(position, request.header, result);
            self.due.insert(id);
        }
        true
    }

    /// When [`Self::serve_next`] will have work even if no client sends anything.
    pub fn next_turn(&self) -> Option<Duration> {
        self.asking.iter().filter_map(|id| Some(self.clients.get(id)?.rests_until)).min()
    }

    fn take_turn(&mut self, now: Duration) -> Option<(DomId, Message, usize)> {
        let has_rested = |id: &&DomId| self.clients.get(id).is_some_and(|it| it.rests_until <= now);
        let later = self.asking.range(self.last_served.saturating_add(1)..);
        let id = *later.chain(&self.asking).find(has_rested)?;
        self.asking.remove(&id);
        self.last_served = id;
        let connection = &mut self.clients.get_mut(&id)?.connection;
        Some((id, connection.request.take()?, connection.position()))
    }
}
