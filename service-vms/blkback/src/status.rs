//! Tells the Toolstacks what they would otherwise have to keep asking: that a part of a disk has
//! been repaired, or that the pool's room has changed.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use linux_agent::log;
use volumes::protocol::{CHANGED, REPAIRED};
use xenstore_client::{Client, Xenbus};

use crate::storage::Storage;

/// The pool may change with every batch, and is looked at no more often than this.
const INTERVAL: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Status {
    /// These are the pool's version and the count of pauses at the last look.
    seen: ((u64, u64), u64),
    pub due: Option<Duration>,
    written: Option<u64>,
    /// No Toolstack has been told of these yet.
    repairs: Vec<&'static str>,
}

impl Status {
    /// Says whether the room may have changed since it last said so.
    pub fn step(
        &mut self,
        store: &mut Client<Xenbus>,
        storage: &mut Storage,
        restarts: u64,
        now: Duration,
    ) -> bool {
        for part in storage.pool.iter_mut().flat_map(|pool| pool.take_repairs()) {
            log!("{part} was damaged or half written, and is repaired");
            self.repairs.push(part);
        }
        if !self.repairs.is_empty()
            && store.write(REPAIRED, format!("{restarts}:{}", self.repairs.join(" and "))).is_ok()
        {
            self.repairs.clear();
        }

        let seen = (storage.version(), storage.devices.pause_changes);
        if seen != self.seen {
            self.due.get_or_insert(now + INTERVAL);
        }
        if self.due.is_none_or(|due| now < due) {
            return false;
        }
        (self.seen, self.due) = (seen, None);
        let mut hasher = DefaultHasher::new();
        storage.pool.as_mut().and_then(|pool| pool.levels().ok()).hash(&mut hasher);
        storage.devices.paused().for_each(|(id, _)| id.hash(&mut hasher));
        storage.devices.refused.hash(&mut hasher);
        let summary = hasher.finish();
        if self.written != Some(summary) && store.write(CHANGED, format!("{summary:x}")).is_ok() {
            self.written = Some(summary);
        }
        true
    }
}
