//! A domain 0 for stock Xen, which shows whether Xen's timers run while it has interrupts off.

use core::arch::asm;
use core::time::Duration;

use nanos::abi::sys;
use nanos::{Errno, XEN, log, time};

const WATCHDOG_SECONDS: u32 = 1;
const SPIN: Duration = Duration::from_secs(2);

/// To a real CPU the two spins are the same, and the watchdog ends the first.
pub fn run() -> Result<(), Errno> {
    // SAFETY: interrupts are off already.
    let with_cli = || unsafe { asm!("cli") };
    spin("without CLI", || ())?;
    spin("with CLI", with_cli)
}

/// Makes no exit to Xen for longer than the watchdog allows.
fn spin(topic: &str, step: impl Fn()) -> Result<(), Errno> {
    log!("{topic}: spinning");
    let id = set_watchdog(0, WATCHDOG_SECONDS)?;
    let end = time::now() + SPIN;
    while time::now() < end {
        step();
    }
    set_watchdog(id, 0)?;
    log!("{topic}: outlasted the watchdog");
    Ok(())
}

/// The id 0 makes a new one, whose id is returned. A time of 0 removes it.
fn set_watchdog(id: u32, seconds: u32) -> Result<u32, Errno> {
    // SAFETY: `sched_watchdog` is these two words.
    unsafe { XEN.op(sys::__HYPERVISOR_sched_op, sys::SCHEDOP_watchdog, &mut [id, seconds]) }
        .map(|id| id as u32)
}
