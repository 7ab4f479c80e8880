//! Attaches and detaches the devices of a guest that exists, through the states of [`Hotplug`].
//! The caller holds the lock on the guest's name.

use std::time::Duration;

use xen_abi::DomId;
use xoar_api::Attach;
use xoar_config::MAX_DEVICES;

use crate::context::Context;
use crate::device::{Device, Kind, Slot, Usage};
use crate::domain::is_paused;
use crate::error::{Error, Result};
use crate::host::PATIENCE;
use crate::lifecycle::{Hotplug, Record};
use crate::resolve::Wanted;
use crate::services::ServiceVm;
use crate::xenbus::{Ends, Readiness};
use crate::{cd, link, manifests, qemu, writeback};

/// How long a guest has to close a device that holds nothing of value.
const CLOSING_TIME: Duration = Duration::from_secs(30);

/// Makes the device the last of the guest's.
pub fn attach(cx: &Context, record: &mut Record, wanted: &Wanted, request: &Attach) -> Result<()> {
    cx.require_open()?;
    let (info, guest) = (cx.require_live(record)?, record.name().to_owned());
    let (device, slot) = (&wanted.device, wanted.device.slot());
    if let Some((old, _)) = record.device(slot) {
        return Err(Error::DeviceExists { guest, device: old.to_string() });
    }
    let is_cd = matches!(device.kind, Kind::Disk { cdrom: true, .. });
    if let Some(drive) = record.guest.cd_drive(slot).filter(|_| !is_cd) {
        return Err(Error::DeviceExists { guest, device: format!("CD drive {}", drive.vdev) });
    }
    let counts = |old: &Device| old.bus() == device.bus() && old.usage() == Usage::Asked;
    if record.devices().filter(|(old, _)| counts(old)).count() >= MAX_DEVICES {
        return Err(Error::TooManyDevices);
    }
    manifests::check(record, Some(device))?;
    crate::handover::require_here(cx, &guest, device.volume().into_iter())?;
    let backend = link::place(cx, &guest, wanted)?;
    device
        .volume()
        .map_or(Ok(()), |it| cx.host.volumes.admit(&record.guest.config, backend, it))?;
    if is_paused(&info) && !request.no_wait {
        return Err(Error::PausedAtAttach(guest));
    }

    record.add_device(device, backend);
    enter(cx, record, Some((slot, Hotplug::Connecting)))?;
    if let Err(error) = connect(cx, record, wanted, backend, request) {
        return finish(cx, record).and(Err(error));
    }
    enter(cx, record, Some((slot, Hotplug::Storing { spec: request.spec.clone() })))?;
    finish(cx, record)
}

fn connect(
    cx: &Context,
    record: &mut Record,
    wanted: &Wanted,
    placed: DomId,
    request: &Attach,
) -> Result<()> {
    let (device, domain) = (&wanted.device, record.run.domain);
    let backend = link::link_device(cx, record.name(), domain, wanted, placed)?;
    if backend != placed {
        record.add_device(device, backend);
        cx.registry.save(record)?;
    }
    manifests::note(cx, record, device)?;
    // A guest leaves the frontend of an emulated CD alone.
    let has_no_reader = request.no_wait || record.is_emulated(device.slot());
    let readiness = if has_no_reader { Readiness::Accepted } else { Readiness::Connected };
    let patience = request.timeout_ms.map_or(PATIENCE, Duration::from_millis).min(PATIENCE);
    let ends = cx.ends(domain, device, backend);
    let plugged = ends.plug(&qemu::guests_frontend(record, device));
    let ready = plugged.and_then(|()| ends.wait_until(readiness, patience));
    ready.and_then(|()| cd::insert(cx, record, device, backend)).map_err(|it| it.about(device))
}

/// Without `force`, the guest first writes out what it holds for a disk.
pub fn detach(
    cx: &Context,
    record: &mut Record,
    (device, backend): (&Device, DomId),
    force: bool,
) -> Result<()> {
    if device.usage() == Usage::Seed {
        return Err(Error::SeedStays(device.to_string()));
    } else if record.is_emulated(device.slot()) {
        let (guest, device) = (record.name().into(), device.to_string());
        return Err(Error::DeviceEmulated { guest, device });
    }
    let synced = if force { Ok(false) } else { writeback::sync(cx, record, device, backend) };
    let synced = synced.map_err(|cause| stays_attached(record, device, cause))?;
    release_and_remove(cx, record, device.slot(), synced)
}

pub fn release_and_remove(
    cx: &Context,
    record: &mut Record,
    slot: Slot,
    synced: bool,
) -> Result<()> {
    enter(cx, record, Some((slot, Hotplug::Releasing { synced })))?;
    finish(cx, record)
}

/// Takes the attach or detach in the record to its end. If the guest or the stored guest does not
/// go along with it, it is undone, and the reason is returned.
pub fn finish(cx: &Context, record: &mut Record) -> Result<()> {
    let mut outcome = Ok(());
    while let Some((slot, state)) = record.run.hotplug.clone() {
        let Some((device, backend)) = record.device(slot) else { return enter(cx, record, None) };
        let next = match state {
            Hotplug::Storing { spec } => {
                outcome = cx.host.stored.add_device(record.name(), device, &spec);
                outcome.is_err().then_some(Hotplug::Removing)
            }
            Hotplug::Releasing { synced } => {
                outcome = release(cx, record, device, backend, synced);
                outcome.is_ok().then_some(Hotplug::Removing)
            }
            Hotplug::Connecting | Hotplug::Removing => {
                remove(cx, record, device, backend)?;
                record.remove_device(slot);
                None
            }
        };
        enter(cx, record, next.map(|next| (slot, next)))?;
    }
    outcome
}

fn enter(cx: &Context, record: &mut Record, state: Option<(Slot, Hotplug)>) -> Result<()> {
    record.run.hotplug = state;
    cx.registry.save(record)
}

fn release(
    cx: &Context,
    record: &Record,
    device: &Device,
    backend: DomId,
    synced: bool,
) -> Result<()> {
    let ends = cx.ends(record.run.domain, device, backend);
    if synced && cx.live_domain(record)?.is_some() && ends.is_connected()? {
        ends.withdraw(cx.toolstack()).map_err(|cause| stays_attached(record, device, cause))?;
    }
    match record.guest.cd_drive(device.slot()) {
        Some(empty) => cx.host.stored.add_device(record.name(), device, &empty.to_spec()),
        None => cx.host.stored.remove_device(record.name(), device),
    }
}

/// Unplugs a device, and removes each link that has no use without it.
fn remove(cx: &Context, record: &Record, device: &Device, backend: DomId) -> Result<()> {
    let domain = record.run.domain;
    // A domain that is gone has taken its nodes and links with it, and another may have its id.
    let Some(info) = cx.host.xen.find(domain)? else { return Ok(()) };
    cd::eject(cx, record, device, backend)?;
    unplug(cx, record, device, &cx.ends(domain, device, backend))?;
    for &service in info.links() {
        let is_used = record.devices().any(|(other, on)| on == service && other != device);
        if !is_used && cx.services.get(service).is_some_and(ServiceVm::is_backend) {
            link::unlink(cx, domain, service)?;
        }
    }
    Ok(())
}

/// A domain that does not close its end in time loses the device all the same.
pub fn unplug(cx: &Context, record: &Record, device: &Device, ends: &Ends) -> Result<()> {
    ends.unplug(CLOSING_TIME).or_else(|error| {
        let name = record.name();
        cx.host.observer.log(format_args!("{name}: {device} is removed by force: {error}"));
        ends.remove()
    })
}

fn stays_attached(record: &Record, device: &Device, cause: Error) -> Error {
    let (guest, device) = (record.name().into(), device.to_string());
    Error::StaysAttached { guest, device, cause: cause.into() }
}
