//! Runs an Inspector for one disk. Its report is checked against its limits, and any of its text
//! is escaped before it goes further.

use std::time::{Duration, Instant};

use inspection::{
    Change, Finding, How, Job, MAX_CHANGED, MEMORY_MIB, Partition, Report, SCRATCH_BYTES, Task,
    VDEVS, as_text,
};
use xoar_api::{ChangeKind, Diff, ExitReason, FileChange, word};
use xoar_config::GuestType;
use xoar_config::transaction::{Access, Member, Rule};
use xoar_guests::guest::Config;

use crate::diffs::{self, MAX_DIFF_BYTES};
use crate::error::{Error, Result};
use crate::host::{Fate, Host};
use crate::record::{Disk, Record};
use crate::steps::{LOOK_AGAIN, await_release};

/// A config with this kernel gets the Inspector's program.
pub const KERNEL: &str = "xoar:inspector";
const PATIENCE: Duration = Duration::from_secs(30 * 60);

pub fn attach(
    record: &Record,
    disk: &Disk,
    target: String,
    vdev: &str,
    writable: bool,
) -> xoar_config::Disk {
    let (backend, constraint_group) = (Some(record.backend.clone()), disk.group.clone());
    xoar_config::Disk {
        target,
        vdev: vdev.into(),
        writable,
        backend,
        constraint_group,
        ..Default::default()
    }
}

/// The caller holds the lock on the transaction.
pub fn run(
    host: &dyn Host,
    record: &Record,
    disk: &Disk,
    rules: &[&Rule],
    task: Task,
) -> Result<Report> {
    let (backend, scratch, name) = (&record.backend, record.scratch(), record.inspector());
    // A restart of the Toolstack may have left one.
    host.destroy(&name, &record.id)?;
    host.delete(backend, &scratch)?;
    let job = Job { paths: rules.iter().map(|rule| rule.path.clone()).collect(), task };
    host.create_volume(backend, &scratch, SCRATCH_BYTES as u64, &job.encode())?;

    let volumes = [scratch.clone(), record.before(disk), record.overlay(disk)];
    let disks = volumes.into_iter().zip(VDEVS).zip([true, false, false]);
    let config = Config {
        name: name.clone(),
        kind: GuestType::Pvh,
        memory_mib: Some(MEMORY_MIB),
        kernel: Some(KERNEL.into()),
        disks: disks
            .map(|((volume, vdev), writes)| attach(record, disk, volume, vdev, writes))
            .collect(),
        member: Some(Member { id: record.id.clone(), overlays: Vec::new() }),
        ..Config::default()
    };
    let serial = host.create(config, false).map_err(|error| error.about("the Inspector"))?.serial;
    let failure = await_end(host, serial);
    host.destroy(&name, &record.id)?;
    let failed = |what| Error::Inspector { vdev: disk.vdev.clone(), what };
    failure.map_or(Ok(()), |what| Err(failed(what)))?;

    for volume in [&scratch, &record.overlay(disk)] {
        await_release(host, backend, volume)?;
    }
    let message = host.read_message(backend, &scratch)?;
    let report = Report::decode(message.as_ref().map(Vec::as_slice), &job);
    host.delete(backend, &scratch)?;
    report.ok_or_else(|| failed("has left no sound report"))
}

/// Says what went wrong, unless the Inspector has powered off.
fn await_end(host: &dyn Host, serial: u64) -> Option<&'static str> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let seen = host.news();
        match host.fate(serial) {
            Fate::Runs if Instant::now() < deadline => host.await_news(seen, LOOK_AGAIN),
            Fate::Runs => return Some("has not finished in 30 minutes"),
            Fate::WaitsForRoom => return Some("has no room for its report"),
            Fate::Ended(ExitReason::Poweroff) => return None,
            Fate::Ended(ExitReason::Destroyed) => return Some("was destroyed"),
            Fate::Ended(_) | Fate::Forgotten => return Some("has crashed"),
        }
    }
}

/// Returns what the run has changed, and the reasons in that to abort. A failure is one of them.
pub fn compare(host: &dyn Host, record: &Record) -> (Diff, Vec<String>) {
    let (mut diff, mut reasons, mut listed) = (Diff::default(), Vec::new(), 0);
    for disk in record.written() {
        let rules = record.rules_for(disk, Access::Write);
        let report = compare_disk(host, record, disk, &rules).unwrap_or_else(|error| {
            reasons.push(error.to_string());
            diff.unlisted.push(error.to_string());
            Report::default()
        });
        for finding in &report.findings {
            reasons.push(explain(disk, &rules, finding));
            diff.unlisted.extend(
                reasons.last().filter(|_| !matches!(finding, Finding::Denied(..))).cloned(),
            );
        }
        diff.omitted = diff.omitted.saturating_add(report.omitted);
        for change in report.changes.iter().map(|change| describe(disk, change)) {
            listed += diffs::bytes(&change);
            match listed <= MAX_DIFF_BYTES {
                true => diff.changes.push(change),
                false => diff.omitted = diff.omitted.saturating_add(1),
            }
        }
    }
    (diff, reasons)
}

fn compare_disk(host: &dyn Host, record: &Record, disk: &Disk, rules: &[&Rule]) -> Result<Report> {
    // Until BlkBack has let go of the overlay, it may still carry out one of the guest's writes.
    let new = await_release(host, &record.backend, &record.overlay(disk))?;
    let Some((new, old)) = new.zip(host.find(&record.backend, &record.before(disk))?) else {
        return Err(Error::Inspector { vdev: disk.vdev.clone(), what: "cannot have its overlay" });
    };
    let changed = host.changed(&record.backend, [&new, &old], MAX_CHANGED)?;
    match changed.is_empty() {
        true => Ok(Report::default()),
        false => run(host, record, disk, rules, Task::Compare(changed)),
    }
}

fn describe(disk: &Disk, change: &Change) -> FileChange {
    FileChange {
        disk: disk.vdev.clone(),
        partition: Some(change.partition).filter(|number| *number != 0),
        change: match change.how {
            How::Added => ChangeKind::Added,
            How::Modified => ChangeKind::Modified,
            How::Deleted => ChangeKind::Deleted,
        },
        folder: change.is_folder,
        path: as_text(&change.path),
    }
}

pub fn place(Disk { vdev, .. }: &Disk, partition: Partition) -> String {
    if partition == 0 { vdev.clone() } else { format!("partition {partition} of {vdev}") }
}

pub fn explain(disk: &Disk, rules: &[&Rule], finding: &Finding) -> String {
    match finding {
        Finding::Denied(rule, change) => {
            let (FileChange { path, change: how, .. }, rule) =
                (describe(disk, change), rules[usize::from(*rule)]);
            format!(
                "against {rule}, the run has {} {path} on {}",
                word(how),
                place(disk, change.partition)
            )
        }
        Finding::Outside(offset) => format!(
            "{} has changed at byte {offset}, in a boot sector, a partition table or another place \
             outside its filesystems",
            disk.vdev
        ),
        Finding::NotUnderstood(partition, why) => {
            format!(
                "the Inspector does not understand {}: {}",
                place(disk, *partition),
                as_text(why.as_bytes())
            )
        }
    }
}
