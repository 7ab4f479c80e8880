//! The Inspector: a disposable guest that reads one disk of a transaction, so that no service VM
//! parses a filesystem. `inspection` has its job and its report.
//!
//! It trusts its job, and nothing on the disks. Whatever it cannot account for is a finding, and
//! any finding aborts the transaction. So does a panic, or running out of memory or time.
#![no_std]

extern crate alloc;

mod compare;
mod disk;
mod ext4;
mod findings;
mod locate;
mod partitions;
mod paths;

use inspection::{Job, Report, Task};

use disk::Version;
pub use disk::{Disk, Error};
use findings::Findings;

/// Does a job. For [`Task::Locate`], `new` is not read.
pub fn inspect(job: &Job, old: &dyn Disk, new: &dyn Disk) -> Report {
    let mut findings = Findings::default();
    let outcome = match &job.task {
        Task::Locate => locate::disk(&Version::new(old), &job.paths, &mut findings),
        Task::Compare(changed) => {
            let (old, new) = (Version::new(old), Version::new(new));
            let pair = compare::Pair { old: &old, new: &new, changed };
            pair.compare(&job.paths, &mut findings)
        }
    };
    findings.note(0, outcome);
    findings.finish()
}
