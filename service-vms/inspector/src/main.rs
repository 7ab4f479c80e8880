//! The Inspector as a nanOS guest. It has three disks and no other device, does one job, and
//! powers off. After any failure it crashes, and leaves no report. Given a capture in place of a
//! job, the same program is a recorder.
#![cfg_attr(nanos, no_std, no_main)]

extern crate alloc;

mod recorder;
mod vbd;

use alloc::vec;

use inspection::{Capture, HEADER, Job};
use nanos::{Boot, Tainted, log};
use nanos_heap as _;
use vbd::{Error, SECTOR, Vbd};

nanos::entry!(run);

fn run(_: Boot) -> Result<(), Error> {
    log::use_console_ring();
    let mut store = nanos_store::open()?;
    let (scratch, mut message) = (Vbd::connect(&mut store, 0)?, vec![0; SECTOR]);
    scratch.read_all(0, &mut message)?;
    if let Some(capture) = Capture::decode(&message) {
        return recorder::run(&mut store, &scratch, capture);
    }

    let (old, new) = (Vbd::connect(&mut store, 1)?, Vbd::connect(&mut store, 2)?);
    let header = *message.first_chunk::<HEADER>().ok_or(Error::NoJob)?;
    let length = inspection::length(Tainted::new(header)).ok_or(Error::NoJob)?;
    message.resize(length.next_multiple_of(SECTOR), 0);
    scratch.read_all(0, &mut message)?;
    let job = Job::decode(&message).ok_or(Error::NoJob)?;

    let mut report = inspector::inspect(&job, &old, &new).encode();
    report.resize(report.len().next_multiple_of(SECTOR), 0);
    scratch.write_all(0, &report)
}
