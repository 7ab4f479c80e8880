//! A service VM that leaves interrupt state behind which none of Xen's save records holds.

use core::arch::asm;

use nanos::{DOMID_SELF, Errno, PAGE_SIZE, XEN, log, memory};

use crate::machine::{self, read_msr, write_msr};

const APIC_BASE: u32 = 0x1b;
const X2APIC_ON: u64 = 0xc00;
const SPURIOUS_VECTOR: u32 = 0x80f;
const SOFTWARE_ENABLE: u64 = 0x100;
const REQUEST_REGISTERS: u32 = 0x820;
const SELF_IPI: u32 = 0x83f;
/// nanOS has no handler for it, so its delivery is a crash.
const VECTOR: u32 = 0x40;
const STI: u8 = 0xfb;

pub fn run() -> Result<(), Errno> {
    let recovery = nanos::recoverybox_balloc(PAGE_SIZE)?;
    let below = memory::allocate(1)?;
    assert_eq!(below.as_ptr_range().end, recovery.as_ptr());

    let run = nanos::vm_snapshot()?;
    let cause = XEN.info(DOMID_SELF)?.last_cause();
    match run {
        0 => {
            turn_x2apic_on();
            // SAFETY: interrupts are off until the rollback, so this one only waits.
            unsafe { write_msr(SELF_IPI, VECTOR.into()) };
            log!("raised: pending={}", is_pending());
        }
        1 => {
            // SAFETY: an interrupt that does come ends the run.
            unsafe { asm!("sti", "nop", "cli") };
            turn_x2apic_on();
            log!("with interrupts on: pending={}", is_pending());
        }
        2 => {
            log!("after the interrupt: cause={cause}");
            // The fetch after STI is from the box, so Xen stops the VM between the two.
            below[PAGE_SIZE - 1] = STI;
            machine::make_executable(below.as_ptr());
            machine::make_executable(recovery.as_ptr());
            machine::call(&below[PAGE_SIZE - 1]);
        }
        _ => {
            log!("after the shadow: cause={cause} run={run}");
            crate::machine::rest()
        }
    }
    nanos::rollback()
}

fn turn_x2apic_on() {
    // SAFETY: nanOS does not use the APIC.
    unsafe {
        write_msr(APIC_BASE, read_msr(APIC_BASE) | X2APIC_ON);
        write_msr(SPURIOUS_VECTOR, read_msr(SPURIOUS_VECTOR) | SOFTWARE_ENABLE);
    }
}

fn is_pending() -> bool {
    read_msr(REQUEST_REGISTERS + VECTOR / 32) >> (VECTOR % 32) & 1 == 1
}
