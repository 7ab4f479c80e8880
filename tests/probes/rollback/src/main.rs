//! Test VMs that try to outlast a rollback, or to get around nanOS's page protections.
//!
//! `role=` on the command line picks one. They judge nothing: each logs what it sees, as
//! `topic: name=value ...`, and the system tests `microreboots` and `intel` read that.
#![cfg_attr(nanos, no_std, no_main)]
#![allow(unsafe_code)]

mod areas;
mod constant;
mod cost;
mod faults;
mod interrupts;
mod lending;
mod machine;
mod masked;
mod peer;
mod subject;
mod vectors;

use nanos::{Boot, DomId, Errno, XEN};

nanos::entry!(run);

fn run(boot: Boot) -> Result<(), Errno> {
    let partner = || find(boot.option("partner").ok_or(Errno::EINVAL)?);
    match boot.option("role") {
        Some("subject") => subject::run(partner()?),
        Some("peer") => peer::serve(partner()?),
        Some("hollow") => subject::hollow(),
        Some("constant") => constant::run(),
        Some("lender") => lending::lend(partner()?),
        Some("borrower") => lending::borrow(partner()?),
        Some("churn") => cost::churn(partner()?),
        Some("cost") => cost::measure(),
        Some("timer") => cost::spin(),
        Some("interrupts") => interrupts::run(),
        Some("vectors") => vectors::run(boot.option("avx") == Some("early")),
        Some("masked") => masked::run(),
        Some("fault") => faults::provoke(boot.option("fault").ok_or(Errno::EINVAL)?),
        _ => Err(Errno::EINVAL),
    }
}

fn find(name: &str) -> Result<DomId, Errno> {
    XEN.domains().flatten().find(|vm| vm.name() == name).map(|vm| vm.domid).ok_or(Errno::ESRCH)
}
