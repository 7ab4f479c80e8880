//! Numbers that a backend keeps for each device, in a recovery box so that they outlast rollbacks.
//!
//! A device's slot is its id and `N` numbers, each of which is stored in one step. The box is not
//! trusted: a slot is used only for the device that it names, and any number is valid. A guest
//! cannot reach the box, so it cannot change what is counted against it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use linux_agent::{PAGE_SIZE, SharedPages, recovery_box};

use crate::driver::DeviceId;

/// Above a device's key in the first word of its slot. It changes with the format.
const IN_USE: u64 = 0xc0_01 << 48;

/// One device's numbers. Only one thread may change any one of them.
#[derive(Clone)]
pub struct Meter<const N: usize> {
    pages: Arc<SharedPages>,
    /// The index of the slot's first word.
    start: usize,
}

impl<const N: usize> Meter<N> {
    fn slot(&self) -> &[AtomicU64] {
        &self.pages.double_words()[self.start..][..=N]
    }

    pub fn get(&self, index: usize) -> u64 {
        self.slot()[1 + index].load(Ordering::Relaxed)
    }

    pub fn set(&self, index: usize, value: u64) {
        self.slot()[1 + index].store(value, Ordering::Relaxed);
    }

    pub fn add(&self, index: usize, amount: u64) {
        self.set(index, self.get(index).wrapping_add(amount));
    }

    fn label(&self, word: u64) {
        self.slot()[0].store(word, Ordering::Release);
    }
}

struct Entry<const N: usize> {
    meter: Meter<N>,
    /// The Toolstack that may read it. It has none until its device is opened after a restart.
    toolstack: Option<u16>,
}

/// The default has no recovery box.
#[derive(Default)]
pub struct Counters<const N: usize> {
    devices: BTreeMap<DeviceId, Entry<N>>,
    free: Vec<Meter<N>>,
}

impl<const N: usize> Counters<N> {
    /// Makes a recovery box for that many devices. Call it before the snapshot.
    pub fn reserve(devices: usize) -> Result<Arc<SharedPages>> {
        Ok(Arc::new(recovery_box((devices * (1 + N) * 8).div_ceil(PAGE_SIZE))?))
    }

    /// Finds what earlier runs have counted. Call it after the snapshot.
    pub fn recall(pages: Arc<SharedPages>) -> Self {
        let mut counters = Self::default();
        counters.take_up(pages);
        counters
    }

    fn take_up(&mut self, pages: Arc<SharedPages>) {
        for slot in (0..pages.double_words().len() / (1 + N)).rev() {
            let meter = Meter { pages: pages.clone(), start: slot * (1 + N) };
            let id = DeviceId::from_key(meter.slot()[0].load(Ordering::Acquire) ^ IN_USE);
            match id.filter(|id| !self.devices.contains_key(id)) {
                Some(id) => _ = self.devices.insert(id, Entry { meter, toolstack: None }),
                None => self.free.push(meter),
            }
        }
    }

    /// Returns a device's meter, which starts at zero if it has none yet. Call it from
    /// [`Driver::open`](crate::Driver::open), with the owner that Xen names for the frontend. A
    /// device beyond the box's room is counted in ordinary memory, and starts again at each rollback.
    pub fn open(&mut self, id: DeviceId, owner: Option<u16>) -> Result<Meter<N>> {
        loop {
            if let Some(entry) = self.devices.get_mut(&id) {
                // A Toolstack has no owner, and reads its own devices.
                entry.toolstack = owner.or(Some(id.domid));
                return Ok(entry.meter.clone());
            }
            match self.free.pop() {
                Some(meter) => {
                    (0..N).for_each(|index| meter.set(index, 0));
                    meter.label(IN_USE | id.key());
                    self.devices.insert(id, Entry { meter, toolstack: None });
                }
                None => self.take_up(Arc::new(SharedPages::private(1)?)),
            }
        }
    }

    /// Frees a device's slot. Call it from [`Driver::forget`](crate::Driver::forget).
    pub fn forget(&mut self, id: DeviceId) {
        if let Some(Entry { meter, .. }) = self.devices.remove(&id) {
            meter.label(0);
            self.free.push(meter);
        }
    }

    /// Frees the slots of the devices that went during a restart. Call it once the bus has
    /// recovered.
    pub fn forget_unopened(&mut self) {
        let unopened = self.devices.iter().filter(|(_, entry)| entry.toolstack.is_none());
        for id in Vec::from_iter(unopened.map(|(id, _)| *id)) {
            self.forget(id);
        }
    }

    /// One number of one device, which may be closed.
    pub fn get(&self, id: DeviceId, index: usize) -> u64 {
        self.devices.get(&id).map_or(0, |entry| entry.meter.get(index))
    }

    /// The numbers of one Toolstack's devices.
    pub fn of(&self, toolstack: u16) -> impl Iterator<Item = (DeviceId, [u64; N])> {
        let own = self.devices.iter().filter(move |(_, entry)| entry.toolstack == Some(toolstack));
        own.map(|(id, entry)| (*id, std::array::from_fn(|index| entry.meter.get(index))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(domid: u16) -> DeviceId {
        DeviceId { domid, number: 7 }
    }

    fn seen(counters: &Counters<2>, toolstack: u16) -> Vec<(u16, [u64; 2])> {
        counters.of(toolstack).map(|(id, numbers)| (id.domid, numbers)).collect()
    }

    #[test]
    fn numbers_outlast_a_rollback_and_go_with_their_device() {
        let pages = Arc::new(SharedPages::private(1).unwrap());
        let mut counters = Counters::<2>::recall(pages.clone());
        for (domid, toolstack) in [(10, 1), (11, 2), (12, 1)] {
            counters.open(id(domid), Some(toolstack)).unwrap().add(1, domid.into());
        }

        let mut counters = Counters::<2>::recall(pages.clone());
        counters.open(id(10), Some(1)).unwrap().add(1, 5);
        counters.open(id(11), Some(2)).unwrap();
        counters.forget_unopened();
        assert_eq!(seen(&counters, 1), [(10, [0, 15])]);
        assert_eq!(seen(&counters, 2), [(11, [0, 11])]);

        counters.forget(id(10));
        let mut counters = Counters::<2>::recall(pages);
        for domid in [10, 12] {
            assert_eq!(counters.open(id(domid), Some(1)).unwrap().get(1), 0);
        }
    }

    #[test]
    fn a_box_of_garbage_counts_from_zero_and_for_more_devices_than_it_holds() {
        let pages = Arc::new(SharedPages::private(1).unwrap());
        pages.write(0, &Vec::from_iter((0..PAGE_SIZE).map(|at| (at * at / 7) as u8)));
        let mut counters = Counters::<2>::recall(pages);
        (0..500).for_each(|domid| counters.open(id(domid), Some(1)).unwrap().add(0, domid.into()));
        assert_eq!(seen(&counters, 1), Vec::from_iter((0..500).map(|n| (n, [n.into(), 0]))));
    }
}
