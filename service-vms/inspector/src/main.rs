//! The Inspector as a nanOS guest. It has three disks and no other device, does one job, and
//! powers off. After any failure it crashes, and leaves no report.
#![cfg_attr(nanos, no_std, no_main)]

extern crate alloc;

mod vbd;

use alloc::vec;

use inspection::{HEADER, Job};
use nanos::{Boot, Tainted, log};
use nanos_heap as _;
use vbd::{Error, SECTOR, Vbd};

nanos::entry!(run);

fn run(_: Boot) -> Result<(), Error> {
    log::use_console_ring();
    let mut store = nanos_store::open()?;
    let [scratch, old, new] = [0, 1, 2].map(|index| Vbd::connect(&mut store, index));
    let (scratch, old, new) = (scratch?, old?, new?);

    let mut message = vec![0; SECTOR];
    scratch.read_all(0, &mut message)?;
    let header = *message.first_chunk::<HEADER>().ok_or(Error::NoJob)?;
    let length = inspection::length(Tainted::new(header)).ok_or(Error::NoJob)?;
    message.resize(length.next_multiple_of(SECTOR), 0);
    scratch.read_all(0, &mut message)?;
    let job = Job::decode(&message).ok_or(Error::NoJob)?;

    let mut report = inspector::inspect(&job, &old, &new).encode();
    report.resize(report.len().next_multiple_of(SECTOR), 0);
    scratch.write_all(&report)
}
