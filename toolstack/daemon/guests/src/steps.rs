//! Carries out the steps that `lifecycle.rs` calls for. The caller holds the lock on the guest's
//! name.

use std::time::Duration;

use xen_abi::Errno;
use xoar_api::{Exit, ExitReason};
use xoar_config::Action;

use crate::context::Context;
use crate::device::Bus;
use crate::domain::{is_live, is_paused, is_suspended};
use crate::error::Result;
use crate::host::PATIENCE;
use crate::launch::Launch;
use crate::lifecycle::{Observed, Phase, Record, Step, shutdown_reason};
use crate::unbootable::boot_error;
use crate::{gate, hotplug, link, manifests, movers, private, provision, qemu, shares, traffic};

/// An exit holds this much of the error of a failed restart.
const MAX_ERROR_CHARS: usize = 300;

/// Takes steps until a run is as it should be, or is forgotten. A domain that has been destroyed
/// gets `patience` to go.
pub fn settle(cx: &Context, serial: u64, patience: Duration) -> Result<()> {
    loop {
        let Some(record) = cx.registry.table().get(serial).cloned() else { return Ok(()) };
        let seen = cx.observe(&record)?;
        let Some(step) = record.next_step(&seen) else { return Ok(()) };
        take(cx, step, record, &seen, patience)?;
    }
}

/// Ends a run for good, and returns once its domains are gone.
pub fn destroy(cx: &Context, mut record: Record) -> Result<()> {
    let info = cx.host.xen.find(record.run.domain)?;
    let info = info.filter(|info| !(record.run.may_suspend && is_suspended(info)));
    let reason = info.as_ref().and_then(shutdown_reason).unwrap_or(ExitReason::Destroyed);
    record.run.phase = Phase::Ending { reason, restart: false };
    cx.registry.save(&record)?;
    settle(cx, record.run.domain.serial, PATIENCE)
}

fn take(
    cx: &Context,
    step: Step,
    mut record: Record,
    seen: &Observed,
    patience: Duration,
) -> Result<()> {
    match step {
        Step::PlugVifs { paused } => {
            for (vif, backend) in record.devices().filter(|(device, _)| device.bus() == Bus::Vif) {
                cx.ends(record.run.domain, vif, backend).plug(vif)?;
            }
            qemu::go_on(cx, &record)?;
            record.run.phase = if paused { Phase::Running } else { Phase::Starting };
            cx.registry.save(&record)
        }
        Step::Resume => {
            qemu::go_on(cx, &record)?;
            private::renew_sessions(cx, &record)?;
            // Xen waits for the end of the Mover, which a restarted Toolstack destroys meanwhile.
            link::retry_while(cx, Errno::EBUSY, || cx.host.xen.resume(record.run.domain.id))?;
            record.run.may_suspend = false;
            cx.registry.save(&record)
        }
        Step::Unpause => {
            seen.guest.filter(is_paused).map_or(Ok(()), |info| cx.host.xen.unpause(info.domid))?;
            record.run.phase = Phase::Running;
            cx.registry.save(&record)
        }
        Step::Stop(reason) => stop(cx, record, reason, seen),
        Step::EndBackoff(reason) => {
            record.run.phase = Phase::Ending { reason, restart: true };
            cx.registry.save(&record)
        }
        Step::DestroyDomains => {
            // What its manifests have judged last would go with its nodes.
            if seen.guest.is_some_and(|info| !info.is(xen_abi::sys::XOAR_STATE_dying)) {
                if record.guest.config.transaction.is_none() {
                    let _ = traffic::catch_up(cx, &record);
                } else if record.run.refusals.is_none() {
                    record.run.refusals = traffic::refusals(cx, &record, PATIENCE).ok();
                    cx.registry.save(&record)?;
                }
            }
            cx.destroy(&record.domains(), patience)
        }
        Step::Restart(reason) => restart(cx, &record, reason),
        Step::Forget(reason) => {
            let restarted_as =
                cx.registry.table().successor(&record).map(|it| it.run.domain.serial);
            forget(cx, &record, Exit { restarted_as, ..record.exit(reason) })
        }
        Step::FinishHotplug => finish_hotplug(cx, &mut record),
        Step::FinishAdjusting => finish_adjusting(cx, &mut record),
        Step::RenameDomains => rename_domains(cx, &record, seen),
        Step::EnforceRules => manifests::enforce(cx, &mut record),
        Step::TendGate => gate::tend(cx, &mut record, patience),
        Step::TendPrivate => private::tend(cx, &mut record, seen, patience),
    }
}

fn stop(cx: &Context, mut record: Record, reason: ExitReason, seen: &Observed) -> Result<()> {
    let exit = with_boot_error(cx, &record, record.exit(reason));
    if matches!(record.action(exit.reason), Action::CoredumpDestroy | Action::CoredumpRestart)
        && let Err(error) = movers::keep_core(cx, &record)
    {
        cx.host.observer.log(format_args!("cannot capture {}: {error}", record.name()));
    }
    record.stop(reason, exit.boot_error.is_some(), seen.uptime_ns);
    // A guest that has lost its QemuVM would otherwise run on.
    if !matches!(record.run.phase, Phase::Ending { .. })
        && let Some(info) = seen.guest.filter(|info| is_live(info) && !is_paused(info))
    {
        cx.host.xen.pause(info.domid)?;
    }
    if record.run.phase == Phase::Preserved {
        cx.registry.note_exit(&record, exit)?;
    }
    cx.registry.save(&record)
}

fn restart(cx: &Context, record: &Record, reason: ExitReason) -> Result<()> {
    let Err(error) = Launch::restart(cx, record) else { return Ok(()) };
    // A new run that could not be undone has replaced this one after all.
    if cx.registry.table().successor(record).is_some() {
        return Err(error);
    }
    cx.host.observer.log(format_args!("cannot restart {}: {error}", record.name()));
    let restart_error = Some(error.to_string().chars().take(MAX_ERROR_CHARS).collect());
    forget(cx, record, Exit { restart_error, ..record.exit(reason) })
}

fn forget(cx: &Context, record: &Record, exit: Exit) -> Result<()> {
    provision::discard_temporary(cx, record);
    cx.registry.note_exit(record, with_boot_error(cx, record, exit))?;
    cx.registry.forget(record)
}

fn with_boot_error(cx: &Context, record: &Record, exit: Exit) -> Exit {
    let has_stopped_itself = exit.reason != ExitReason::Destroyed;
    match has_stopped_itself.then(|| boot_error(&*cx.host.console, record)).flatten() {
        None => exit,
        boot_error => Exit { reason: ExitReason::Crash, boot_error, ..exit },
    }
}

/// Finishes an attach or a detach that nobody waits for any more. It is no error if that ends in
/// undoing it.
pub fn finish_hotplug(cx: &Context, record: &mut Record) -> Result<()> {
    let Err(error) = hotplug::finish(cx, record) else { return Ok(()) };
    let saved = cx.registry.table().get(record.run.domain.serial).cloned();
    if saved.is_none_or(|saved| saved.run.hotplug.is_some()) {
        return Err(error);
    }
    cx.host.observer.log(format_args!("{}: {error}", record.name()));
    Ok(())
}

/// Finishes a change of the guest's shares that nobody waits for any more.
pub fn finish_adjusting(cx: &Context, record: &mut Record) -> Result<()> {
    if let Err(error) = shares::finish(cx, record)? {
        cx.host.observer.log(format_args!("{}: {error}", record.name()));
    }
    Ok(())
}

pub fn rename_domains(cx: &Context, record: &Record, seen: &Observed) -> Result<()> {
    Ok(record.misnamed(seen).try_for_each(|(id, name)| cx.host.xen.rename(id, &name))?)
}
