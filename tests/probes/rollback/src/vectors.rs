//! A service VM that tries to keep a value in the upper half of an AVX register, which only XSAVE
//! reaches. It needs a CPU with AVX.

use core::arch::asm;

use nanos::{Errno, log};

const OSXSAVE: usize = 1 << 18;
/// In XCR0: the x87, SSE and AVX registers.
const WITH_AVX: u32 = 7;

/// With `early`, AVX is in use at the snapshot, as in Linux. Otherwise it is off, as in nanOS.
pub fn run(early: bool) -> Result<(), Errno> {
    if early {
        turn_avx_on();
        write_upper_half(0x600d);
    }
    if nanos::vm_snapshot()? > 0 {
        report("restored");
        crate::machine::rest()
    }
    report("before");
    write_upper_half(0xbad);
    report("damaged");
    nanos::rollback()
}

/// Leaves AVX on.
fn report(topic: &str) {
    let was_on = turn_avx_on() == WITH_AVX;
    log!("{topic}: avx={was_on} ymm15={:#x}", read_upper_half());
}

/// Returns XCR0 as it was.
fn turn_avx_on() -> u32 {
    let before;
    // SAFETY: this only allows more instructions.
    unsafe {
        asm!("mov {0}, cr4", "or {0}, {1}", "mov cr4, {0}", out(reg) _, const OSXSAVE);
        asm!("xgetbv", in("ecx") 0, out("eax") before, out("edx") _);
        asm!("xsetbv", in("ecx") 0, in("eax") WITH_AVX, in("edx") 0);
    }
    before
}

fn write_upper_half(value: u64) {
    // SAFETY: AVX is on. The compiler uses only SSE, which leaves the upper half alone.
    unsafe {
        asm!("vmovq xmm15, {}", "vinsertf128 ymm15, ymm15, xmm15, 1", in(reg) value, out("xmm15") _)
    }
}

fn read_upper_half() -> u64 {
    let value;
    // SAFETY: AVX is on, and only the outputs change.
    unsafe { asm!("vextractf128 xmm0, ymm15, 1", "vmovq {}, xmm0", out(reg) value, out("xmm0") _) }
    value
}
