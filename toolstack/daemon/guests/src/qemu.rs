//! An HVM guest's QemuVM. It is built before the guest, gets a frontend of its own for each device
//! that it emulates, and goes with the guest. The guest may control it, so it is trusted no more
//! than the guest.

use builder_protocol::{EMULATED_MIB, HOLE};
use vm_settings::qemu::{Drive, MACHINE, Machine, Nic, NicModel};
use xenstore_client::path::home;
use xoar_config::{Disk, GuestType, QEMU_PREFIX};

use crate::context::Context;
use crate::device::{Device, Kind};
use crate::domain::{Domain, is_live};
use crate::error::{Error, Result};
use crate::guest::Config;
use crate::host::{PATIENCE, Payload};
use crate::lifecycle::{QemuVm, Record};
use crate::store::read_foreign;
use crate::xenbus::Readiness;
use crate::{link, records};

/// Linux needs this share of the guest's memory to map all of it.
const MAPPING_SHARE: u32 = 48;
/// QEMU takes no more than this.
const MAX_NICS: usize = 8;
/// An error quotes this much of a failed QemuVM's console.
const QUOTED_BYTES: usize = 300;

/// What hvmloader reads in the guest's home.
pub const FIRMWARE_NODES: [(&str, &str); 5] = [
    ("hvmloader/bios", "seabios"),
    ("hvmloader/allow-memory-relocate", "0"),
    ("platform/device-model", "qemu_xen"),
    ("platform/acpi_s3", "0"),
    ("platform/acpi_s4", "0"),
];

/// Returns the memory of a guest's QemuVM in MiB, or `None` if the guest needs no QemuVM.
pub fn memory_mib(cx: &Context, config: &Config) -> Result<Option<u32>> {
    let base = config.pc.as_ref().map(|_| cx.settings.qemu_mib.ok_or(Error::NoHvm)).transpose()?;
    Ok(base.map(|base| base + config.memory() / MAPPING_SHARE))
}

pub fn build(cx: &Context, config: &Config, memory_mib: u32) -> Result<Domain> {
    let (name, kind) = (&format!("{QEMU_PREFIX}{}", config.name), builder_protocol::Kind::QemuVm);
    let qemu = builder_protocol::Guest { name, memory_mib, vcpus: 1, kind };
    let id = cx.host.builder.build(qemu, Payload::default()).map_err(|error| error.about(name))?;
    Ok(Domain::from(&cx.host.xen.info(id)?))
}

/// Links the guest to its QemuVM, and that to the backends of the devices that it emulates.
pub fn link(cx: &Context, record: &Record, domain: Domain) -> Result<QemuVm> {
    link::link(cx, record.run.domain, domain.id, "")?;
    let drives = record.devices().filter(|(device, _)| drive(device).is_some());
    let nics = record.devices().filter(|(device, _)| nic(device).is_some()).take(MAX_NICS);
    let mut emulates = Vec::new();
    for (device, backend) in drives.chain(nics) {
        link::link(cx, domain, backend, &device.group)?;
        emulates.push(device.slot());
    }
    Ok(QemuVm { domain, emulates })
}

/// Returns once QEMU answers for the guest's devices, or at once if the guest has no QemuVM.
pub fn start(cx: &Context, record: &Record) -> Result<()> {
    let (config, guest) = (&record.guest.config, record.run.domain.id);
    let (Some(qemu), Some(pc)) = (&record.run.qemu, &config.pc) else { return Ok(()) };
    let emulated = || qemu.emulates.iter().filter_map(|slot| record.device(*slot));
    let machine = Machine {
        guest,
        toolstack: cx.toolstack(),
        ram_mib: config.memory() - EMULATED_MIB,
        hole: HOLE.start,
        vcpus: config.vcpu_count(),
        pc: pc.clone(),
        drives: emulated().filter_map(|(device, _)| drive(device)).collect(),
        nics: emulated().filter_map(|(device, _)| nic(device)).collect(),
    };
    cx.introduce(qemu.domain, &[(MACHINE.into(), records::json(&machine))])?;
    for (device, backend) in emulated() {
        let own = qemus_frontend(device)?;
        let ends = cx.ends(qemu.domain, &own, backend);
        let plugged = ends.plug(&own).and_then(|()| ends.wait_until(Readiness::Accepted, PATIENCE));
        plugged.map_err(|error| error.about(device))?;
    }
    cx.host.xen.unpause(qemu.domain.id)?;

    let state = format!("{}/device-model/{guest}/state", home(qemu.domain.id));
    let running = cx.store.wait_for(&state, PATIENCE, |store| {
        if !cx.host.xen.find(qemu.domain)?.as_ref().is_some_and(is_live) {
            return Err(failure(cx, qemu.domain, "has failed"));
        }
        Ok(read_foreign::<String>(store, &state)?.filter(|state| state == "running"))
    })?;
    running.map(drop).ok_or_else(|| failure(cx, qemu.domain, "has not come up"))
}

/// Returns a device as the guest's frontend is told of it. In a PVH or HVM guest, blkfront leaves
/// a CD drive to the emulator, so one that no QemuVM emulates is shown as a read-only disk.
pub fn guests_frontend(record: &Record, device: &Device) -> Device {
    let keeps_cd = record.is_emulated(device.slot()) || record.guest.config.kind == GuestType::Pv;
    let mut device = device.clone();
    if let Kind::Disk { cdrom, .. } = &mut device.kind {
        *cdrom &= keeps_cd;
    }
    device
}

/// Returns the QemuVM's own frontend for the same volume or address.
pub fn qemus_frontend(device: &Device) -> Result<Device> {
    let mut own = device.clone();
    if let (Some(drive), Kind::Disk { vdev, cdrom, .. }) = (drive(device), &mut own.kind) {
        // Here too, blkfront would leave a CD drive alone.
        (*vdev, *cdrom) = (drive.vdev(), false);
        own.devid = Disk::number_of(vdev)?;
    }
    Ok(own)
}

/// Returns the emulated drive that a device is. IDE has no read-only disks, so those are PV only.
fn drive(device: &Device) -> Option<Drive> {
    let Kind::Disk { writable, cdrom, .. } = device.kind else { return None };
    let place = Disk::place(device.devid).filter(|_| writable || cdrom)?;
    Some(Drive { place, cdrom })
}

fn nic(device: &Device) -> Option<Nic> {
    let Kind::Vif { mac, model, .. } = device.kind else { return None };
    (model != NicModel::None).then_some(Nic { devid: device.devid, mac: mac.0, model })
}

fn failure(cx: &Context, qemu: Domain, what: &'static str) -> Error {
    let log = cx.host.console.history(qemu).unwrap_or_default();
    let start = String::from_utf8_lossy(&log[..log.len().min(QUOTED_BYTES)]);
    Error::Qemu { what, said: Vec::from_iter(start.split_whitespace()).join(" ") }
}
