//! Builds a report, and keeps it within its limits. No change goes unjudged for lack of room.

use alloc::string::ToString;

use inspection::{Change, Finding, MAX_CHANGES, MAX_FINDINGS, MAX_LISTED_BYTES, Partition, Report};

use crate::disk::Result;

#[derive(Default)]
pub struct Findings {
    pub report: Report,
    listed_bytes: usize,
}

impl Findings {
    pub fn add(&mut self, finding: Finding) {
        if self.report.findings.len() < MAX_FINDINGS {
            self.report.findings.push(finding);
        }
    }

    /// Makes a finding of a failure.
    pub fn note(&mut self, partition: Partition, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.add(Finding::NotUnderstood(partition, error.to_string()));
        }
    }

    /// `rule` is the index of a path that forbids the change.
    pub fn change(&mut self, change: Change, rule: Option<u16>) {
        if let Some(rule) = rule {
            self.add(Finding::Denied(rule, change.clone()));
        }
        self.listed_bytes += change.path.len() + 8;
        match self.listed_bytes <= MAX_LISTED_BYTES && self.report.changes.len() < MAX_CHANGES {
            true => self.report.changes.push(change),
            false => self.report.omitted += 1,
        }
    }

    pub fn finish(mut self) -> Report {
        self.report.unread.truncate(MAX_FINDINGS);
        self.report.changes.sort_by(|a, b| (a.partition, &a.path).cmp(&(b.partition, &b.path)));
        self.report
    }
}
