//! Turns every CPU exception into one line in the log and a crash.

use core::arch::{asm, global_asm};

use crate::hypercall::crash;
use crate::{log, paging};

const VECTORS: usize = 32;
const STUB_SIZE: usize = 16;
const PAGE_FAULT: usize = 14;
/// The vectors for which the CPU pushes an error code.
const WITH_CODE: u32 = 0x6022_7d00;

/// Null, 64-bit code, and two words for the task state segment.
pub static mut GDT: [u64; 4] = [0, 0x00af_9b00_0000_ffff, 0, 0];
static mut TSS: [u32; 26] = [0; 26];
static mut IDT: [[u64; 2]; VECTORS] = [[0; 2]; VECTORS];
/// The handler has a stack of its own, because the program's may have overflowed.
static mut STACK: [u128; 512] = [0; 512];

global_asm!(
    ".balign {size}",
    "nanos_stubs:",
    ".set vector, 0",
    ".rept {vectors}",
    ".balign {size}",
    "mov edi, offset vector",
    "jmp 2f",
    ".set vector, vector + 1",
    ".endr",
    "2: mov rsi, rsp",
    "and rsp, -16",
    "call {report}",
    ".global nanos_stubs",
    size = const STUB_SIZE,
    vectors = const VECTORS,
    report = sym report,
);

unsafe extern "C" {
    safe static nanos_stubs: u8;
}

/// # Safety
/// Runs once, at boot.
pub unsafe fn install() {
    #[repr(C, packed)]
    struct Pointer(u16, usize);

    // Every address here is below 4 GiB.
    let (tss, stubs) = (&raw const TSS as u64, &raw const nanos_stubs as u64);
    // SAFETY: nothing else uses these tables yet, and they are static.
    unsafe {
        TSS[9] = (&raw const STACK).add(1) as u32; // IST 1
        GDT[2] = 103 | (tss & 0xff_ffff) << 16 | 0x89 << 40 | (tss >> 24) << 56;
        IDT = core::array::from_fn(|vector| {
            let stub = stubs + (vector * STUB_SIZE) as u64;
            [stub & 0xffff | 8 << 16 | 0x8e01 << 32 | (stub >> 16) << 48, 0]
        });
        let idt = Pointer(VECTORS as u16 * 16 - 1, &raw const IDT as usize);
        asm!("ltr {0:x}", "lidt [{1}]", in(reg) 16, in(reg) &idt);
    }
}

extern "C" fn report(vector: usize, frame: &[usize; 2]) -> ! {
    let [code, rip] = if WITH_CODE >> vector & 1 == 1 { *frame } else { [0, frame[0]] };
    if vector != PAGE_FAULT {
        log!("exception {vector} (code {code:#x}) at {rip:#x}");
        crash();
    }
    let address: usize;
    // SAFETY: reading CR2 has no effect.
    unsafe { asm!("mov {}, cr2", out(reg) address) };
    let what = match code {
        _ if paging::guard().contains(&address) => "stack overflow into",
        _ if code & 0x10 != 0 => "cannot execute",
        _ if code & 2 != 0 => "cannot write to",
        _ => "cannot read",
    };
    log!("page fault: {what} {address:#x} at {rip:#x}");
    crash()
}
