//! A guest that is being saved or sent away. It stays as it is meanwhile, and is asked to suspend
//! at the end. The guest is not trusted, so each wait for it is bounded.

use std::time::Duration;

use vm_settings::qemu::Request;
use xen_abi::Errno;
use xenstore_client::path::home;
use xenstore_client::xenbus::State::{Closed, Initialising};
use xoar_api::{Layout, MoveState};

use crate::context::Context;
use crate::device::Bus;
use crate::domain::{Domain, is_live, is_paused, is_suspended};
use crate::error::{Error, Result};
use crate::host::PATIENCE;
use crate::lifecycle::{Moving, Phase, Record};
use crate::manager::Guests;
use crate::store::read_foreign;
use crate::{link, private, provision, qemu, steps, view};

const SUSPEND: &str = "suspend";
/// How long a guest has to take the request.
const ANSWER_TIME: Duration = Duration::from_secs(20);
/// This adds to the downtime, so it is short.
const POLL: Duration = Duration::from_millis(5);

/// All that another run of the guest needs beside its memory and its volumes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    pub name: String,
    pub domain: Domain,
    pub config: String,
    pub layout: Layout,
    /// Whether its stored config has been edited since its start.
    pub is_outdated: bool,
}

impl Guests {
    /// Refuses a guest that could not move.
    pub fn describe_for_move(&self, guest: &str) -> Result<Description> {
        self.change(guest, |record| describe(&self.0, record))
    }

    /// Keeps a guest from changing until the move ends. `state` is `Saving` or `Sending`.
    pub fn begin_leaving(&self, guest: &str, id: &str, state: MoveState) -> Result<Description> {
        self.change(guest, |mut record| {
            let description = describe(&self.0, record.clone())?;
            if state == MoveState::Saving {
                record.guest.require_lasting()?;
            }
            record.run.moving = Some(Moving { id: id.into(), state });
            self.0.registry.save(&record)?;
            if state == MoveState::Sending {
                qemu::ask_own(&self.0, &record, Request::LogWrites)?;
            }
            Ok(description)
        })
    }

    /// Returns once the guest of a move has suspended.
    pub fn suspend(&self, id: &str) -> Result<()> {
        let cx = &self.0;
        let suspend = |mut record: Record| {
            record.run.may_suspend = true;
            cx.registry.save(&record)?;
            private::end_sessions(cx, &record)?;
            if qemu::is_deaf(cx, &record)? {
                stop(cx, &record)?;
            } else {
                ask_to_suspend(cx, &record)?;
            }
            qemu::ask_own(cx, &record, Request::Park)
        };
        self.with_move(id, suspend)?.ok_or(Error::MoveOver)
    }
}

fn ask_to_suspend(cx: &Context, record: &Record) -> Result<()> {
    let node = request_node(record);
    cx.store.connect()?.write(&node, SUSPEND)?;
    let taken = cx.store.wait_for(&node, ANSWER_TIME, |store| {
        Ok((read_foreign::<String>(store, &node)?.as_deref() != Some(SUSPEND)).then_some(()))
    })?;
    taken.ok_or_else(|| Error::NoSuspend(record.name().into()))?;
    await_suspend(cx, record)
}

/// Stops a PC that cannot be asked. That is refused if it uses any of Xen's interfaces after all,
/// as UEFI does for its disks, because it would not connect to them again.
fn stop(cx: &Context, record: &Record) -> Result<()> {
    let (domain, refusal) = (record.run.domain, || Error::NoSuspend(record.name().into()));
    match link::retry_while(cx, Errno::EAGAIN, || cx.host.xen.stop(domain.id)) {
        Err(Errno::EAGAIN | Errno::EBUSY) => return Err(refusal()),
        stopped => stopped?,
    }
    await_suspend(cx, record)?;
    for (device, backend) in record.devices() {
        if !matches!(
            cx.ends(domain, device, backend).states()?.0,
            None | Some(Initialising | Closed)
        ) {
            return Err(refusal());
        }
    }
    Ok(())
}

fn await_suspend(cx: &Context, record: &Record) -> Result<()> {
    let deadline = cx.host.clock.now() + PATIENCE;
    loop {
        match cx.host.xen.find(record.run.domain)? {
            Some(info) if is_suspended(&info) => return Ok(()),
            Some(info) if is_live(&info) && cx.host.clock.now() < deadline => {
                cx.host.clock.sleep(POLL);
            }
            Some(info) if is_live(&info) => return Err(Error::NoSuspend(record.name().into())),
            _ => return Err(Error::GuestEnded),
        }
    }
}

fn request_node(record: &Record) -> String {
    format!("{}/control/shutdown", home(record.run.domain.id))
}

fn describe(cx: &Context, mut record: Record) -> Result<Description> {
    let (name, run) = (record.name().to_owned(), record.run.clone());
    record.require_no_transaction()?;
    let info = cx.require_live(&record)?;
    if is_paused(&info) {
        return Err(Error::Paused(name));
    } else if info.pages > info.identity.memory_pages {
        return Err(Error::StillShrinking(name));
    } else if run.phase != Phase::Running || run.hotplug.is_some() || run.adjusting.is_some() {
        return Err(Error::OutOfStep);
    }
    let vifs = record.guest.devices.iter().filter(|device| device.bus() == Bus::Vif);
    let vifs = vifs.map(|vif| vif.devid).collect();
    let [emulated_disks, emulated_vifs] = [Bus::Vbd, Bus::Vif].map(|bus| {
        let slots = run.qemu.iter().flat_map(|qemu| &qemu.emulates);
        Vec::from_iter(slots.filter(|slot| slot.0 == bus).map(|slot| slot.1))
    });
    let (extra_mib, seen_mib) = (run.shim_mib, run.seen_mib);
    let layout = Layout { extra_mib, seen_mib, vifs, emulated_disks, emulated_vifs };
    provision::read_secrets(cx, &mut record)?;
    let config = view::config(cx, record);
    Ok(Description { name, domain: run.domain, config, layout, is_outdated: run.is_outdated })
}

/// Ends a guest's part in a move, and lets it go on.
pub fn stay(cx: &Context, mut record: Record) -> Result<()> {
    if record.run.may_suspend && cx.live_domain(&record)?.is_some() {
        private::renew_sessions(cx, &record)?;
        // If it has taken the request already, it is resumed once it has suspended.
        let node = request_node(&record);
        cx.store.connect()?.transaction(|store| {
            match read_foreign::<String>(store, &node)?.as_deref() {
                Some(SUSPEND) => Ok(store.write(&node, "")?),
                _ => Result::Ok(()),
            }
        })?;
    }
    if !record.run.may_suspend {
        qemu::go_on(cx, &record)?;
    }
    record.run.moving = None;
    cx.registry.save(&record)?;
    steps::settle(cx, record.run.domain.serial, PATIENCE)
}
