//! Changes the CDs of an HVM guest. The caller holds the lock on the guest's name.
//!
//! A drive stays for the whole run, and its CD is a device that is attached and detached as any
//! other. So `hotplug.rs` finishes or undoes a change that is cut short, and calls on this file for
//! the QemuVM's part in it.

use vm_settings::qemu::{Place, Request};
use xen_abi::DomId;
use xoar_api::Attach;
use xoar_config::{Disk, Format, GuestType};

use crate::context::Context;
use crate::device::{Bus, Device, Kind, Slot, Usage};
use crate::domain::{Domain, is_live};
use crate::error::{Error, Result};
use crate::guest::Config;
use crate::lifecycle::Record;
use crate::resolve::{self, Wanted};
use crate::{hotplug, link, qemu};

/// Notes the drive of each CD that the guest starts with, so that it stays when the CD goes.
pub fn add_drives(config: &mut Config, devices: &[Wanted]) {
    for device in devices.iter().map(|wanted| &wanted.device) {
        let Kind::Disk { vdev, cdrom: true, .. } = &device.kind else { continue };
        let constraint_group = Some(device.group.clone()).filter(|group| !group.is_empty());
        let (vdev, format) = (vdev.clone(), Format::Empty);
        let drive = Disk { vdev, format, cdrom: true, constraint_group, ..Disk::default() };
        let is_new = config.disks.iter().all(|other| other.number() != drive.number());
        if is_new && drive.is_cd_drive(config.kind) && device.usage() == Usage::Asked {
            config.disks.push(drive);
        }
    }
}

/// Takes out the CD that a drive has, and puts in the volume at `path`, if there is one.
pub fn change(cx: &Context, record: &mut Record, vdev: &str, path: Option<&str>) -> Result<()> {
    cx.require_live(record)?;
    let drive = find_drive(record, vdev)?;
    let new = path.map(|path| Disk { target: path.into(), format: Format::Raw, ..drive.clone() });
    new.as_ref().map_or(Ok(()), Disk::runnable)?;
    // A volume that is missing leaves the old CD in.
    let wanted = new.as_ref().map(|disk| resolve::disk(&*cx.host.volumes, disk)).transpose()?;
    if let Some((old, _)) = record.device(Slot(Bus::Vbd, drive.number()?)) {
        let slot = old.slot();
        hotplug::release_and_remove(cx, record, slot, false)?;
    }
    let Some((disk, wanted)) = new.zip(wanted) else { return Ok(()) };
    let request = Attach { spec: disk.to_spec(), timeout_ms: None, no_wait: true };
    hotplug::attach(cx, record, &wanted, &request)
}

/// `hdc` and `xvdc` are the same drive.
fn find_drive(record: &Record, vdev: &str) -> Result<Disk> {
    let (config, guest) = (&record.guest.config, record.name().to_owned());
    if config.kind != GuestType::Hvm {
        return Err(Error::NoCdDrives(guest));
    }
    let place = Disk::place(Disk::number_of(vdev).map_err(Error::BadArgument)?);
    let found = config.disks.iter().find(|it| it.number().ok().and_then(Disk::place) == place);
    found.cloned().ok_or(Error::NoSuchDevice { guest, device: format!("CD drive {vdev}") })
}

/// Returns the QemuVM and the drive, if the device is a CD in one.
fn drive_of(record: &Record, device: &Device) -> Option<(Domain, Place)> {
    record.guest.cd_drive(device.slot())?;
    Some((record.run.qemu.as_ref()?.domain, Disk::place(device.devid)?))
}

/// Puts a device that is being attached into its drive, if it has one.
pub fn insert(cx: &Context, record: &Record, device: &Device, backend: DomId) -> Result<()> {
    let Some((qemu, place)) = drive_of(record, device) else { return Ok(()) };
    qemu::ask(cx, qemu, Request::AwaitRemoval(place))?;
    link::link(cx, qemu, backend, &device.group)?;
    qemu::plug(cx, qemu, device, backend)?;
    qemu::ask(cx, qemu, Request::Insert(place))
}

/// Takes a device that is being detached from the QemuVM, also if that does not go along with it.
pub fn eject(cx: &Context, record: &Record, device: &Device, backend: DomId) -> Result<()> {
    let Some((qemu, place)) = drive_of(record, device) else { return Ok(()) };
    let Some(info) = cx.host.xen.find(qemu)?.filter(is_live) else { return Ok(()) };
    match qemu::ask(cx, qemu, Request::Eject(place)) {
        Err(error @ Error::Qemu { .. }) => {
            cx.host.observer.log(format_args!("{}: {device}: {error}", record.name()));
        }
        ejected => ejected?,
    }
    let own = qemu::own_frontend(device)?;
    hotplug::unplug(cx, record, device, &cx.ends(qemu, &own, backend))?;
    let is_used = |(other, on): (&Device, DomId)| {
        on == backend && other != device && record.is_emulated(other.slot())
    };
    if info.links().contains(&backend) && !record.devices().any(is_used) {
        link::unlink(cx, qemu, backend)?;
    }
    Ok(())
}
