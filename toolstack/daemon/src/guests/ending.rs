//! Brings guests in line with their records: carries out `on_poweroff` and its kin, and finishes
//! or undoes what the Toolstack was doing when it was rolled back.
//!
//! It acts on the states that it finds and never on their changes, so a restart of the Toolstack
//! is no special case. Xen is trusted for why a guest stopped.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use linux_agent::{EventChannel, log};
use xen_abi::{Info, sys};
use xoar_api::{EventKind, Exit, ExitReason};
use xoar_config::Action;

use super::backoff;
use super::create::Launch;
use super::ledger::{self, Phase, Record};
use super::qemu::guest_name;
use crate::Toolstack;
use crate::error::Result;
use crate::store::Store;

/// How often the guests are looked at without an event from Xen, and while one is claimed.
const IDLE: Duration = Duration::from_secs(5);
const BUSY: Duration = Duration::from_millis(250);
/// Of a restart's error, in the list of exits.
const MAX_ERROR_CHARS: usize = 300;

/// What a record calls for, given its domain's shutdown reason if it has one, and the uptime.
fn next_phase(record: &Record, exists: bool, shutdown: Option<u32>, now_ns: u64) -> Phase {
    let config = &record.config;
    let (reason, action) = match (record.phase, shutdown) {
        (Phase::Ending { .. } | Phase::Building, _) => return record.phase,
        _ if !exists => (ExitReason::Destroyed, Action::Destroy),
        (Phase::Preserved, _) => return Phase::Preserved,
        (Phase::BackingOff { until_ns, .. }, _) if now_ns < until_ns => return record.phase,
        (Phase::BackingOff { reason, .. }, _) => return Phase::Ending { reason, restart: true },
        (_, None) => return Phase::Running,
        (_, Some(code)) => match exit_reason(code) {
            reason @ ExitReason::Poweroff => (reason, config.on_poweroff),
            reason @ ExitReason::Reboot => (reason, config.on_reboot),
            reason @ ExitReason::Watchdog => (reason, config.on_watchdog),
            reason => (reason, config.on_crash),
        },
    };
    let delay_ns = backoff::delay(backoff::short_runs(record, now_ns)).as_nanos() as u64;
    match action {
        Action::Preserve => Phase::Preserved,
        Action::Restart if delay_ns > 0 => {
            Phase::BackingOff { reason, until_ns: now_ns + delay_ns }
        }
        _ => Phase::Ending { reason, restart: action == Action::Restart },
    }
}

pub(super) fn exit_reason(code: u32) -> ExitReason {
    match code {
        sys::SHUTDOWN_poweroff => ExitReason::Poweroff,
        sys::SHUTDOWN_reboot => ExitReason::Reboot,
        sys::SHUTDOWN_watchdog => ExitReason::Watchdog,
        // Nothing would resume a guest that suspends itself or asks for a soft reset.
        _ => ExitReason::Crash,
    }
}

pub(super) fn shutdown_reason(info: &Info) -> Option<u32> {
    info.is(sys::XOAR_STATE_shutdown).then_some(info.shutdown_reason)
}

/// Why a run has stopped, if it has. A guest that loses its QemuVM has crashed.
fn stop_reason<'a>(record: &Record, find: impl Fn(u64) -> Option<&'a Info>) -> Option<u32> {
    let runs = |info: &Info| !info.is(sys::XOAR_STATE_shutdown | sys::XOAR_STATE_dying);
    let lost = record.qemu.as_ref().is_some_and(|qemu| !find(qemu.domain.serial).is_some_and(runs));
    shutdown_reason(find(record.serial)?).or(lost.then_some(sys::SHUTDOWN_crash))
}

fn exit(record: &Record, reason: ExitReason) -> Exit {
    let (name, domid, serial) = (record.config.name.clone(), record.domid, record.serial);
    Exit { name, domid, serial, reason, restarted_as: None, restart_error: None, boot_error: None }
}

impl Toolstack {
    /// Runs for good, in a thread of its own.
    pub fn watch_guests(&'static self) -> Result<std::convert::Infallible> {
        let events = EventChannel::virq(sys::VIRQ_DOM_EXC)?;
        self.finish_renames();
        loop {
            let domains = self.roster()?;
            self.announce_crashes(&domains);
            let names = self.unsettled_guests(&domains, self.xen.host()?.uptime_ns);
            let patience = if names.is_empty() { IDLE } else { BUSY };
            for name in names {
                let Some(claim) = self.claims.try_claim(&name) else { continue };
                std::thread::Builder::new().spawn(move || {
                    if let Err(error) = self.settle(&name) {
                        log!("{name}: {error}");
                        std::thread::sleep(IDLE);
                    }
                    drop(claim);
                })?;
            }
            events.wait(Some(patience))?;
        }
    }

    fn unsettled_guests(&self, domains: &[Info], now_ns: u64) -> BTreeSet<String> {
        let ledger = self.ledger.lock();
        let by_serial = BTreeMap::from_iter(domains.iter().map(|info| (info.serial, info)));
        let recorded = ledger.records.values().flat_map(Record::domains);
        let recorded = BTreeSet::from_iter(recorded.map(|domain| domain.serial));
        let strays = domains.iter().filter(|info| {
            info.owner() == Some(self.domid)
                && info.is(sys::XOAR_STATE_sealed)
                && !recorded.contains(&info.serial)
        });
        let due = ledger.records.values().filter(|record| {
            let find = |serial| by_serial.get(&serial).copied();
            let next = next_phase(
                record,
                find(record.serial).is_some(),
                stop_reason(record, find),
                now_ns,
            );
            next != record.phase
                || matches!(next, Phase::Ending { .. } | Phase::Building)
                || record.unsettled.is_some()
        });
        let names = strays.map(guest_name).chain(due.map(|record| record.config.name.as_str()));
        names.map(String::from).collect()
    }

    /// The caller holds the claim on `name`.
    fn settle(&self, name: &str) -> Result<()> {
        let records = self.ledger.lock().records.clone();
        for mut record in records.into_values().filter(|record| record.config.name == name) {
            let info = self.domain_of(&record)?;
            let domains = self.roster()?;
            let find = |serial| domains.iter().find(|info| info.serial == serial);
            let shutdown = stop_reason(&record, find);
            let now_ns = self.xen.host()?.uptime_ns;
            let next = next_phase(&record, info.is_some(), shutdown, now_ns);
            let next = self.unless_unbootable(&record, next);
            if next == Phase::Running && record.phase == Phase::Starting {
                info.filter(|info| info.is(sys::XOAR_STATE_paused))
                    .map_or(Ok(()), |info| self.xen.unpause(info.domid))?;
            }
            if matches!(next, Phase::Preserved | Phase::BackingOff { .. }) {
                // One that has lost its QemuVM would run on.
                info.filter(|info| !info.is(sys::XOAR_STATE_shutdown | sys::XOAR_STATE_paused))
                    .map_or(Ok(()), |info| self.xen.pause(info.domid))?;
            }
            if let (Phase::Preserved, Some(code)) = (next, shutdown) {
                self.note_exit(exit(&record, exit_reason(code)))?;
            }
            if next != record.phase {
                if record.phase.runs() && !next.runs() {
                    record.short_runs = backoff::short_runs(&record, now_ns);
                }
                record.phase = next;
                self.save(&record)?;
            }
            match next {
                Phase::Ending { reason, restart } => self.end(record, reason, restart)?,
                Phase::Building => self.forget(record.serial)?,
                _ => self.remove_unsettled(&mut record)?,
            }
        }
        self.discard_unfinished(name)
    }

    /// Each step can be repeated, and the record goes last.
    pub(super) fn end(&self, mut record: Record, reason: ExitReason, restart: bool) -> Result<()> {
        self.destroy_domains(&record.domains())?;
        let mut exit = exit(&record, reason);
        let mut ledger = self.ledger.lock();
        let successor = ledger.records.values().find(|next| next.replaces == Some(record.serial));
        exit.restarted_as = successor.map(|successor| successor.serial);
        if let Some(ended) = ledger.records.get_mut(&record.serial) {
            // Its volumes are free for the next run.
            ended.devices.clear();
        }
        drop(ledger);

        if restart && exit.restarted_as.is_none() {
            record.devices.retain(|device| Some(device) != record.unsettled.as_ref());
            let devices = record.devices.into_iter().map(Into::into).collect();
            let (config, replaces) = (record.config, Some(record.serial));
            let short_runs = record.short_runs;
            self.discard_unfinished(&config.name)?;
            match self.launch(Launch { config, devices, paused: false, replaces, short_runs }) {
                Ok(info) => exit.restarted_as = Some(info.serial),
                Err(error) => {
                    log!("cannot restart {}: {error}", exit.name);
                    exit.restart_error =
                        Some(error.to_string().chars().take(MAX_ERROR_CHARS).collect());
                }
            }
        }
        self.note_exit(exit)?;
        self.forget(record.serial)
    }

    fn note_exit(&self, exit: Exit) -> Result<()> {
        let exit = self.with_boot_error(exit);
        // One at a time, so that the newest list is the one that stays in XenStore.
        let _turn = self.saving_exits.lock();
        if self.ledger.lock().exits.iter().all(|known| known.serial != exit.serial) {
            self.announce(EventKind::GuestEnded, &exit.name, xoar_api::word(exit.reason));
        }
        let json = self.ledger.update(|ledger| ledger.add_exit(exit));
        ledger::save_exits(&mut Store::open()?, &json)
    }

    pub(super) fn forget(&self, serial: u64) -> Result<()> {
        ledger::erase(&mut Store::open()?, serial)?;
        self.ledger.update(|ledger| ledger.remove(serial));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(phase: Phase, on_crash: Action) -> Record {
        let config = xoar_config::Guest { on_crash, ..Default::default() };
        Record { phase, config, ..Default::default() }
    }

    #[test]
    fn each_shutdown_gets_its_own_action() {
        let after =
            |on_crash, code| next_phase(&record(Phase::Running, on_crash), true, Some(code), 0);
        let ending = |reason, restart| Phase::Ending { reason, restart };
        let restart = Action::Restart;
        assert_eq!(after(restart, sys::SHUTDOWN_poweroff), ending(ExitReason::Poweroff, false));
        assert_eq!(after(restart, sys::SHUTDOWN_reboot), ending(ExitReason::Reboot, true));
        assert_eq!(after(restart, sys::SHUTDOWN_watchdog), ending(ExitReason::Watchdog, false));
        assert_eq!(after(restart, sys::SHUTDOWN_crash), ending(ExitReason::Crash, true));
        assert_eq!(after(Action::Destroy, sys::SHUTDOWN_suspend), ending(ExitReason::Crash, false));
        assert_eq!(after(Action::Preserve, sys::SHUTDOWN_crash), Phase::Preserved);
    }

    #[test]
    fn a_second_short_run_waits_before_it_restarts() {
        let (crash, reason, until_ns) =
            (Some(sys::SHUTDOWN_crash), ExitReason::Crash, 5_000_000_001);
        let mut looping = Record { short_runs: 1, ..record(Phase::Running, Action::Restart) };
        looping.phase = next_phase(&looping, true, crash, 1);
        assert_eq!(looping.phase, Phase::BackingOff { reason, until_ns });
        assert_eq!(next_phase(&looping, true, crash, until_ns - 1), looping.phase);
        assert_eq!(
            next_phase(&looping, true, crash, until_ns),
            Phase::Ending { reason, restart: true }
        );
    }

    #[test]
    fn a_new_life_goes_on_from_the_saved_phase() {
        let from = |phase, exists| next_phase(&record(phase, Action::Restart), exists, None, 0);
        let rebooting = Phase::Ending { reason: ExitReason::Reboot, restart: true };
        assert_eq!(from(Phase::Starting, true), Phase::Running);
        assert_eq!(from(rebooting, false), rebooting);
        let vanished = Phase::Ending { reason: ExitReason::Destroyed, restart: false };
        assert_eq!(from(Phase::Running, false), vanished);
    }
}
