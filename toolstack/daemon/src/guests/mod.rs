//! This Toolstack's guests. Whoever changes one holds the claim on its name.

mod backoff;
mod config_text;
mod create;
mod destroy;
mod ending;
mod hotplug;
mod ledger;
mod listing;
mod qemu;
mod rename;
mod room;
mod unbootable;
mod writeback;

use xen_abi::{Class, Errno, Info, sys};
use xenstore_client::path::home;
use xoar_api::{EventKind, Exit, Guest, GuestAction, Vcpu, WaitQuery};

use crate::Toolstack;
use crate::devices::Bus;
use crate::error::{Error, Result, refusal};
use crate::store::Store;
use crate::sync::{Claim, poll_deadline};
pub use config_text::quoted;
pub use ledger::{Domain, Ledger};
use ledger::{Phase, Record};

fn no_such_guest(guest: &str) -> Error {
    refusal!(NotFound, "there is no guest `{guest}`; `xoar list` shows those that exist")
}

fn name_taken(name: &str) -> Error {
    refusal!(Conflict, "a guest called `{name}` exists; choose another name")
}

impl Toolstack {
    fn describe(&self, info: &Info) -> Guest {
        let ledger = self.ledger.lock();
        let devices = ledger.records.get(&info.serial).map_or(&[][..], |record| &record.devices);
        let count = |bus| devices.iter().filter(|device| device.bus() == bus).count() as u32;
        Guest {
            name: info.name().into(),
            domid: info.domid,
            serial: info.serial,
            memory_mib: crate::mib(info.identity.memory_pages.into()),
            vcpus: info.vcpus,
            state: crate::domain::state(info),
            cpu_ns: info.cpu_ns,
            disks: count(Bus::Vbd),
            vifs: count(Bus::Vif),
        }
    }

    fn record(&self, guest: &str) -> Result<Record> {
        self.ledger.lock().find(guest).cloned().ok_or_else(|| no_such_guest(guest))
    }

    /// Waits until nothing else acts on the guest.
    fn claim_guest(&self, guest: &str) -> Result<(Claim<'_>, Record)> {
        loop {
            let name = self.record(guest)?.config.name;
            let (claim, record) = (self.claims.claim(&name), self.record(guest)?);
            // One that is named by its id may have been renamed meanwhile.
            if record.config.name == name {
                return Ok((claim, record));
            }
        }
    }

    /// The record's domain, unless it is gone. Its id may be another's by now.
    fn domain_of(&self, record: &Record) -> Result<Option<Info>> {
        match self.xen.info(record.domid) {
            Ok(info) => Ok(Some(info).filter(|info| info.serial == record.serial)),
            Err(Errno::ESRCH) => Ok(None),
            Err(errno) => Err(errno.into()),
        }
    }

    /// The record's domain, which must not have shut down.
    fn live_domain_of(&self, record: &Record) -> Result<Info> {
        let ended = sys::XOAR_STATE_shutdown | sys::XOAR_STATE_dying;
        let info = self.domain_of(record)?.filter(|info| !info.is(ended));
        info.ok_or_else(|| refusal!(Conflict, "{} has shut down", record.config.name))
    }

    fn save(&self, record: &Record) -> Result<()> {
        ledger::save(&mut Store::open()?, record)?;
        let old = self.ledger.update(|ledger| ledger.records.insert(record.serial, record.clone()));
        if record.phase == Phase::Running && old.is_none_or(|old| old.phase != Phase::Running) {
            self.announce(EventKind::GuestStarted, &record.config.name, record.domid);
        }
        Ok(())
    }

    /// What Xen says this Toolstack owns, so also a domain that is half built or half gone.
    pub fn guests(&self) -> Result<Vec<Guest>> {
        let own = |info: &&Info| info.owner() == Some(self.domid) && info.class() == Class::Guest;
        Ok(self.domains()?.iter().filter(own).map(|info| self.describe(info)).collect())
    }

    pub fn guest(&self, guest: &str) -> Result<Guest> {
        let info = self.domain_of(&self.record(guest)?)?;
        info.map(|info| self.describe(&info)).ok_or_else(|| no_such_guest(guest))
    }

    pub fn vcpus(&self, guest: &str) -> Result<Vec<Vcpu>> {
        let Guest { domid, vcpus, .. } = self.guest(guest)?;
        let describe = |id| {
            let vcpu = self.xen.vcpu_info(domid, id)?;
            let (running, blocked) = (vcpu.running != 0, vcpu.blocked != 0);
            let cpu = (vcpu.online != 0).then_some(vcpu.cpu);
            Ok(Vcpu { id, cpu, running, blocked, cpu_ns: vcpu.cpu_time })
        };
        (0..vcpus.into()).map(describe).collect()
    }

    /// The serial number of the guest's newest run, also if it has ended lately.
    pub fn run_of(&self, guest: &str) -> Result<u64> {
        self.ledger.lock().find_run(guest).ok_or_else(|| no_such_guest(guest))
    }

    pub fn previous_run_of(&self, guest: &str) -> Result<u64> {
        self.run_of(guest)?;
        let previous = self.ledger.lock().find_previous_run(guest);
        previous.ok_or_else(|| refusal!(NotFound, "no earlier run of `{guest}` is known"))
    }

    pub fn act_on_guest(&self, guest: &str, action: GuestAction) -> Result<()> {
        let (_claim, mut record) = self.claim_guest(guest)?;
        let info = self.live_domain_of(&record)?;
        let node = |name| format!("{}/control/{name}", home(info.domid));
        // An HVM guest may have no PV drivers, and then reads nothing in XenStore.
        let is_pc = record.qemu.is_some();
        let is_deaf = || Result::Ok(is_pc && !Store::open()?.exists(&node("feature-poweroff"))?);
        // Xen counts pauses, and an operator does not.
        match (action, info.is(sys::XOAR_STATE_paused)) {
            (GuestAction::Shutdown | GuestAction::Reboot, true) => {
                return Err(refusal!(Conflict, "{guest} is paused; unpause it, or destroy it"));
            }
            (GuestAction::Shutdown, _) => {
                Store::open()?.write(&node("shutdown"), "poweroff")?;
                if is_deaf()? {
                    self.xen.press_power_button(info.domid)?;
                }
            }
            (GuestAction::Reboot, _) if is_deaf()? => {
                return Err(refusal!(
                    Conflict,
                    "{guest} has no PV drivers that could hear this; reboot it from inside, or \
                     shut it down and start it"
                ));
            }
            (GuestAction::Reboot, _) => {
                record.reboot_asked_at = Some(self.console_length(record.serial)?);
                self.save(&record)?;
                Store::open()?.write(&node("shutdown"), "reboot")?;
            }
            (GuestAction::Pause, false) => self.xen.pause(info.domid)?,
            (GuestAction::Unpause, true) => self.xen.unpause(info.domid)?,
            (GuestAction::Pause | GuestAction::Unpause, _) => {}
        }
        Ok(())
    }

    pub fn wait_for_exit(&self, guest: &str, query: WaitQuery) -> Result<Option<Exit>> {
        let serial = query.serial.map_or_else(|| self.run_of(guest), Ok)?;
        let exit = self.ledger.wait_for(poll_deadline(query.wait_ms), |ledger| {
            let exit = ledger.exits.iter().find(|exit| exit.serial == serial).cloned();
            match ledger.records.get(&serial) {
                Some(record) if record.phase != Phase::Preserved => None,
                Some(_) => exit.map(Ok),
                None => Some(exit.ok_or_else(|| no_such_guest(guest))),
            }
        });
        exit.transpose()
    }
}
