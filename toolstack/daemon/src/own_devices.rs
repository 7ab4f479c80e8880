//! The Toolstack's own devices: its management interface, and volumes that it reads or fills.

use std::collections::BTreeSet;
use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use linux_agent::log;
use xen_abi::{Class, DomId};
use xenstore_client::path::home;
use xoar_guests::device::{Bus, Device, Kind};
use xoar_guests::sync::Monitor;
use xoar_guests::xenbus::{Ends, Readiness};
use xoar_guests::{PATIENCE, find_bridge};

use crate::error::{Error, Result};
use crate::vm::Vm;

/// The slots are `xvda` to `xvdp`.
const DISK_SLOTS: u8 = 16;

pub struct OwnDevices {
    vm: Arc<Vm>,
    slots: Monitor<Slots>,
}

#[derive(Default)]
struct Slots {
    taken: BTreeSet<u8>,
    next: u8,
}

/// A volume as a block device of this VM. Dropping it detaches it.
pub struct OwnDisk {
    /// This comes first, so that it is closed before the device goes.
    file: File,
    _slot: Slot,
}

struct Slot {
    devices: Arc<OwnDevices>,
    index: u8,
    plugged: Option<Ends>,
}

impl OwnDisk {
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Leaves the volume attached until this VM restarts.
    pub fn keep_attached(self) {
        std::mem::forget(self);
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Some(ends) = &self.plugged
            && let Err(error) = ends.unplug(PATIENCE).or_else(|_| ends.remove())
        {
            log!("cannot detach {}: {error}", ends.backend_path());
        }
        self.devices.slots.update(|slots| slots.taken.remove(&self.index));
    }
}

impl OwnDevices {
    /// Removes the devices from before a rollback, whose frontends are gone.
    pub fn open(vm: &Arc<Vm>) -> Result<Self> {
        let mut store = vm.store().connect()?;
        store.rm("device")?;
        for backend in vm.services().all().iter().filter(|it| it.is_delegated && it.is_backend()) {
            let bus = if backend.class == Class::NetBack { Bus::Vif } else { Bus::Vbd };
            // These directories are made at once, so that nobody takes them for a leak later.
            let directory = format!("{}/backend/{bus}/{}", home(backend.domain.id), vm.id());
            store.rm(&directory)?;
            store.mkdir(&directory)?;
            store.mkdir(&format!("device/{bus}"))?;
            if backend.class == Class::BlkBack {
                volumes::Client::open(backend.domain.id, vm.id())?.withdraw_all()?;
            }
        }
        Ok(Self { vm: vm.clone(), slots: Monitor::default() })
    }

    pub fn plug_management(&self) -> Result<Ends> {
        let vm_settings::Management { backend, bridge, mac, .. } = &self.vm.settings().management;
        let (bridge, netbacks) =
            find_bridge(self.vm.services(), self.vm.store(), Some(backend), Some(bridge))?;
        self.plug(netbacks[0], Kind::vif(mac.parse()?, bridge.name), self.generation())
    }

    /// Attaches a volume to this VM. It waits while all slots are taken.
    pub fn attach(
        self: &Arc<Self>,
        backend: DomId,
        volume: &str,
        writable: bool,
    ) -> Result<OwnDisk> {
        let mut slot = self.take_slot();
        // Linux looks for no partition table in a device that is a partition itself, so it never
        // parses a tenant's.
        let vdev = format!("xvd{}{}", char::from(b'a' + slot.index), 1 + self.generation());
        let (devid, path) = (xoar_config::Disk::number_of(&vdev)?, format!("/dev/{vdev}"));
        let kind = Kind::disk(&vdev, volume, writable);
        let ends = slot.plugged.insert(self.plug(backend, kind, devid)?);
        let connected = ends.wait_until(Readiness::Connected, PATIENCE);
        connected.map_err(|error| error.about(format_args!("volume {volume}")))?;
        // blkfront says that it is connected just before it registers the disk.
        let deadline = Instant::now() + PATIENCE;
        loop {
            match File::options().read(true).write(writable).open(&path) {
                Ok(file) => return Ok(OwnDisk { file, _slot: slot }),
                Err(_) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(10))
                }
                Err(error) => {
                    return Err(Error::Io(error).about(format_args!("cannot open {path}")));
                }
            }
        }
    }

    /// Changes at each restart, so that a backend cannot take a new device for the old one.
    fn generation(&self) -> u32 {
        (self.vm.restarts() % 15) as u32
    }

    fn plug(&self, backend: DomId, kind: Kind, devid: u32) -> Result<Ends> {
        // A service VM's own frontends are in no constraint group.
        let device = Device { kind, devid, group: String::new() };
        self.vm.xen().link(self.vm.id(), backend, 0, &device.group)?;
        let ends = Ends::new(self.vm.store(), self.vm.id(), backend, &device);
        ends.plug(&device)?;
        Ok(ends)
    }

    /// Goes round the slots, since Linux removes a disk some time after its nodes.
    fn take_slot(self: &Arc<Self>) -> Slot {
        let mut slots = self.slots.lock_when(|slots| slots.taken.len() < DISK_SLOTS.into());
        loop {
            let index = slots.next;
            slots.next = (index + 1) % DISK_SLOTS;
            if slots.taken.insert(index) {
                return Slot { devices: self.clone(), index, plugged: None };
            }
        }
    }
}
