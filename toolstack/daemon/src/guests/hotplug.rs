//! Attaches and detaches the devices of a guest that exists.

use std::time::Duration;

use xen_abi::sys;
use xoar_api::{Attach, Disk, Vif};
use xoar_config::MAX_DEVICES;

use super::ledger::Record;
use crate::devices::{Bus, Device, Ends, Readiness, Wanted};
use crate::error::{Error, Result, refusal};
use crate::store::Store;
use crate::{PATIENCE, Toolstack};

/// How long a guest has to close a device that holds nothing of value.
const CLOSING_TIME: Duration = Duration::from_secs(30);

fn bad_spec(refused: xoar_config::Refusal) -> Error {
    refusal!(Invalid, "{refused}")
}

fn patience(request: &Attach) -> Duration {
    request.timeout_ms.map_or(PATIENCE, Duration::from_millis).min(PATIENCE)
}

impl Toolstack {
    pub fn attach_disk(&self, guest: &str, request: &Attach) -> Result<Disk> {
        let disk: xoar_config::Disk = request.spec.parse().map_err(bad_spec)?;
        disk.runnable()?;
        let (_claim, mut record) = self.claim_guest(guest)?;
        self.attach(&mut record, &self.plan_disk(&disk)?, request)?;
        Ok(self.disks_of(&record)?.pop().expect("the new device is the last"))
    }

    pub fn attach_vif(&self, guest: &str, request: &Attach) -> Result<Vif> {
        let vif: xoar_config::Vif = request.spec.parse().map_err(bad_spec)?;
        vif.runnable()?;
        let (_claim, mut record) = self.claim_guest(guest)?;
        let vifs = record.devices.iter().filter(|device| device.bus() == Bus::Vif);
        let devid = vifs.map(|device| device.devid + 1).max().unwrap_or(0);
        self.attach(&mut record, &self.plan_vif(&vif, devid)?, request)?;
        Ok(self.vifs_of(&record)?.pop().expect("the new device is the last"))
    }

    fn attach(&self, record: &mut Record, wanted: &Wanted, request: &Attach) -> Result<()> {
        self.require_open()?;
        let (info, new) = (self.live_domain_of(record)?, &wanted.device);
        self.remove_unsettled(record)?;
        if let Some(old) = record.devices.iter().find(|old| old.collides_with(new)) {
            return Err(refusal!(Conflict, "{} has a {old} already", info.name()));
        }
        if record.devices.iter().filter(|old| old.bus() == new.bus()).count() >= MAX_DEVICES {
            return Err(refusal!(Exhausted, "a guest has at most {MAX_DEVICES} of each device"));
        }
        self.predict(wanted)?;
        if info.is(sys::XOAR_STATE_paused) && !request.no_wait {
            return Err(refusal!(
                Conflict,
                "{} is paused, so it cannot connect a device; unpause it, or use --no-wait",
                info.name()
            ));
        }
        // Saved before the link is made, so that no rollback leaves one that nothing needs.
        record.unsettled = Some(new.clone());
        self.save(record)?;
        let readiness = if request.no_wait { Readiness::Accepted } else { Readiness::Connected };
        let store = |name: &str| self.edit_stored(name, |it| it.attach(new, &request.spec));
        let placed = self.place(record, wanted);
        let plugged = placed.and_then(|()| self.plug(record, readiness, patience(request)));
        if let Err(error) = plugged.and_then(|()| store(&record.config.name)) {
            self.remove_unsettled(record)?;
            return Err(error);
        }
        record.unsettled = None;
        self.save(record)
    }

    /// Plugs the record's last device.
    fn plug(&self, record: &mut Record, readiness: Readiness, patience: Duration) -> Result<()> {
        record.unsettled = record.devices.last().cloned();
        self.save(record)?;
        record.unsettled.iter().try_for_each(|device| {
            let ends = Ends::of(record.domid, device);
            let plugged = ends.plug(&mut Store::open()?, &record.presented(device));
            let ready = plugged.and_then(|()| ends.wait_within(readiness, patience));
            ready.map_err(|error| error.about(device))
        })
    }

    pub fn detach_disk(&self, guest: &str, disk: &str, force: bool) -> Result<()> {
        let devid = xoar_config::Disk::number_of(disk).map_err(bad_spec)?;
        let named = |device: &Device| device.bus() == Bus::Vbd && device.devid == devid;
        self.detach(guest, &format!("disk {disk}"), named, force)
    }

    pub fn detach_vif(&self, guest: &str, vif: &str) -> Result<()> {
        let named = |device: &Device| {
            device
                .mac()
                .is_some_and(|mac| vif.parse() == Ok(device.devid) || vif.parse() == Ok(mac))
        };
        self.detach(guest, &format!("vif {vif}"), named, true)
    }

    fn detach(
        &self,
        guest: &str,
        name: &str,
        named: impl Fn(&Device) -> bool,
        force: bool,
    ) -> Result<()> {
        let (_claim, mut record) = self.claim_guest(guest)?;
        self.remove_unsettled(&mut record)?;
        let device = record.devices.iter().find(|device| named(device));
        let device = device.ok_or_else(|| refusal!(NotFound, "{guest} has no {name}"))?;
        if record.qemu.as_ref().is_some_and(|qemu| qemu.emulates.contains(device)) {
            return Err(refusal!(
                Conflict,
                "{name} is part of the emulated PC; take it out of the config and restart {guest}"
            ));
        }
        if !force {
            self.write_back(&record, device).map_err(|error| {
                refusal!(Conflict, "{name} stays attached: {error}; --force takes it, and loses what {guest} has not written out")
            })?;
        }
        self.edit_stored(&record.config.name, |stored| stored.detach(device))?;
        record.unsettled = Some(device.clone());
        self.save(&record)?;
        self.remove_unsettled(&mut record)
    }

    /// Removes the device that was being attached or detached, and any link that has no use left.
    /// A guest that does not close its end in time loses the device all the same.
    pub(super) fn remove_unsettled(&self, record: &mut Record) -> Result<()> {
        let Some(device) = record.unsettled.take() else { return Ok(()) };
        let (ends, mut store) = (Ends::of(record.domid, &device), Store::open()?);
        ends.unplug(&mut store, CLOSING_TIME).or_else(|error| {
            linux_agent::log!("{}: {device} is removed by force: {error}", record.config.name);
            ends.remove(&mut store)
        })?;
        record.devices.retain(|other| *other != device);
        let links = self.domain_of(record)?.map(|info| info.links().to_vec()).unwrap_or_default();
        for service in links {
            let used = record.devices.iter().any(|device| device.backend == service);
            if !used && self.xen.info(service).is_ok_and(|info| crate::is_driver(&info)) {
                self.unlink(record.domid, service)?;
            }
        }
        self.save(record)
    }
}
