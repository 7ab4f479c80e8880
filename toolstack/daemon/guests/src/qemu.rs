//! An HVM guest's QemuVM. It is built before the guest, gets a frontend of its own for each device
//! that it emulates, and goes with the guest. The guest may control it, so it is trusted no more
//! than the guest.

use builder_protocol::{EMULATED_MIB, HOLE};
use vm_settings::qemu::{ANSWER, Answer, Drive, MACHINE, Machine, NVRAM_VDEV, Nic, NicModel};
use vm_settings::qemu::{Numbered, PLUGGED_VCPUS, Pc, Place, REQUEST, Request};
use xen_abi::DomId;
use xenstore_client::path::home;
use xoar_config::{Disk, GuestType, QEMU_PREFIX};

use crate::context::Context;
use crate::device::{Bus, Device, Kind, Slot, Usage};
use crate::domain::{Domain, is_live};
use crate::error::{Error, Result};
use crate::guest::Config;
use crate::host::{PATIENCE, Payload};
use crate::lifecycle::{QemuVm, Record};
use crate::store::read_foreign;
use crate::xenbus::{Ends, Readiness};
use crate::{link, records};

/// Linux needs this share of the guest's memory to map all of it.
const MAPPING_SHARE: u32 = 48;
/// QEMU takes no more than this.
const MAX_NICS: usize = 8;
/// An error quotes this much of what a QemuVM says.
const QUOTED_BYTES: usize = 300;

/// Returns what hvmloader reads in the guest's home.
pub fn firmware_nodes(pc: &Pc) -> [(&'static str, &'static str); 5] {
    [
        ("hvmloader/bios", if pc.uefi { "ovmf" } else { "seabios" }),
        ("hvmloader/allow-memory-relocate", "0"),
        ("platform/device-model", "qemu_xen"),
        ("platform/acpi_s3", "0"),
        ("platform/acpi_s4", "0"),
    ]
}

/// Returns the memory of a guest's QemuVM in MiB, or `None` if the guest needs no QemuVM.
pub fn memory_mib(cx: &Context, config: &Config) -> Result<Option<u32>> {
    let base = config.pc.as_ref().map(|_| cx.settings.qemu_mib.ok_or(Error::NoHvm)).transpose()?;
    Ok(base.map(|base| base + config.max_memory() / MAPPING_SHARE))
}

pub fn build(cx: &Context, config: &Config, memory_mib: u32) -> Result<Domain> {
    let (name, kind) = (&format!("{QEMU_PREFIX}{}", config.name), builder_protocol::Kind::QemuVm);
    let (headroom, traits) = Default::default();
    let qemu = builder_protocol::Guest { name, memory_mib, vcpus: 1, kind, headroom, traits };
    let id = cx.host.builder.build(qemu, Payload::default()).map_err(|error| error.about(name))?;
    Ok(Domain::from(&cx.host.xen.info(id)?))
}

/// Links the guest to its QemuVM, and that to the backends of the devices that it emulates. A guest
/// that arrives may have hot-plugged devices, for which `was_emulated` is false.
pub fn link(
    cx: &Context,
    record: &Record,
    domain: Domain,
    was_emulated: impl Fn(Slot) -> bool,
) -> Result<QemuVm> {
    link::link(cx, record.run.domain, domain.id, "")?;
    let devices = || record.devices().filter(|(device, _)| was_emulated(device.slot()));
    let drives = devices().filter(|(it, _)| drive(it).is_some() || it.usage() == Usage::Nvram);
    let nics = devices().filter(|(device, _)| nic(device).is_some()).take(MAX_NICS);
    let empty = record.guest.empty_drives().map(|drive| Ok(Slot(Bus::Vbd, drive.number()?)));
    let mut emulates = empty.collect::<Result<Vec<_>>>()?;
    for (device, backend) in drives.chain(nics) {
        link::link(cx, domain, backend, &device.group)?;
        emulates.push(device.slot());
    }
    Ok(QemuVm { domain, emulates })
}

/// Returns once QEMU answers for the guest's devices, or at once if the guest has no QemuVM.
pub fn start(cx: &Context, record: &Record) -> Result<()> {
    let Some(qemu) = &record.run.qemu else { return Ok(()) };
    cx.introduce(qemu.domain, &[])?;
    equip(cx, record)?;
    cx.host.xen.unpause(qemu.domain.id)?;

    let state = format!("{}/device-model/{}/state", home(qemu.domain.id), record.run.domain.id);
    let running = cx.store.wait_for(&state, PATIENCE, |store| {
        if !cx.host.xen.find(qemu.domain)?.as_ref().is_some_and(is_live) {
            return Err(failure(cx, qemu.domain, "has failed"));
        }
        Ok(read_foreign::<String>(store, &state)?.filter(|state| state == "running"))
    })?;
    running.map(drop).ok_or_else(|| failure(cx, qemu.domain, "has not come up"))
}

/// Gives the QemuVM, if there is one, its devices and then its machine, with which it starts QEMU.
pub fn equip(cx: &Context, record: &Record) -> Result<()> {
    let (config, guest) = (&record.guest.config, record.run.domain.id);
    let (Some(qemu), Some(pc)) = (&record.run.qemu, &config.pc) else { return Ok(()) };
    let emulated = || qemu.emulates.iter().filter_map(|slot| record.device(*slot));
    let places = record.guest.empty_drives().filter_map(|it| Disk::place(it.number().ok()?));
    let empty = places.map(|place| Drive { place, cdrom: true, empty: true });
    let machine = Machine {
        guest,
        toolstack: cx.toolstack(),
        ram_mib: record.run.seen_mib.saturating_sub(EMULATED_MIB),
        hole: HOLE.start,
        vcpus: config.max_vcpu_count(),
        pc: pc.clone(),
        drives: emulated().filter_map(|(device, _)| drive(device)).chain(empty).collect(),
        nics: emulated().filter_map(|(device, _)| nic(device)).collect(),
    };
    if config.vcpu_count() < machine.vcpus {
        plug_vcpus(cx, record)?;
    }
    for (device, backend) in emulated() {
        plug(cx, qemu.domain, device, backend).map_err(|error| error.about(device))?;
    }
    let node = format!("{}/{MACHINE}", home(qemu.domain.id));
    Ok(cx.store.connect()?.write(&node, records::json(&machine))?)
}

/// Has the guest's QemuVM, if it has one, take a step of a move.
pub fn ask_own(cx: &Context, record: &Record, request: Request) -> Result<()> {
    record.run.qemu.as_ref().map_or(Ok(()), |qemu| ask(cx, qemu.domain, request))
}

/// Lets the guest's emulated devices go on after a move. A QemuVM that will not is destroyed, so
/// its guest has crashed.
pub fn go_on(cx: &Context, record: &Record) -> Result<()> {
    let Some(qemu) = &record.run.qemu else { return Ok(()) };
    if cx.host.xen.find(qemu.domain)?.is_none() {
        return Ok(());
    }
    match ask(cx, qemu.domain, Request::Continue) {
        Err(error @ Error::Qemu { .. }) => {
            cx.host.observer.log(format_args!("{}: {error}", record.name()));
            cx.host.observer.destroying(qemu.domain);
            Ok(cx.host.xen.destroy(qemu.domain.id)?)
        }
        outcome => outcome,
    }
}

/// Whether it is an HVM guest with no PV drivers, which reads nothing in XenStore.
pub fn is_deaf(cx: &Context, record: &Record) -> Result<bool> {
    let node = format!("{}/control/feature-poweroff", home(record.run.domain.id));
    Ok(record.run.qemu.is_some() && !cx.store.connect()?.exists(&node)?)
}

/// Tells the QemuVM, if the guest has one, how many vCPUs its PC is to have at least.
pub fn plug_vcpus(cx: &Context, record: &Record) -> Result<()> {
    let Some(qemu) = &record.run.qemu else { return Ok(()) };
    // One that is gone may have left its id to another.
    if cx.host.xen.find(qemu.domain)?.is_some() {
        let node = format!("{}/{PLUGGED_VCPUS}", home(qemu.domain.id));
        cx.store.connect()?.write(&node, record.guest.config.vcpu_count().to_string())?;
    }
    Ok(())
}

/// Gives the QemuVM its own frontend for one of the guest's devices.
pub fn plug(cx: &Context, qemu: Domain, device: &Device, backend: DomId) -> Result<()> {
    let own = own_frontend(device)?;
    let ends = cx.ends(qemu, &own, backend);
    ends.plug(&own).and_then(|()| ends.wait_until(Readiness::Accepted, PATIENCE))
}

/// Returns once the QemuVM has carried the request out.
pub fn ask(cx: &Context, qemu: Domain, request: Request) -> Result<()> {
    // The number differs from that of any request from before the Toolstack's restart.
    let (number, node) =
        (cx.host.xen.host()?.uptime_ns, |name| format!("{}/{name}", home(qemu.id)));
    cx.store.connect()?.write(&node(REQUEST), records::json(&Numbered(number, request)))?;
    let answer = cx.store.wait_for(&node(ANSWER), PATIENCE, |store| {
        if !cx.host.xen.find(qemu)?.as_ref().is_some_and(is_live) {
            return Err(failure(cx, qemu, "has failed"));
        }
        let text = read_foreign::<String>(store, &node(ANSWER))?.unwrap_or_default();
        let answer = serde_json::from_str::<Numbered<Answer>>(&text).ok();
        Ok(answer.filter(|answer| answer.0 == number).map(|answer| answer.1))
    })?;
    let (what, said) = match answer {
        Some(Ok(())) => return Ok(()),
        Some(Err(said)) => ("refuses", excerpt(said.as_bytes())),
        None => ("does not answer", "nothing".into()),
    };
    Err(Error::Qemu { what, said })
}

/// Whether the guest has a frontend of its own for a device. QEMU cannot unplug a SATA disk when
/// the guest's PV driver starts, so the guest would see that one twice.
pub fn guest_has_frontend(record: &Record, device: &Device) -> bool {
    let is_ide_disk =
        matches!(drive(device), Some(Drive { place: Place::Ide(_), cdrom: false, .. }));
    let has_sata = record.guest.config.pc.as_ref().is_some_and(|pc| pc.ahci);
    let is_sata_disk = is_ide_disk && has_sata && record.is_emulated(device.slot());
    !is_sata_disk && device.usage() != Usage::Nvram
}

/// Returns the ends through which the guest reaches a device.
pub fn ends(cx: &Context, record: &Record, device: &Device, backend: DomId) -> Result<Ends> {
    Ok(match record.run.qemu.as_ref().filter(|_| !guest_has_frontend(record, device)) {
        Some(qemu) => cx.ends(qemu.domain, &own_frontend(device)?, backend),
        None => cx.ends(record.run.domain, device, backend),
    })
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
pub fn own_frontend(device: &Device) -> Result<Device> {
    let mut own = device.clone();
    if let Kind::Disk { vdev, cdrom, .. } = &mut own.kind {
        // Here too, blkfront would leave a CD drive alone.
        (*vdev, *cdrom) = (drive(device).map_or(NVRAM_VDEV.into(), |it| it.place.vdev()), false);
        own.devid = Disk::number_of(vdev)?;
    }
    Ok(own)
}

/// Returns the emulated drive that a device is. IDE has no read-only disks, so those are PV only.
fn drive(device: &Device) -> Option<Drive> {
    let Kind::Disk { writable, cdrom, .. } = device.kind else { return None };
    let place = Disk::place(device.devid).filter(|_| writable || cdrom)?;
    Some(Drive { place, cdrom, empty: false })
}

fn nic(device: &Device) -> Option<Nic> {
    let Kind::Vif { mac, model, .. } = device.kind else { return None };
    (model != NicModel::None).then_some(Nic { devid: device.devid, mac: mac.0, model })
}

fn failure(cx: &Context, qemu: Domain, what: &'static str) -> Error {
    Error::Qemu { what, said: excerpt(&cx.host.console.history(qemu).unwrap_or_default()) }
}

fn excerpt(text: &[u8]) -> String {
    let start = String::from_utf8_lossy(&text[..text.len().min(QUOTED_BYTES)]);
    Vec::from_iter(start.split_whitespace()).join(" ")
}
