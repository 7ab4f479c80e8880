//! The hypercall instruction, and the two ways to stop.

use core::arch::asm;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use xen_abi::{Hypercall, Xen, sys};

/// Calls Xen with the CPU's own instruction.
#[derive(Clone, Copy)]
pub struct Direct;

pub const XEN: Xen<Direct> = Xen(Direct);

static AMD: AtomicBool = AtomicBool::new(false);

#[cfg(nanos)]
pub(crate) fn choose_instruction() {
    let vendor = core::arch::x86_64::__cpuid(0).ebx.to_le_bytes();
    AMD.store(matches!(&vendor, b"Auth" | b"Hygo"), Relaxed);
}

impl Hypercall for Direct {
    unsafe fn hypercall(&self, number: u32, [a, b, c]: [usize; 3]) -> isize {
        let result;
        macro_rules! call {
            ($instruction:literal) => {
                // SAFETY: the caller vouches for the addresses. Xen may change argument registers.
                unsafe {
                    asm!($instruction, inout("rax") number as isize => result,
                        inout("rdi") a => _, inout("rsi") b => _, inout("rdx") c => _,
                        inout("r10") 0_usize => _, inout("r8") 0_usize => _, options(nostack))
                }
            };
        }
        if AMD.load(Relaxed) {
            call!("vmmcall")
        } else {
            call!("vmcall")
        }
        result
    }
}

fn shut_down(mut reason: u32) -> ! {
    loop {
        // SAFETY: `sched_shutdown` is this one word.
        let _ = unsafe { XEN.op(sys::__HYPERVISOR_sched_op, sys::SCHEDOP_shutdown, &mut reason) };
    }
}

pub fn power_off() -> ! {
    shut_down(sys::SHUTDOWN_poweroff)
}

/// Stops the domain as crashed. With a snapshot, Xen rolls it back instead.
pub fn crash() -> ! {
    shut_down(sys::SHUTDOWN_crash)
}
