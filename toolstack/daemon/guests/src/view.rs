//! Describes guests and their devices in the API's terms. It changes nothing, and takes no lock
//! on a guest's name.

use std::net::IpAddr;

use xen_abi::{DomId, Info, PAGE_SIZE};
use xoar_api::{Connection, ConsoleType, Disk, Schedule, Size, Vcpu, Vif};
use xoar_config::CpuSet;

use crate::context::Context;
use crate::device::{Bus, Device, Kind, Usage, address_list};
use crate::domain::{self, mib};
use crate::error::{Error, Result};
use crate::guest::Guest;
use crate::lifecycle::{Hotplug, Phase, Record};
use crate::qemu;
use crate::store::read_foreign;

/// The node in which a NetBack keeps the addresses that a vif has taken or leased.
const ADDRESS_NOTE: &str = "addresses";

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
    let record = table.get(info.serial);
    let devices = record.map_or(&[][..], |record| &record.guest.devices);
    let count = |bus: Bus| {
        devices.iter().filter(|it| is_listed(it)).filter(|device| device.bus() == bus).count()
            as u32
    };
    xoar_api::Guest {
        name: info.name().into(),
        domid: info.domid,
        serial: info.serial,
        uuid: record.and_then(|it| it.guest.config.uuid).map(|it| it.to_string()),
        memory_mib: mib(info.identity.memory_pages.max(info.pages).into()),
        vcpus: record.map_or(info.vcpus, |record| record.guest.config.vcpu_count() as u16),
        state: domain::state(info),
        cpu_ns: info.cpu_ns,
        disks: count(Bus::Vbd),
        vifs: count(Bus::Vif),
        waits_for_space: false,
        spare_of: record.and_then(|it| Some(it.run.spare.as_ref()?.pattern.clone())),
    }
}

/// The guest does not see its UEFI variables as a disk.
fn is_listed(device: &Device) -> bool {
    device.usage() != Usage::Nvram
}

fn domain(cx: &Context, record: &Record) -> Result<Info> {
    cx.host.xen.find(record.run.domain)?.ok_or_else(|| Error::NoSuchGuest(record.name().into()))
}

pub fn size(cx: &Context, record: &Record) -> Result<Size> {
    let config = &record.guest.config;
    Ok(Size {
        memory_mib: config.memory(),
        max_memory_mib: config.max_memory(),
        held_kib: u64::from(domain(cx, record)?.pages) * (PAGE_SIZE as u64 >> 10),
        vcpus: config.vcpu_count(),
        max_vcpus: config.max_vcpu_count(),
        warnings: Vec::new(),
    })
}

pub fn schedule(cx: &Context, record: &Record) -> Result<Schedule> {
    let xens = cx.host.xen.schedule(domain(cx, record)?.domid, 0)?;
    let cap = record.guest.config.schedule.cap;
    Ok(Schedule { weight: xens.weight.into(), cap, enforced_cap: xens.cap.into() })
}

pub fn vcpus(cx: &Context, record: &Record) -> Result<Vec<Vcpu>> {
    let guest = domain(cx, record)?;
    let describe = |id| {
        let vcpu = cx.host.xen.vcpu(guest.domid, id)?;
        let (running, blocked) = (vcpu.running != 0, vcpu.blocked != 0);
        let cpu = (vcpu.online != 0).then_some(vcpu.cpu);
        let schedule = cx.host.xen.schedule(guest.domid, id as u16)?;
        let [hard_affinity, soft_affinity] =
            [schedule.hard, schedule.soft].map(|cpus| CpuSet(cpus).to_string());
        Ok(Vcpu { id, cpu, running, blocked, cpu_ns: vcpu.cpu_time, hard_affinity, soft_affinity })
    };
    (0..guest.vcpus.into()).map(describe).collect()
}

pub fn disks(cx: &Context, record: &Record) -> Result<Vec<Disk>> {
    let mut disks = Vec::new();
    for (device, backend) in record.devices().filter(|(device, _)| is_listed(device)) {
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
            let note = format!("{}/{ADDRESS_NOTE}", connection.backend_path);
            let note: Option<String> = read_foreign(&mut cx.store.connect()?, &note)?;
            let (mac, addresses) = (mac.to_string(), noted_addresses(&note.unwrap_or_default()));
            vifs.push(Vif { mac, bridge, ip: address_list(&ip), addresses, connection });
        }
    }
    Ok(vifs)
}

/// Reads a NetBack's note, such as `1 192.0.2.4@3600 fe80::1`. Its first word is the format.
fn noted_addresses(note: &str) -> Vec<String> {
    let words = note.strip_prefix("1 ").unwrap_or_default().split(' ');
    let addresses = words.filter_map(|word| word.split('@').next()?.parse::<IpAddr>().ok());
    addresses.map(|address| address.to_string()).collect()
}

fn connection(
    cx: &Context,
    record: &Record,
    device: &Device,
    backend: DomId,
) -> Result<Connection> {
    let ends = qemu::ends(cx, record, device, backend)?;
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
    let Guest { config, devices } = &mut record.guest;
    for device in devices {
        if let Kind::Disk { volume, .. } = &mut device.kind {
            *volume = config.volume_behind(volume).into();
        }
    }
    config.nvram = config.nvram.as_deref().map(|volume| config.volume_behind(volume).into());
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
