//! What the host's disk keeps of a transaction. The record is there before any of its volumes, and
//! stays until the last of them is gone. So no failure leaves a volume that nothing knows of.

use serde::{Deserialize, Serialize};
use volumes::Guard;
use xoar_api::{Transaction, TransactionState};
use xoar_config::transaction::{
    Access, Ending, INSPECTOR_SUFFIX, RECORDER_SUFFIX, Rule, SCANNER_SUFFIX,
};

use crate::error::{Error, Result};

pub const MAX_OPEN: usize = 16;
/// This many transactions that are over are remembered.
pub const MAX_OVER: usize = 32;
const MAX_REASONS: usize = 8;
const MAX_REASON_CHARS: usize = 300;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    pub guest: String,
    pub state: TransactionState,
    /// This is the BlkBack of all of its volumes. A guest with no device has none.
    pub backend: String,
    pub disks: Vec<Disk>,
    /// The guest has UEFI variables, and writes to a copy of them that is never committed.
    pub has_nvram: bool,
    /// It has a vif, and so a capture, which stays for as long as this record does.
    pub has_network: bool,
    pub rules: Vec<Rule>,
    pub ending: Ending,
    /// The serial numbers belong to this boot of the host.
    pub boot: String,
    /// Each of these is there until its end has been judged.
    pub run: Option<u64>,
    pub scan: Option<u64>,
    pub recording: Option<u64>,
    /// A transaction that has any is aborted.
    pub reasons: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Disk {
    pub vdev: String,
    pub volume: String,
    pub writable: bool,
    pub group: Option<String>,
    pub is_guarded: bool,
}

impl Record {
    fn own(&self, part: &str) -> String {
        format!("tx+{}+{part}", self.id)
    }

    /// The guest has this volume in the disk's place: a clone if it may write, or else a snapshot.
    pub(crate) fn overlay(&self, disk: &Disk) -> String {
        self.own(&disk.vdev)
    }

    /// This snapshot has the disk as it was.
    pub(crate) fn before(&self, disk: &Disk) -> String {
        self.overlay(disk) + if disk.writable { ".old" } else { "" }
    }

    pub(crate) fn guard(&self, disk: &Disk) -> String {
        Guard::name_for(&self.overlay(disk))
    }

    pub(crate) fn scratch(&self) -> String {
        self.own("report")
    }

    pub(crate) fn nvram(&self) -> String {
        self.own("nvram")
    }

    pub(crate) fn capture(&self) -> String {
        self.own("pcap")
    }

    /// Lists every volume that it may have made, except its capture.
    pub(crate) fn own_volumes(&self) -> Vec<String> {
        let mut all = Vec::from_iter(self.has_nvram.then(|| self.nvram()));
        for disk in &self.disks {
            all.push(self.overlay(disk));
            all.extend(disk.writable.then(|| self.before(disk)));
            all.extend(disk.is_guarded.then(|| self.guard(disk)));
        }
        all.extend((!self.disks.is_empty()).then(|| self.scratch()));
        all
    }

    pub(crate) fn written(&self) -> impl Iterator<Item = &Disk> {
        self.disks.iter().filter(|disk| disk.writable)
    }

    pub(crate) fn rules_for(&self, disk: &Disk, access: Access) -> Vec<&Rule> {
        self.rules.iter().filter(|rule| rule.access == access && rule.covers(&disk.vdev)).collect()
    }

    pub(crate) fn scanner(&self) -> String {
        format!("{}{SCANNER_SUFFIX}", self.guest)
    }

    pub(crate) fn recorder(&self) -> String {
        format!("{}{RECORDER_SUFFIX}", self.guest)
    }

    pub(crate) fn inspector(&self) -> String {
        format!("{}{INSPECTOR_SUFFIX}", self.guest)
    }

    pub(crate) fn add_reasons(&mut self, reasons: &[String]) {
        for reason in reasons {
            let reason = reason.chars().take(MAX_REASON_CHARS).collect();
            if self.reasons.len() < MAX_REASONS && !self.reasons.contains(&reason) {
                self.reasons.push(reason);
            }
        }
    }

    pub(crate) fn describe(&self) -> Transaction {
        let Self { id, guest, state, reasons, .. } = self.clone();
        let volumes = self.written().map(|disk| disk.volume.clone()).collect();
        Transaction { id, guest, state, volumes, reasons }
    }
}

/// Refuses a volume that an open transaction has made or may commit to. A guest that is part of
/// the transaction `member` may have the former.
pub fn require_free(
    records: &[Record],
    backend: &str,
    volume: &str,
    member: Option<&str>,
) -> Result<()> {
    let holds = |record: &&Record| {
        record.written().any(|disk| disk.volume == volume)
            || volume.starts_with(&record.own("")) && member != Some(&record.id)
    };
    match records.iter().filter(|it| !it.state.is_over() && it.backend == backend).find(holds) {
        Some(record) => Err(Error::Held { volume: volume.into(), guest: record.guest.clone() }),
        None => Ok(()),
    }
}
