//! Which guests have writes that wait for room in a pool. BlkBack is trusted to say so.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use volumes::protocol::column::PAUSED;
use xoar_api::{EventKind, Guest};
use xoar_guests::sync::Monitor;

use crate::counters::DeviceCounters;
use crate::error::Result;
use crate::events::Events;

pub struct Waiting {
    counters: Arc<DeviceCounters>,
    events: Arc<Events>,
    /// These are their names, by their domains' serial numbers.
    guests: Monitor<BTreeMap<u64, String>>,
    is_freeing: AtomicBool,
}

impl Waiting {
    pub fn new(counters: &Arc<DeviceCounters>, events: &Arc<Events>) -> Self {
        let (guests, is_freeing) = Default::default();
        Self { counters: counters.clone(), events: events.clone(), guests, is_freeing }
    }

    /// Is called when a BlkBack's room has changed, with whether it has disks that wait, and
    /// whether deleted volumes are still giving room back.
    pub fn review(&self, has_paused_disks: bool, is_freeing: bool) -> Result<()> {
        self.is_freeing.store(is_freeing, SeqCst);
        if !has_paused_disks && self.guests.lock().is_empty() {
            return Ok(());
        }
        let (devices, mut now) = (self.counters.read()?, BTreeMap::<_, Vec<_>>::new());
        for counted in devices.iter().filter(|counted| counted.gauge(PAUSED) != 0) {
            if let Some(vdev) = counted.device.vdev() {
                now.entry((counted.serial, &counted.guest)).or_default().push(vdev);
            }
        }
        let names = now.keys().map(|(serial, name)| (*serial, name.to_string()));
        let mut before = std::mem::replace(&mut *self.guests.lock(), names.collect());
        for ((serial, name), vdevs) in now {
            if before.remove(&serial).is_none() {
                self.events.announce(EventKind::GuestWaitsForSpace, name, vdevs.join(" "));
            }
        }
        // The others have ended.
        before.retain(|serial, _| devices.iter().any(|counted| counted.serial == *serial));
        before.values().for_each(|name| self.events.announce(EventKind::GuestHasSpace, name, ""));
        Ok(())
    }

    /// Whether the guest with that serial number waits for room that is not on its way.
    pub fn has(&self, serial: u64) -> bool {
        self.guests.lock().contains_key(&serial) && !self.is_freeing.load(SeqCst)
    }

    pub fn mark(&self, guest: Guest) -> Guest {
        Guest { waits_for_space: self.guests.lock().contains_key(&guest.serial), ..guest }
    }
}
