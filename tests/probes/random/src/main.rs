//! A kernel that makes `calls=` of Xoar's hypercalls with arguments drawn from `seed=`, with
//! whatever rights it was given. At the end it logs how often each operation succeeded.
//!
//! The probes of a host aim at each other, and at the guests that one of them builds. With
//! `snapshot=call` or `snapshot=suspend` it goes on through rollbacks, from its recovery box.
#![cfg_attr(nanos, no_std, no_main)]
#![allow(unsafe_code)]

extern crate alloc;

mod arguments;
mod device;
mod domains;
mod mover;
mod records;
mod stock;

use core::time::Duration;

use arguments::{Arguments, COMMANDS};
use fastrand::Rng;
use nanos::abi::{Record, sys};
use nanos::{Boot, Errno, PAGE_SIZE, Shared, XEN, log, memory, ring, time};
use nanos_heap as _;

/// The words of the progress page: the successes of each command, and then the calls made.
const CALLS: usize = COMMANDS as usize * 4;

nanos::entry!(run);

fn run(boot: Boot) -> Result<(), Errno> {
    if let Some((toolstack, class)) = probe_mover::own_place() {
        let arguments = Arguments::new()?;
        return probe_mover::serve(toolstack, |own| mover::report(&arguments, own, class));
    }
    if ring::Client::console().is_ok() {
        log::use_console_ring();
    }
    let number = |name| boot.option(name).and_then(|text| text.parse::<u32>().ok());
    let (seed, calls) = number("seed").zip(number("calls")).ok_or(Errno::EINVAL)?;
    let arguments = Arguments::new()?;
    let progress = take_snapshot(boot.option("snapshot"), &arguments, seed)?;
    let count = |offset| progress.store(offset, progress.load(offset).token() + 1);

    while let call = progress.load(CALLS).token()
        && call < calls
    {
        count(CALLS);
        let rng = &mut Rng::with_seed(u64::from(seed) << 32 | u64::from(call));
        match rng.u32(..8) {
            0 => stock::act(rng, ["guest_sid", "qemu_sid", "private_sid"].map(number)),
            1.. if boot.option("device").is_some() && rng.u8(..) > 16 => device::write(rng),
            _ => {
                let command = rng.u32(..COMMANDS);
                let target = domains::any(rng);
                if arguments.call(rng, command, target).is_ok() {
                    count(command as usize * 4);
                }
            }
        }
        if call % 2048 == 0 {
            empty_audit_ring();
        }
        // Let the others in, also where the host has one CPU.
        if call % 64 == 0 {
            time::sleep(Duration::from_millis(1));
        }
    }

    domains::clear_up();
    for command in 0..COMMANDS {
        if let successes @ 1.. = progress.load(command as usize * 4).token() {
            log!("succeeded {command} {successes}");
        }
    }
    log!("probe done");
    while empty_audit_ring() {
        time::sleep(Duration::from_secs(1));
    }
    loop {
        time::sleep(Duration::from_secs(3600));
    }
}

/// Nobody else does so where a probe has the host-wide controls. Returns whether this one has.
fn empty_audit_ring() -> bool {
    let (mut records, mut acknowledged) = ([Record::default(); 16], 0);
    loop {
        match XEN.audit_read(acknowledged, &mut records) {
            Ok([.., last]) => acknowledged = last.sequence,
            other => return other.is_ok(),
        }
    }
}

/// Returns the page that holds the progress.
fn take_snapshot(
    how: Option<&str>,
    arguments: &Arguments,
    seed: u32,
) -> Result<Shared<'static>, Errno> {
    let Some(how) = how else { return Shared::allocate(1) };
    let progress = nanos::recoverybox_balloc(PAGE_SIZE)?;
    let rng = &mut Rng::with_seed(seed.into());
    for _ in 0..32 {
        let _ = arguments.call(rng, sys::XOAR_exempt, 0);
    }
    if how == "suspend" {
        let mut reason = sys::SHUTDOWN_suspend;
        // SAFETY: `sched_shutdown` is this one word.
        unsafe { XEN.op(sys::__HYPERVISOR_sched_op, sys::SCHEDOP_shutdown, &mut reason) }?;
        memory::map_shared_info()?;
    } else {
        nanos::vm_snapshot()?;
    }
    Ok(progress)
}
