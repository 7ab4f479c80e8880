//! The step that each state of a transaction calls for.
//!
//! ```text
//! Preparing ─► Running ─► Inspecting ─► Scanning ─┬─► Waiting ─┬─► Committing ─► Committed
//!     │                                           └────────────┴─► Aborting ───► Aborted
//!     └────────────────────────────────────────────────────────────────┘
//! ```
//!
//! A step looks only at the record and at the host, the record is saved before the step that it
//! calls for, and each step can be repeated. So a restart of the Toolstack or a power cut needs no
//! recovery code. The one change to the guest's volumes is [`Host::replace`].

use std::time::{Duration, Instant};

use volumes::protocol::Pair;
use volumes::{Guard, Volume};
use xoar_api::TransactionState::*;
use xoar_api::{ExitReason, Transaction, word};
use xoar_config::transaction::{Access, Ending};
use xoar_guests::sync::Monitor;

use crate::diffs::Diffs;
use crate::error::Result;
use crate::host::{Fate, Host};
use crate::record::{MAX_OVER, Record};
use crate::{inspect, network};

/// A wait looks again this often, since a BlkBack's rollback can lose its news.
pub const LOOK_AGAIN: Duration = Duration::from_secs(5);
/// BlkBack lets go of a volume soon after its guest's end, and is asked this often meanwhile.
const RELEASE: (Duration, Duration) = (Duration::from_secs(30), Duration::from_millis(20));

pub fn update(host: &dyn Host, id: &str, mut change: impl FnMut(&mut Record)) -> Result<()> {
    host.change_records(&mut |records| {
        records.iter_mut().filter(|record| record.id == id).for_each(&mut change);
        Ok(())
    })
}

/// Returns a volume once it is attached nowhere, or `None` if it is gone or stays attached.
pub fn await_release(host: &dyn Host, backend: &str, name: &str) -> Result<Option<Volume>> {
    let deadline = Instant::now() + RELEASE.0;
    loop {
        match host.find(backend, name)? {
            Some(volume) if volume.attached && Instant::now() < deadline => {
                host.await_news(host.news(), RELEASE.1)
            }
            found => return Ok(found.filter(|volume| !volume.attached)),
        }
    }
}

/// Takes one step, and says whether there was one. The caller holds the lock on the transaction.
pub fn take(host: &dyn Host, diffs: &Monitor<Diffs>, record: &Record) -> Result<bool> {
    let enter = |state, reasons: &[String]| {
        update(host, &record.id, |record| {
            record.add_reasons(reasons);
            // A user may have added a reason meanwhile, and then no commit begins.
            let is_doomed = matches!(state, Waiting | Committing) && !record.reasons.is_empty();
            record.state = if is_doomed { Aborting } else { state };
        })
    };
    let is_same_boot = host.boot()? == record.boot;
    match record.state {
        Preparing => enter(Aborting, &["its start has failed, or was cut short".into()])?,
        Running | Scanning if note_ends(host, record, is_same_boot)? => {}
        Running if record.run.is_none() => {
            if let Some(serial) = record.recording.filter(|_| is_same_boot) {
                network::stop_recorder(host, record, serial)?;
            }
            enter(Inspecting, &[])?
        }
        Running if record.reasons.is_empty() => return Ok(false),
        Running => {
            host.destroy(&record.guest, &record.id)?;
            update(host, &record.id, |record| record.run = None)?;
        }
        Inspecting => {
            let (diff, mut reasons) = inspect::compare(host, record);
            diffs.lock().put(&record.id, diff);
            // BlkBack has let go of the disks by now, so it has noted every refusal.
            reasons.splice(..0, refusals(host, record)?);
            enter(Scanning, &reasons)?;
        }
        Scanning | Waiting if !record.reasons.is_empty() => enter(Aborting, &[])?,
        Scanning if record.scan.is_some() => return Ok(false),
        Scanning => match record.ending {
            Ending::Policy => enter(Committing, &[])?,
            Ending::Ask => enter(Waiting, &[]).and_then(|()| announce(host, &record.id))?,
            Ending::Abort => enter(Aborting, &[Transaction::AS_CONFIGURED.into()])?,
        },
        Committing => match commit(host, record)? {
            Some(obstacle) => enter(Aborting, &[obstacle])?,
            None => finish(host, record, Committed)?,
        },
        Aborting => {
            stop_guests(host, record)?;
            audit(host, record, "abort")?;
            finish(host, record, Aborted)?;
        }
        Waiting | Committed | Aborted => return Ok(false),
    }
    Ok(true)
}

/// Notes what has become of the guest and of the scanner. Says whether there was anything new.
fn note_ends(host: &dyn Host, record: &Record, is_same_boot: bool) -> Result<bool> {
    let fate = |serial| if is_same_boot { host.fate(serial) } else { Fate::Forgotten };
    let ([run, scan], mut reasons) = ([record.run, record.scan].map(|it| it.map(fate)), Vec::new());
    let mut has_ended = |fate: Option<Fate>, who: &str| {
        let Some(fate) = fate else { return false };
        reasons.extend(match fate {
            Fate::Runs => None,
            Fate::WaitsForRoom => {
                Some(format!("{who} has no room for its writes, as the pool is full"))
            }
            Fate::Ended(_) if host.is_shutting_down() => {
                Some(format!("the host has shut down under {who}"))
            }
            Fate::Ended(ExitReason::Poweroff) => None,
            Fate::Ended(how) => {
                Some(format!("{who} has ended with `{}`, and not by powering off", word(how)))
            }
            Fate::Forgotten if is_same_boot => Some(format!("how {who} has ended is not known")),
            Fate::Forgotten => Some(format!("the host has stopped under {who}")),
        });
        matches!(fate, Fate::Ended(_) | Fate::Forgotten)
    };
    let (run_ended, scan_ended) = (has_ended(run, "the guest"), has_ended(scan, "the scanner"));
    if let (Some(serial), Some(recorder), Some(fate)) = (record.run, record.recording, run)
        && is_same_boot
    {
        reasons.extend(network::reasons(host, [serial, recorder], fate));
    }
    if record.run.is_some() {
        reasons.splice(..0, refusals(host, record)?);
    }
    let apply = |record: &mut Record| {
        record.add_reasons(&reasons);
        record.run.take_if(|_| run_ended);
        record.scan.take_if(|_| scan_ended);
    };
    let mut after = record.clone();
    apply(&mut after);
    if after == *record { Ok(false) } else { update(host, &record.id, apply).map(|()| true) }
}

/// Returns a reason for each disk on which BlkBack has refused a read.
fn refusals(host: &dyn Host, record: &Record) -> Result<Vec<String>> {
    let mut reasons = Vec::new();
    for disk in record.disks.iter().filter(|disk| disk.is_guarded) {
        let (rules, vdev) = (record.rules_for(disk, Access::Read), &disk.vdev);
        let guard = host.find(&record.backend, &record.guard(disk))?;
        let rule = guard.map(|it| Guard::refusal(&it).map(|tag| rules.get(usize::from(tag))));
        reasons.extend(match rule {
            Some(None) => None,
            Some(Some(Some(rule))) => {
                Some(format!("against {rule}, the run has tried to read on {vdev}"))
            }
            _ => Some(format!("the guard of {vdev} is gone")),
        });
    }
    Ok(reasons)
}

/// Returns what stands in the way, if the overlays cannot take the volumes' places.
fn commit(host: &dyn Host, record: &Record) -> Result<Option<String>> {
    let (stamp, mut obstacle) = (|name: &str| host.find(&record.backend, name), None);
    for disk in record.written() {
        let [now, then] = [stamp(&disk.volume)?, stamp(&record.before(disk))?].map(|it| it?.stamp);
        if now.is_none() || now != then {
            obstacle = Some(format!("volume `{}` has changed since the run began", disk.volume));
        }
    }
    // This is asked last. If the overlays are still there, no earlier try has changed a stamp.
    let pairs =
        Vec::from_iter(record.written().map(|it| Pair::new(&record.overlay(it), &it.volume)));
    match pairs.first() {
        None => audit(host, record, "commit")?,
        Some(first) if host.find(&record.backend, &first.source)?.is_none() => {}
        Some(_) if obstacle.is_some() => return Ok(obstacle),
        Some(_) => {
            for pair in &pairs {
                await_release(host, &record.backend, &pair.source)?;
            }
            audit(host, record, "commit")?;
            host.replace(&record.backend, pairs)?;
        }
    }
    Ok(None)
}

fn audit(host: &dyn Host, record: &Record, verdict: &str) -> Result<()> {
    let policy = String::from_iter(record.rules.iter().map(|rule| format!("{rule}\n")));
    Ok(host.audit(&record.guest, &format!("{verdict} {}", record.id), &policy)?)
}

pub fn stop_guests(host: &dyn Host, record: &Record) -> Result<()> {
    let guests = [record.guest.clone(), record.scanner(), record.recorder(), record.inspector()];
    Ok(guests.iter().try_for_each(|guest| host.destroy(guest, &record.id))?)
}

pub fn delete_volumes(host: &dyn Host, record: &Record) -> Result<()> {
    Ok(record.own_volumes().iter().try_for_each(|volume| host.delete(&record.backend, volume))?)
}

pub fn delete_capture(host: &dyn Host, record: &Record) -> Result<()> {
    if record.has_network { Ok(host.delete(&record.backend, &record.capture())?) } else { Ok(()) }
}

fn finish(host: &dyn Host, record: &Record, state: xoar_api::TransactionState) -> Result<()> {
    stop_guests(host, record)?;
    delete_volumes(host, record)?;
    // This one takes the place of its guest's earlier transaction, or else of the oldest.
    let records = host.records()?;
    let (mut stale, others): (Vec<_>, Vec<_>) =
        records.iter().filter(|it| it.state.is_over()).partition(|it| it.guest == record.guest);
    stale.extend(others.into_iter().rev().skip(MAX_OVER - 1));
    // One whose capture is being read stays until a later transaction ends.
    stale.retain(|it| delete_capture(host, it).is_ok());
    host.change_records(&mut |records| {
        records.retain(|it| stale.iter().all(|stale| stale.id != it.id));
        for own in records.iter_mut().filter(|it| it.id == record.id) {
            (own.state, own.run, own.scan, own.recording) = (state, None, None, None);
            own.rules.clear();
        }
        Ok(())
    })?;
    announce(host, &record.id)
}

fn announce(host: &dyn Host, id: &str) -> Result<()> {
    let records = host.records()?;
    records
        .iter()
        .filter(|it| it.id == id && it.state.is_settled())
        .for_each(|it| host.announce(it));
    Ok(())
}
