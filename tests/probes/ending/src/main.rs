//! A tiny guest that ends as its console tells it to: `p` powers off, `r` reboots, `c` crashes,
//! and `t` takes a triple fault. With `s` it spins for good instead.
#![cfg_attr(nanos, no_std, no_main)]
#![allow(unsafe_code)]

use nanos::abi::sys;
use nanos::ring::Client;
use nanos::{Boot, Errno, XEN, log};

nanos::entry!(run);

fn run(_: Boot) -> Result<(), Errno> {
    log::use_console_ring();
    log!("waiting for a key");
    let console = Client::console()?;
    loop {
        let mut reason = match console.receive(&mut [0]).map_err(|_| Errno::EIO)?.opaque() {
            b"p" => sys::SHUTDOWN_poweroff,
            b"r" => sys::SHUTDOWN_reboot,
            b"c" => sys::SHUTDOWN_crash,
            b"s" => {
                log!("spinning");
                loop {
                    core::hint::black_box(());
                }
            }
            // SAFETY: with no interrupt table, the breakpoint ends the guest.
            b"t" => unsafe {
                core::arch::asm!("lidt [{}]", "int3", in(reg) &[0u8; 10], options(noreturn))
            },
            _ => continue,
        };
        // SAFETY: `sched_shutdown` is this one word.
        unsafe { XEN.op(sys::__HYPERVISOR_sched_op, sys::SCHEDOP_shutdown, &mut reason) }?;
    }
}
