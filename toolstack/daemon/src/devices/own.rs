//! The Toolstack's own devices: its management interface, and volumes that it reads or fills.

use std::collections::BTreeSet;
use std::fs::File;
use std::time::{Duration, Instant};

use linux_agent::log;
use xen_abi::{Class, DomId};
use xenstore_client::path::home;

use super::{Bus, Device, Ends, Kind, Readiness, Wanted};
use crate::error::{Result, refusal};
use crate::store::Store;
use crate::sync::Monitor;
use crate::{PATIENCE, Toolstack};

/// `xvda` to `xvdp`.
const DISK_SLOTS: u8 = 16;

/// The slots that are taken, and the one to try first.
pub type OwnDisks = Monitor<(BTreeSet<u8>, u8)>;

/// A volume as a block device of this VM. Dropping it detaches it.
pub struct OwnDisk<'a> {
    /// Comes first, so that it is closed before the device goes.
    pub file: File,
    _slot: Slot<'a>,
}

struct Slot<'a> {
    toolstack: &'a Toolstack,
    index: u8,
    plugged: Option<Ends>,
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        if let Some(ends) = &self.plugged
            && let Err(error) = retire(ends)
        {
            log!("cannot detach {}: {error}", ends.frontend);
        }
        self.toolstack.own_disks.update(|(taken, _)| taken.remove(&self.index));
    }
}

fn retire(ends: &Ends) -> Result<()> {
    let mut store = Store::open()?;
    ends.unplug(&mut store, PATIENCE).or_else(|_| ends.remove(&mut store))
}

impl Toolstack {
    /// Removes the devices of the life before a rollback, whose frontends are gone.
    pub fn remove_own_devices(&self) -> Result<()> {
        let mut store = Store::open()?;
        store.rm("device")?;
        for domain in self.domains()? {
            let bus = match domain.class() {
                _ if !domain.delegates().contains(&self.domid) => continue,
                Class::NetBack => Bus::Vif,
                Class::BlkBack => Bus::Vbd,
                _ => continue,
            };
            // What is made now is not mistaken for a leak later.
            let directory = format!("{}/backend/{bus}/{}", home(domain.domid), self.domid);
            store.rm(&directory)?;
            store.mkdir(&directory)?;
            store.mkdir(&format!("device/{bus}"))?;
            if domain.class() == Class::BlkBack {
                volumes::Client::open(domain.domid, self.domid)?.withdraw_all()?;
            }
        }
        Ok(())
    }

    pub fn plug_management(&self) -> Result<Ends> {
        let management = &self.settings.service.management;
        let vif = xoar_config::Vif {
            mac: Some(management.mac.parse()?),
            bridge: Some(management.bridge.clone()),
            backend: Some(management.backend.clone()),
            ..Default::default()
        };
        self.plug_own(&self.plan_vif(&vif, self.generation())?)
    }

    /// Differs from one life to the next, so that a backend cannot take a new device for the old.
    fn generation(&self) -> u32 {
        (self.restarts % 15) as u32
    }

    fn plug_own(&self, Wanted { device, .. }: &Wanted) -> Result<Ends> {
        // A service VM's own frontends are in no constraint group.
        self.xen.link(self.domid, device.backend, 0, "")?;
        let ends = Ends::of(self.domid, device);
        ends.plug(&mut Store::open()?, device)?;
        Ok(ends)
    }

    /// Attaches a volume to this VM.
    pub fn attach_own(&self, backend: DomId, volume: &str, writable: bool) -> Result<OwnDisk<'_>> {
        let mut slot = self.take_slot();
        // Linux looks for no partition table in a device that is a partition itself, so it never
        // parses a tenant's.
        let vdev = format!("xvd{}{}", char::from(b'a' + slot.index), 1 + self.generation());
        let (devid, path) = (xoar_config::Disk::number_of(&vdev)?, format!("/dev/{vdev}"));
        let kind = Kind::Disk { vdev, volume: volume.into(), writable, cdrom: false };
        let device = Device { kind, devid, backend, group: String::new() };
        let ends = slot.plugged.insert(self.plug_own(&device.into())?);
        ends.wait_until(Readiness::Connected).map_err(|e| e.about(format!("volume {volume}")))?;
        // blkfront says that it is connected just before it registers the disk.
        let deadline = Instant::now() + PATIENCE;
        loop {
            match File::options().read(true).write(writable).open(&path) {
                Ok(file) => return Ok(OwnDisk { file, _slot: slot }),
                Err(_) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(10))
                }
                Err(error) => return Err(refusal!(Internal, "cannot open {path}: {error}")),
            }
        }
    }

    /// Goes round the slots, since Linux removes a disk some time after its nodes.
    fn take_slot(&self) -> Slot<'_> {
        let mut slots = self.own_disks.lock_when(|(taken, _)| taken.len() < DISK_SLOTS.into());
        let (taken, next) = &mut *slots;
        loop {
            let index = std::mem::replace(next, (*next + 1) % DISK_SLOTS);
            if taken.insert(index) {
                return Slot { toolstack: self, index, plugged: None };
            }
        }
    }
}
