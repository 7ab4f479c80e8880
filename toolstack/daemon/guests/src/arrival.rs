//! A guest that is restored, or migrates here. It gets a record and all that it needs before its
//! Mover fills it, so that a host that cannot take it says so at the start.

use mover_protocol::Request;
use vm_settings::qemu::Request as QemuRequest;
use xen_abi::{Class, DomId};
use xoar_api::Layout;

use crate::context::Context;
use crate::device::Bus;
use crate::error::{Error, Result};
use crate::guest::Config;
use crate::host::PATIENCE;
use crate::launch::{self, Launch};
use crate::lifecycle::{Phase, Record};
use crate::manager::Guests;
use crate::{private, qemu, steps};

pub struct Arrival<'a> {
    pub id: &'a str,
    /// This is the incoming Mover that is to fill it.
    pub mover: DomId,
    pub layout: &'a Layout,
    /// Whether its disks are still being copied. Each then names its volume exactly.
    pub awaits_disks: bool,
    /// Whether it takes the config of the stored guest at its next reboot.
    pub is_outdated: bool,
}

impl Guests {
    /// Returns the request that has the Mover fill the guest's domain.
    pub fn begin_arrival(&self, mut config: Config, arrival: &Arrival) -> Result<Request> {
        let (cx, name) = (&self.0, config.name.clone());
        config.runnable()?;
        // Another host's backends may have had other names.
        let lacks = |class, name: &mut String| cx.services.backends(class, Some(name)).is_err();
        for vif in &mut config.vifs {
            vif.backend.take_if(|name| lacks(Class::NetBack, name));
        }
        for disk in &mut config.disks {
            disk.backend.take_if(|name| lacks(Class::BlkBack, name));
        }
        let _lock = cx.locks.lock(&[&name]);
        self.require_unused(&name)?;
        let record = Launch::arrive(cx, config, arrival).inspect_err(|_| self.tidy(&name))?;
        let on_demand = record.run.seen_mib > record.guest.config.memory();
        Ok(Request::Fill { guest: record.run.domain.id, on_demand })
    }

    /// Is called once the Mover has sealed the guest, and its volumes are whole. Its vifs wait,
    /// because a NetBack keeps the frames for a vif's address off the wire. Only a QemuVM gets its
    /// own now: QEMU needs them to load its state, and the guest can still stay if that fails.
    pub fn make_ready(&self, id: &str) -> Result<()> {
        let cx = &self.0;
        let prepare = |mut record: Record| {
            if record.run.phase != Phase::Arriving {
                return Err(Error::OutOfStep);
            }
            launch::plug(cx, &record, |device| device.bus() != Bus::Vif)?;
            private::start(cx, &mut record)?;
            qemu::equip(cx, &record)?;
            qemu::ask_own(cx, &record, QemuRequest::AwaitLoad)?;
            record.run.phase = Phase::Ready;
            cx.registry.save(&record)
        };
        self.with_move(id, prepare)?.ok_or(Error::MoveOver)
    }

    /// Starts a restored guest that is ready.
    pub fn start_restored(&self, id: &str, paused: bool) -> Result<()> {
        self.with_move(id, |record| start(&self.0, record, paused))?.ok_or(Error::MoveOver)
    }
}

pub fn start(cx: &Context, mut record: Record, paused: bool) -> Result<()> {
    if record.run.phase != Phase::Ready {
        return Err(Error::OutOfStep);
    }
    (record.run.phase, record.run.moving) = (Phase::Arrived { paused }, None);
    cx.registry.save(&record)?;
    steps::settle(cx, record.run.domain.serial, PATIENCE)
}
