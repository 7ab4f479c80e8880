//! Describes guests and their devices in the API's terms. It changes nothing, and takes no lock
//! on a guest's name.

use xen_abi::{DomId, Info};
use xoar_api::{Connection, ConsoleType, Disk, Vcpu, Vif};

use crate::context::Context;
use crate::device::{Bus, Device, Kind, address_list};
use crate::domain::{self, mib};
use crate::error::{Error, Result};
use crate::lifecycle::{Hotplug, Phase, Record};

/// One console of one run of a guest.
pub struct RunConsole {
    /// The serial number of the domain whose console it is. A serial port is a QemuVM's console.
    pub writer: u64,
    /// Whether the run has a record, and so may be typed to.
    pub is_current: bool,
    /// If the run is to be replaced, this much of its output is from before that was decided.
    pub restarting_from: Option<u64>,
}

pub fn guest(cx: &Context, info: &Info) -> xoar_api::Guest {
    let table = cx.registry.table();
    let devices = table.get(info.serial).map_or(&[][..], |record| &record.guest.devices);
    let count = |bus: Bus| devices.iter().filter(|device| device.bus() == bus).count() as u32;
    xoar_api::Guest {
        name: info.name().into(),
        domid: info.domid,
        serial: info.serial,
        memory_mib: mib(info.identity.memory_pages.into()),
        vcpus: info.vcpus,
        state: domain::state(info),
        cpu_ns: info.cpu_ns,
        disks: count(Bus::Vbd),
        vifs: count(Bus::Vif),
        waits_for_space: false,
    }
}

pub fn vcpus(cx: &Context, guest: &xoar_api::Guest) -> Result<Vec<Vcpu>> {
    let describe = |id| {
        let vcpu = cx.host.xen.vcpu(guest.domid, id)?;
        let (running, blocked) = (vcpu.running != 0, vcpu.blocked != 0);
        let cpu = (vcpu.online != 0).then_some(vcpu.cpu);
        Ok(Vcpu { id, cpu, running, blocked, cpu_ns: vcpu.cpu_time })
    };
    (0..guest.vcpus.into()).map(describe).collect()
}

pub fn disks(cx: &Context, record: &Record) -> Result<Vec<Disk>> {
    let mut disks = Vec::new();
    for (device, backend) in record.devices() {
        if let Kind::Disk { vdev, volume, writable, .. } = device.kind.clone() {
            let connection = connection(cx, record, device, backend)?;
            disks.push(Disk { vdev, volume, writable, connection });
        }
    }
    Ok(disks)
}

pub fn vifs(cx: &Context, record: &Record) -> Result<Vec<Vif>> {
    let mut vifs = Vec::new();
    for (device, backend) in record.devices() {
        if let Kind::Vif { mac, bridge, ip, .. } = device.kind.clone() {
            let connection = connection(cx, record, device, backend)?;
            vifs.push(Vif { mac: mac.to_string(), bridge, ip: address_list(&ip), connection });
        }
    }
    Ok(vifs)
}

fn connection(
    cx: &Context,
    record: &Record,
    device: &Device,
    backend: DomId,
) -> Result<Connection> {
    let ends = cx.ends(record.run.domain, device, backend);
    let [frontend_state, backend_state] =
        <[_; 2]>::from(ends.states()?).map(|state| state.map_or(0, |it| it as u8));
    Ok(Connection {
        devid: device.devid,
        backend: cx.services.name_of(backend),
        backend_domid: backend,
        backend_path: ends.backend_path().into(),
        constraint_group: Some(device.group.clone()).filter(|group| !group.is_empty()),
        frontend_state,
        backend_state,
    })
}

/// Writes a config for a guest as it runs. A device that is coming or going is left out.
pub fn config(cx: &Context, mut record: Record) -> String {
    if let Some((slot, Hotplug::Connecting | Hotplug::Removing)) = record.run.hotplug {
        record.remove_device(slot);
    }
    record.guest.to_config(|device| {
        let placed = record.device(device.slot());
        placed.map(|(_, backend)| cx.services.name_of(backend)).unwrap_or_default()
    })
}

pub fn console(cx: &Context, run: u64, kind: Option<ConsoleType>) -> Result<RunConsole> {
    let table = cx.registry.table();
    let record = table.get(run);
    let serial_port = record.map_or(table.exits.serial_port(run), Record::serial_port);
    let writer = match (kind, serial_port) {
        (Some(ConsoleType::Pv), _) | (None, None) => run,
        (_, Some(qemu)) => qemu.serial,
        (_, None) => return Err(Error::NoSerialPort),
    };
    let restarting_from = record.and_then(|Record { run, .. }| {
        let is_due =
            matches!(run.phase, Phase::BackingOff { .. } | Phase::Ending { restart: true, .. });
        run.reboot_asked_at.or(is_due.then_some(u64::MAX))
    });
    Ok(RunConsole { writer, is_current: record.is_some(), restarting_from })
}
