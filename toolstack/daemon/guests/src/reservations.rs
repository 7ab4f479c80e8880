//! What each guest holds: memory, volumes, and a place on its backends.
//!
//! A guest reserves these before its domain is built, so creates that run at the same time see
//! each other. A reservation belongs to the guest's name, and so lasts across a reboot. Every
//! question is answered from an index, and never by going through all guests.

use std::collections::{BTreeMap, BTreeSet};

use xen_abi::DomId;

use crate::device::{Device, Slot};
use crate::error::{Error, Result};
use crate::placement::{self, Candidate};

#[derive(Default)]
pub struct Reservations {
    guests: BTreeMap<String, Held>,
    memory_mib: u64,
    /// The disks that each volume has, each with whether it is writable.
    volumes: BTreeMap<(DomId, String), BTreeMap<(String, Slot), bool>>,
    /// How many devices of each constraint group a backend has.
    groups: BTreeMap<DomId, BTreeMap<String, usize>>,
    /// The guests that have a volume of that name as a private file.
    private: BTreeMap<String, BTreeSet<String>>,
}

#[derive(Default)]
struct Held {
    memory_mib: u64,
    devices: Vec<(Device, DomId)>,
    private: BTreeSet<String>,
}

/// What a number of guests take from a Toolstack's limits.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub guests: usize,
    pub memory_mib: u64,
}

impl Reservations {
    /// Sums up all guests but the one called `name`.
    pub fn usage_of_others(&self, name: &str) -> Usage {
        let own = self.guests.get(name);
        Usage {
            guests: self.guests.len() - usize::from(own.is_some()),
            memory_mib: self.memory_mib - own.map_or(0, |held| held.memory_mib),
        }
    }

    pub fn set_memory(&mut self, name: &str, memory_mib: u64) {
        let held = self.guests.entry(name.into()).or_default();
        self.memory_mib = self.memory_mib - held.memory_mib + memory_mib;
        held.memory_mib = memory_mib;
    }

    /// Chooses a backend for a device and reserves it, in place of whatever had the device's slot.
    pub fn place(
        &mut self,
        name: &str,
        device: &Device,
        mut candidates: Vec<Candidate>,
    ) -> Result<DomId> {
        device.volume().map_or(Ok(()), |volume| self.require_public(volume))?;
        self.remove_device(name, device.slot());
        // Xen does not know yet of the devices that are reserved and not linked.
        for candidate in candidates.iter_mut().filter(|it| it.group.is_none()) {
            let groups = self.groups.get(&candidate.id);
            candidate.group = groups.and_then(|groups| groups.keys().next().cloned());
            candidate.is_foreign = false;
        }
        let backend = placement::choose(device, &candidates)?;
        if let Some(volume) = device.volume()
            && let Some((guest, writes)) = self.users(backend, volume).next()
            && (writes || device.is_writable_disk())
        {
            return Err(Error::VolumeInUse { volume: volume.into(), guest: guest.into() });
        }
        self.add_device(name, device, backend);
        Ok(backend)
    }

    /// Reserves a device that has been placed before.
    pub fn add_device(&mut self, name: &str, device: &Device, backend: DomId) {
        self.guests.entry(name.into()).or_default().devices.push((device.clone(), backend));
        *self.groups.entry(backend).or_default().entry(device.group.clone()).or_default() += 1;
        if let Some(volume) = device.volume() {
            let disks = self.volumes.entry((backend, volume.into())).or_default();
            disks.insert((name.into(), device.slot()), device.is_writable_disk());
        }
    }

    /// Keeps a volume from every guest, unless one has it already on one of those `backends`.
    pub fn add_private(&mut self, name: &str, volume: &str, backends: &[DomId]) -> Result<()> {
        if let Some((guest, _)) = backends.iter().find_map(|it| self.users(*it, volume).next()) {
            return Err(Error::VolumeIsDisk { volume: volume.into(), guest: guest.into() });
        }
        self.keep_private(name, volume);
        Ok(())
    }

    /// Reserves a private file that has been added before.
    pub fn keep_private(&mut self, name: &str, volume: &str) {
        self.guests.entry(name.into()).or_default().private.insert(volume.into());
        self.private.entry(volume.into()).or_default().insert(name.into());
    }

    pub fn require_public(&self, volume: &str) -> Result<()> {
        match self.private.get(volume).and_then(BTreeSet::first) {
            Some(guest) => {
                Err(Error::VolumeIsPrivate { volume: volume.into(), guest: guest.clone() })
            }
            None => Ok(()),
        }
    }

    fn remove_device(&mut self, name: &str, slot: Slot) {
        let Some(Held { devices, .. }) = self.guests.get_mut(name) else { return };
        let Some(index) = devices.iter().position(|(it, _)| it.slot() == slot) else { return };
        let (device, backend) = devices.swap_remove(index);
        let groups = self.groups.entry(backend).or_default();
        if let Some(count @ 2..) = groups.remove(&device.group) {
            groups.insert(device.group.clone(), count - 1);
        }
        if let Some(key) = device.volume().map(|volume| (backend, volume.to_owned()))
            && let Some(disks) = self.volumes.get_mut(&key)
        {
            disks.remove(&(name.into(), slot));
            if disks.is_empty() {
                self.volumes.remove(&key);
            }
        }
    }

    /// Gives up all that a guest holds.
    pub fn release(&mut self, name: &str) {
        let devices = self.guests.get(name).into_iter().flat_map(|held| &held.devices);
        for slot in Vec::from_iter(devices.map(|(device, _)| device.slot())) {
            self.remove_device(name, slot);
        }
        let held = self.guests.remove(name).unwrap_or_default();
        self.memory_mib -= held.memory_mib;
        for volume in held.private {
            let guests = self.private.entry(volume.clone()).or_default();
            if guests.remove(name) && guests.is_empty() {
                self.private.remove(&volume);
            }
        }
    }

    /// Returns the guests that have a volume, each with whether it writes. A writer is alone.
    pub fn users(&self, backend: DomId, volume: &str) -> impl Iterator<Item = (&str, bool)> {
        let disks = self.volumes.get(&(backend, volume.into())).into_iter().flatten();
        disks.map(|((guest, _), writes)| (guest.as_str(), *writes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::Kind;

    fn place(
        all: &mut Reservations,
        name: &str,
        writable: bool,
        group: &str,
        on: &[DomId],
    ) -> Option<DomId> {
        let kind = Kind::disk("xvda", "v", writable);
        let free = |&domid: &DomId| Candidate::from(&xen_abi::Info { domid, ..Default::default() });
        let device = Device { kind, devid: 51712, group: group.into() };
        all.place(name, &device, on.iter().map(free).collect()).ok()
    }

    #[test]
    fn only_readers_share_a_volume() {
        for (held, asked) in [(false, false), (false, true), (true, false), (true, true)] {
            let all = &mut Reservations::default();
            place(all, "oak", held, "", &[5]).unwrap();
            assert_eq!(place(all, "elm", asked, "", &[5]).is_some(), !held && !asked);
            assert!(place(all, "elm", asked, "", &[6]).is_some(), "another BlkBack's volume");
            all.release("oak");
            assert!(place(all, "ash", true, "", &[5]).is_some());
        }
    }

    #[test]
    fn a_backend_that_is_reserved_for_one_group_is_closed_to_the_others() {
        let all = &mut Reservations::default();
        let placed = [("a", "red"), ("b", "blue"), ("c", "red"), ("d", "green")]
            .map(|(name, group)| place(all, name, false, group, &[5, 6]));
        assert_eq!(placed, [Some(5), Some(6), Some(5), None]);
        all.release("a");
        assert_eq!(place(all, "d", false, "green", &[5, 6]), None);
        all.release("c");
        assert_eq!(place(all, "d", false, "green", &[5, 6]), Some(5));
    }
}
