//! A guest's run on this host: its states, and the step that each of them calls for.
//!
//! ```text
//!            launch             unpause           it stops, or is destroyed
//! (no record) ───► Starting ───────────► Running ───────────────┬──► Preserved ──┐
//!      ▲                                                        ├──► BackingOff ─┤
//!      │           forget        restart, if it is due          ▼                │
//!      └──────────────────────◄──────────────────────◄────── Ending ◄────────────┘
//!                                                   destroy the domains
//! ```
//!
//! A run begins with a launch, which has these steps:
//!
//! 1. It reserves memory, and a backend and a volume for each device, and makes the volumes that
//!    are still missing.
//! 2. It opens the kernel and the ramdisk, and has the Builder make the domains.
//! 3. It links them to their backends, and plugs the devices in XenStore.
//! 4. It starts the private applications, and the QemuVM of an HVM guest.
//! 5. It saves the [`Record`].
//!
//! Before the last step there is no record, and a domain without one is destroyed. That is how a
//! launch is undone, both after an error and after a restart of the Toolstack.
//!
//! A guest that is restored or migrates here has `Arriving`, `Ready` and `Arrived` before
//! `Starting`, and `arrival.rs` takes it through them.
//!
//! Once there is a record, [`Record::next_step`] says what is to be done. It looks only at that and at
//! what Xen reports, and never at what happened before. A record is saved before the step that it
//! calls for, and each step can be repeated. So a restarted Toolstack needs no recovery code: it
//! asks for the next step, as it always does.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use xen_abi::{DomId, Info, sys};
use xoar_api::{Exit, ExitReason, MoveState};
use xoar_config::{Action, GATE_PREFIX, MAX_PRIVATE, QEMU_PREFIX};

use crate::device::{Device, Slot, is_default};
use crate::domain::{Domain, is_live, is_suspended};
use crate::error::{Error, Result};
use crate::gate::{self, Gate};
use crate::guest::Guest;
use crate::private::{self, PrivateVm};
use crate::shares::Shares;

/// A run that lasts this long is not in a crash loop.
const LONG_RUN: Duration = Duration::from_secs(60);
const FIRST_BACKOFF: Duration = Duration::from_secs(5);
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);

/// All that the Toolstack saves about one run of a guest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub guest: Guest,
    pub run: Run,
}

/// The part of a record that has a meaning only on this host and in this boot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    pub domain: Domain,
    pub phase: Phase,
    /// The backend of each of the guest's devices.
    pub backends: Vec<(Slot, DomId)>,
    /// The memory of its domains, which includes the PV shim's, the QemuVM's, the Gate's and that
    /// of its private applications.
    pub memory_mib: u64,
    /// The PV shim's part of that.
    #[serde(default, skip_serializing_if = "is_default")]
    pub shim_mib: u32,
    /// The memory that the guest sees, which is its `maxmem` at the start.
    pub seen_mib: u32,
    /// The host's uptime at its start.
    pub started_ns: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub qemu: Option<QemuVm>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub gate: Option<Gate>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub gate_failures: gate::Failures,
    pub private: Vec<PrivateVm>,
    /// Whether its manifests have rules that may not be in force yet.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_new_rules: bool,
    /// A transaction's manifest had refused this many of its frames when it ended.
    #[serde(default, skip_serializing_if = "is_default")]
    pub refusals: Option<u64>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub hotplug: Option<(Slot, Hotplug)>,
    /// What the guest's sizes and schedule are being changed to.
    #[serde(default, skip_serializing_if = "is_default")]
    pub adjusting: Option<Box<Shares>>,
    /// The serial number of the run that this one is a restart of.
    #[serde(default, skip_serializing_if = "is_default")]
    pub replaces: Option<u64>,
    /// How many runs in a row have ended by themselves soon after their start.
    #[serde(default, skip_serializing_if = "is_default")]
    pub short_runs: u32,
    /// How much it had written to its console when it was asked to reboot.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reboot_asked_at: Option<u64>,
    /// Whether its next run takes the config of the stored guest, which has been edited.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_outdated: bool,
    /// While a guest is being moved, nothing else changes it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub moving: Option<Moving>,
    /// Whether it has been asked to suspend, and not been resumed since. Any other suspend is a crash.
    #[serde(default, skip_serializing_if = "is_default")]
    pub may_suspend: bool,
    /// Until a spare has been taken, nothing else changes it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub spare: Option<Box<Spare>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spare {
    /// The stored guest that it is a copy of, and a hash of that one's config and volumes.
    pub pattern: String,
    pub version: String,
    /// The vif that will get rules by name. Its Gate is built ahead.
    pub gated_vif: Option<u32>,
    pub stage: SpareStage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SpareStage {
    /// It has booted, and is paused.
    Ready,
    Booting,
    /// It is being handed out. If that is cut short, it is destroyed, so none is used twice.
    Taking,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Moving {
    pub id: String,
    /// It is `Saving`, `Sending` or `Receiving`. The later states are on the disk.
    pub state: MoveState,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QemuVm {
    pub domain: Domain,
    /// The guest's devices that it emulates, and its empty CD drives.
    pub emulates: Vec<Slot>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// A Mover is filling its domain.
    Arriving,
    /// Its domain is whole and has its disks. It waits to be taken or discarded.
    Ready,
    /// It has been taken, and has yet to get its vifs.
    Arrived { paused: bool },
    /// The guest is complete, and has yet to be unpaused.
    Starting,
    /// The guest runs, unless a user has paused it.
    Running,
    /// It has stopped, and its config says `preserve`.
    Preserved,
    /// It has stopped, and restarts when the host's uptime is `until_ns`.
    BackingOff { reason: ExitReason, until_ns: u64 },
    /// Its domains are being destroyed, and perhaps replaced.
    Ending { reason: ExitReason, restart: bool },
}

/// How far the attaching or detaching of a device has come. An attach goes through `Connecting`
/// and `Storing`, and a detach through `Releasing` and `Removing`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hotplug {
    /// The device is being linked and plugged. If that is cut short, the device is removed.
    Connecting,
    /// It is attached, and `spec` is being added to the stored guest of the same name.
    Storing { spec: String },
    /// It is being taken out of the stored guest. With `synced`, the guest first closes it.
    Releasing { synced: bool },
    /// It is being unplugged and unlinked.
    Removing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Plugs the vifs of a guest that has arrived, and enters `Starting` unless it stays paused.
    PlugVifs { paused: bool },
    /// Lets a guest go on that has suspended for a move that is over.
    Resume,
    /// Lets the guest run, and enters `Running`.
    Unpause,
    /// Enters the phase that [`Record::stop`] chooses.
    Stop(ExitReason),
    /// Enters `Ending`, with a restart.
    EndBackoff(ExitReason),
    /// Has Xen destroy the domains. They are gone once every service VM has unmapped their pages.
    DestroyDomains,
    /// Launches the guest's next run, on the same backends.
    Restart(ExitReason),
    /// Notes how the run ended, and erases its record.
    Forget(ExitReason),
    /// Completes or undoes the attach or detach in [`Run::hotplug`].
    FinishHotplug,
    /// Completes or drops the change in [`Run::adjusting`].
    FinishAdjusting,
    /// Gives the domains the name that the record has.
    RenameDomains,
    /// Puts the rules in the record into force.
    EnforceRules,
    /// Starts, replaces or removes the guest's Gate.
    TendGate,
    /// Replaces the private applications that have crashed or are gone.
    TendPrivate,
}

/// What there is to see of a run at one moment.
#[derive(Clone, Copy, Default)]
pub struct Observed {
    /// The guest's domain, unless it is gone.
    pub guest: Option<Info>,
    pub qemu: Option<Info>,
    pub gate: Option<Info>,
    pub private: [Option<Info>; MAX_PRIVATE],
    /// Whether a later run has replaced this one.
    pub is_replaced: bool,
    pub uptime_ns: u64,
}

impl Record {
    /// Returns `None` if the run is as it should be.
    pub fn next_step(&self, seen: &Observed) -> Option<Step> {
        let hotplug = self.run.hotplug.is_some().then_some(Step::FinishHotplug);
        let guest = seen.guest.filter(|info| !info.is(sys::XOAR_STATE_dying));
        let stopped = self.stop_reason(seen);
        match self.run.phase {
            Phase::Ending { .. }
                if seen.guest.or(seen.qemu).or(seen.gate).is_some()
                    || seen.private.iter().any(Option::is_some) =>
            {
                Some(Step::DestroyDomains)
            }
            Phase::Ending { reason, restart: true } if !seen.is_replaced => {
                hotplug.or(Some(Step::Restart(reason)))
            }
            Phase::Ending { reason, .. } => hotplug.or(Some(Step::Forget(reason))),
            _ if guest.is_none() => Some(Step::Stop(ExitReason::Destroyed)),
            _ if self.spare_stage() == Some(SpareStage::Taking) => {
                Some(Step::Stop(ExitReason::Destroyed))
            }
            Phase::Arriving | Phase::Ready => None,
            Phase::Arrived { paused } => Some(Step::PlugVifs { paused }),
            Phase::Running if self.run.may_suspend && guest.as_ref().is_some_and(is_suspended) => {
                self.run.moving.is_none().then_some(Step::Resume)
            }
            Phase::Starting | Phase::Running if stopped.is_some() => stopped.map(Step::Stop),
            Phase::Starting => Some(Step::Unpause),
            Phase::Running if self.run.has_new_rules => Some(Step::EnforceRules),
            Phase::Running
                if hotplug.is_none()
                    && gate::due_ns(self, seen).is_some_and(|due| due <= seen.uptime_ns) =>
            {
                Some(Step::TendGate)
            }
            Phase::Running
                if private::due_ns(self, seen).is_some_and(|it| it <= seen.uptime_ns) =>
            {
                Some(Step::TendPrivate)
            }
            Phase::BackingOff { reason, until_ns } if seen.uptime_ns >= until_ns => {
                Some(Step::EndBackoff(reason))
            }
            Phase::Running | Phase::Preserved | Phase::BackingOff { .. } => {
                let adjusting = self.run.adjusting.is_some().then_some(Step::FinishAdjusting);
                hotplug.or(adjusting).or(self.misnamed(seen).next().map(|_| Step::RenameDomains))
            }
        }
    }

    /// Says why the guest has stopped, if it has. One that loses its QemuVM has crashed.
    fn stop_reason(&self, seen: &Observed) -> Option<ExitReason> {
        shutdown_reason(seen.guest.as_ref()?)
            .or(self.has_lost_qemu(seen).then_some(ExitReason::Crash))
    }

    pub fn has_lost_qemu(&self, seen: &Observed) -> bool {
        self.run.qemu.is_some() && !seen.qemu.as_ref().is_some_and(is_live)
    }

    /// Returns the setting of `on_poweroff`, `on_reboot`, `on_watchdog` or `on_crash` that applies.
    pub fn action(&self, reason: ExitReason) -> Action {
        let config = &self.guest.config;
        let action = match reason {
            _ if self.run.spare.is_some() => Action::Destroy,
            ExitReason::Destroyed => Action::Destroy,
            ExitReason::Poweroff => config.on_poweroff,
            ExitReason::Reboot => config.on_reboot,
            ExitReason::Watchdog => config.on_watchdog,
            ExitReason::Crash => config.on_crash,
        };
        match action {
            _ if config.member.is_none() => action,
            // A transaction is one run, and needs its disks back afterwards.
            Action::CoredumpDestroy | Action::CoredumpRestart => Action::CoredumpDestroy,
            _ => Action::Destroy,
        }
    }

    /// Applies that setting to a run that has stopped.
    pub fn stop(&mut self, reason: ExitReason, cannot_boot: bool, uptime_ns: u64) {
        let cannot_boot = cannot_boot && reason != ExitReason::Destroyed;
        let reason = if cannot_boot { ExitReason::Crash } else { reason };
        let (action, run) = (self.action(reason), &mut self.run);
        // Reboots count as crashes do, since Linux reports a panic in a PVH guest as a reboot.
        let lasted = Duration::from_nanos(uptime_ns.saturating_sub(run.started_ns));
        let is_short = lasted < LONG_RUN && run.reboot_asked_at.is_none();
        run.short_runs = if is_short { run.short_runs.saturating_add(1) } else { 0 };
        run.phase = match (action, backoff(run.short_runs).as_nanos() as u64) {
            (Action::Preserve, _) => Phase::Preserved,
            (Action::Destroy | Action::CoredumpDestroy, _) => {
                Phase::Ending { reason, restart: false }
            }
            // Another try would fail in the same way.
            _ if cannot_boot => Phase::Ending { reason, restart: false },
            (_, 0) => Phase::Ending { reason, restart: true },
            (_, wait) => Phase::BackingOff { reason, until_ns: uptime_ns + wait },
        };
    }

    /// Returns each live domain whose name differs from the record's, with the name it should have.
    pub fn misnamed(&self, seen: &Observed) -> impl Iterator<Item = (DomId, String)> {
        let domains =
            [(seen.guest, ""), (seen.qemu, QEMU_PREFIX), (seen.gate, GATE_PREFIX)].into_iter();
        let domains = domains.map(|(info, prefix)| (info, format!("{prefix}{}", self.name())));
        let private = self.guest.config.private.iter().map(|it| it.vm_name(self.name()));
        domains.chain(seen.private.into_iter().zip(private)).filter_map(|(info, name)| {
            let info = info.filter(|info| !info.is(sys::XOAR_STATE_dying))?;
            (info.name() != name).then_some((info.domid, name))
        })
    }

    pub fn spare_stage(&self) -> Option<SpareStage> {
        self.run.spare.as_ref().map(|spare| spare.stage)
    }

    /// A guest in a transaction keeps its name, its devices and its host.
    pub fn require_no_transaction(&self) -> Result<()> {
        match self.guest.config.member {
            Some(_) => Err(Error::InTransaction(self.name().into())),
            None => Ok(()),
        }
    }

    pub fn name(&self) -> &str {
        &self.guest.config.name
    }

    /// Returns the guest's domain, and then those that serve it alone.
    pub fn domains(&self) -> Vec<Domain> {
        let qemu = self.run.qemu.as_ref().map(|qemu| qemu.domain);
        [self.run.domain]
            .into_iter()
            .chain(qemu)
            .chain(self.run.gate.map(|gate| gate.domain))
            .chain(self.run.private.iter().map(|vm| vm.domain))
            .collect()
    }

    /// Returns each device with its backend.
    pub fn devices(&self) -> impl Iterator<Item = (&Device, DomId)> {
        self.guest.devices.iter().filter_map(|device| {
            let placed = self.run.backends.iter().find(|(slot, _)| *slot == device.slot());
            placed.map(|(_, backend)| (device, *backend))
        })
    }

    pub fn device(&self, slot: Slot) -> Option<(&Device, DomId)> {
        self.devices().find(|(device, _)| device.slot() == slot)
    }

    /// Adds a device, in place of any that has its slot.
    pub fn add_device(&mut self, device: &Device, backend: DomId) {
        self.remove_device(device.slot());
        self.guest.devices.push(device.clone());
        self.run.backends.push((device.slot(), backend));
    }

    pub fn remove_device(&mut self, slot: Slot) {
        self.guest.devices.retain(|device| device.slot() != slot);
        self.run.backends.retain(|(other, _)| *other != slot);
    }

    pub fn is_emulated(&self, slot: Slot) -> bool {
        self.run.qemu.as_ref().is_some_and(|qemu| qemu.emulates.contains(&slot))
    }

    /// Returns the QemuVM if its console is the guest's serial port.
    pub fn serial_port(&self) -> Option<Domain> {
        let has_one = self.guest.config.pc.as_ref().is_some_and(|pc| pc.serial);
        self.run.qemu.as_ref().filter(|_| has_one).map(|qemu| qemu.domain)
    }

    pub fn exit(&self, reason: ExitReason) -> Exit {
        let Domain { id: domid, serial } = self.run.domain;
        let (restarted_as, restart_error, boot_error) = Default::default();
        let (name, config) = (self.name().into(), &self.guest.config);
        let transaction = config.transaction.as_ref().and(config.member.clone()).map(|it| it.id);
        Exit {
            name,
            domid,
            serial,
            reason,
            restarted_as,
            restart_error,
            boot_error,
            transaction,
            refusals: self.run.refusals,
        }
    }
}

impl Phase {
    /// Whether the guest is not known to have stopped.
    pub fn runs(self) -> bool {
        !matches!(self, Self::Preserved | Self::BackingOff { .. } | Self::Ending { .. })
    }
}

pub fn shutdown_reason(info: &Info) -> Option<ExitReason> {
    info.is(sys::XOAR_STATE_shutdown).then_some(match info.shutdown_reason {
        sys::SHUTDOWN_poweroff => ExitReason::Poweroff,
        sys::SHUTDOWN_reboot => ExitReason::Reboot,
        sys::SHUTDOWN_watchdog => ExitReason::Watchdog,
        // Nothing would resume a guest that suspends unasked or asks for a soft reset.
        _ => ExitReason::Crash,
    })
}

/// Says how long the next run waits. A single short run may be an installer's or an update's.
pub fn backoff(short_runs: u32) -> Duration {
    let doubled = |times| FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(times));
    short_runs.checked_sub(2).map_or(Duration::ZERO, doubled).min(LONGEST_BACKOFF)
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::guest::Config;
    use ExitReason::*;

    const SECOND: u64 = 1_000_000_000;

    /// A running guest with no devices, whose domain id is its serial number.
    pub fn record(name: &str, serial: u64) -> Record {
        let run = Run {
            domain: Domain { id: serial as DomId, serial },
            phase: Phase::Running,
            backends: Vec::new(),
            memory_mib: 8,
            shim_mib: 0,
            seen_mib: 8,
            started_ns: 0,
            qemu: None,
            gate: None,
            gate_failures: Default::default(),
            private: Vec::new(),
            has_new_rules: false,
            refusals: None,
            hotplug: None,
            adjusting: None,
            replaces: None,
            short_runs: 0,
            reboot_asked_at: None,
            is_outdated: false,
            moving: None,
            may_suspend: false,
            spare: None,
        };
        let config = Config { name: name.into(), ..Config::default() };
        Record { guest: Guest { config, devices: Vec::new() }, run }
    }

    fn phase_after(on_crash: Action, shutdown_reason: u32, cannot_boot: bool) -> Phase {
        let mut record = record("", 1);
        record.guest.config.on_crash = on_crash;
        let info = Info { state: sys::XOAR_STATE_shutdown, shutdown_reason, ..Info::default() };
        let step = record.next_step(&Observed { guest: Some(info), ..Observed::default() });
        let Some(Step::Stop(reason)) = step else { panic!("{step:?}") };
        record.stop(reason, cannot_boot, 0);
        record.run.phase
    }

    #[test]
    fn each_shutdown_gets_its_own_action() {
        let ending = |reason, restart| Phase::Ending { reason, restart };
        for (on_crash, code, phase) in [
            (Action::Restart, sys::SHUTDOWN_poweroff, ending(Poweroff, false)),
            (Action::Restart, sys::SHUTDOWN_reboot, ending(Reboot, true)),
            (Action::Restart, sys::SHUTDOWN_watchdog, ending(Watchdog, false)),
            (Action::Restart, sys::SHUTDOWN_crash, ending(Crash, true)),
            (Action::Destroy, sys::SHUTDOWN_suspend, ending(Crash, false)),
            (Action::Preserve, sys::SHUTDOWN_crash, Phase::Preserved),
        ] {
            assert_eq!(phase_after(on_crash, code, false), phase);
        }
    }

    #[test]
    fn a_guest_that_cannot_boot_has_crashed_and_is_not_restarted() {
        let after = |on_crash| phase_after(on_crash, sys::SHUTDOWN_reboot, true);
        assert_eq!(after(Action::Restart), Phase::Ending { reason: Crash, restart: false });
        assert_eq!(after(Action::Preserve), Phase::Preserved);
    }

    #[test]
    fn the_delay_doubles_up_to_five_minutes() {
        let seconds = [0, 1, 2, 3, 4, 7, 8, u32::MAX].map(|runs| backoff(runs).as_secs());
        assert_eq!(seconds, [0, 0, 5, 10, 20, 160, 300, 300]);
    }

    #[test]
    fn a_long_run_or_a_requested_reboot_ends_the_streak() {
        let short_runs = |seconds, reboot_asked_at| {
            let mut record = record("", 1);
            record.run =
                Run { started_ns: 100 * SECOND, short_runs: 4, reboot_asked_at, ..record.run };
            record.stop(Reboot, false, seconds * SECOND);
            record.run.short_runs
        };
        assert_eq!(
            [short_runs(159, None), short_runs(160, None), short_runs(101, Some(0))],
            [5, 0, 0]
        );
    }
}
