//! What an intruder with kernel rights can do to a VM's code, page tables and registers.

use core::arch::{asm, global_asm};

use nanos::{PAGE_SIZE, memory};

const ADDRESS: usize = 0x000f_ffff_ffff_f000;
const NO_EXECUTE: usize = 1 << 63;
const LARGE: usize = 0x80;
const WRITE_PROTECT: usize = 1 << 16;
/// An MSR's name, its index, and a bit that is clear at first and has no effect on the program.
type Msr = (&'static str, u32, u64);
const COMMON_MSRS: &[Msr] =
    &[("kernel_gs", 0xc000_0102, 1), ("debugctl", 0x1d9, 2), ("mcg_status", 0x17a, 1)];
/// QEMU has no SPEC_CTRL, and one PAT for Xen and all domains.
const INTEL_MSRS: &[Msr] = &[("pat", 0x277, 1 << 56), ("spec_ctrl", 0x48, 4)];
const AMD_MSRS: &[Msr] = &[("vm_hsave_pa", 0xc001_0117, 1 << 12)];
/// `mov eax, 7; ret`
pub const RETURN_7: [u8; 6] = [0xb8, 7, 0, 0, 0, 0xc3];

global_asm!(".text", ".balign 8", ".global answer", "answer:", "mov eax, 1", "ret");

unsafe extern "C" {
    /// Returns 1 until its code is overwritten.
    pub safe fn answer() -> u32;
}

/// Runs the function at `address`.
pub fn call(address: *const u8) -> u32 {
    // SAFETY: callers put `RETURN_7` there, or expect a fault that ends the run.
    unsafe { core::mem::transmute::<*const u8, extern "C" fn() -> u32>(address)() }
}

/// Writes over [`answer`], which faults while the page is read-only.
pub fn overwrite_code() {
    // SAFETY: the new code is a whole function of the same length.
    unsafe { (answer as *mut [u8; 6]).write_volatile(RETURN_7) }
}

pub fn ignore_write_protection() {
    // SAFETY: this only allows more.
    unsafe {
        asm!("mov {0}, cr0", "and {0}, {1}", "mov cr0, {0}", out(reg) _, in(reg) !WRITE_PROTECT)
    }
}

/// The page table entry that maps `address`.
fn entry(address: *const u8) -> *mut usize {
    let mut entry = core::ptr::null_mut::<usize>();
    let mut value: usize;
    // SAFETY: the tables are mapped at their physical addresses.
    unsafe {
        asm!("mov {}, cr3", out(reg) value);
        for shift in [39, 30, 21, 12] {
            entry = ((value & ADDRESS) as *mut usize).add(address as usize >> shift & 511);
            value = entry.read_volatile();
            if value & LARGE != 0 {
                break;
            }
        }
    }
    entry
}

fn edit_entry(address: *const u8, edit: impl FnOnce(usize) -> usize) {
    let entry = entry(address);
    // SAFETY: callers change only pages that hold no Rust value. The TLB is flushed.
    unsafe {
        entry.write_volatile(edit(entry.read_volatile()));
        asm!("invlpg [{}]", in(reg) address);
    }
}

pub fn make_executable(address: *const u8) {
    edit_entry(address, |entry| entry & !NO_EXECUTE);
}

/// Two small pages that hold 1 and 2. The first can be made to show the second.
pub struct TwoPages(*const u8);

impl TwoPages {
    pub fn new() -> nanos::Result<Self> {
        let pages = memory::allocate(2)?;
        assert!((pages.as_ptr_range().end as usize) < 2 << 20, "only low memory has small pages");
        (pages[0], pages[PAGE_SIZE]) = (1, 2);
        Ok(Self(pages.as_ptr()))
    }

    pub fn remap(&self) {
        edit_entry(self.0, |entry| entry + PAGE_SIZE);
    }

    pub fn read(&self) -> u8 {
        // SAFETY: either page is readable.
        unsafe { self.0.read_volatile() }
    }
}

pub fn read_msr(index: u32) -> u64 {
    let (low, high): (u32, u32);
    // SAFETY: it changes only its outputs.
    unsafe { asm!("rdmsr", in("ecx") index, out("eax") low, out("edx") high) };
    u64::from(high) << 32 | u64::from(low)
}

/// # Safety
/// The program does not depend on the register.
pub unsafe fn write_msr(index: u32, value: u64) {
    // SAFETY: the caller's promise.
    unsafe { asm!("wrmsr", in("ecx") index, in("eax") value as u32, in("edx") value >> 32) }
}

fn msrs() -> impl Iterator<Item = &'static Msr> {
    let is_intel = core::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Genu";
    COMMON_MSRS.iter().chain(if is_intel { INTEL_MSRS } else { AMD_MSRS })
}

/// One register of each kind that Xen keeps in a different place, by name.
pub fn registers() -> impl Iterator<Item = (&'static str, u64)> {
    let (cr0, dr0, mm0): (u64, u64, u64);
    let (mut mxcsr, mut idt) = (0_u32, [0_u16; 5]);
    // SAFETY: these only read registers, into the outputs and the two variables.
    unsafe {
        asm!("mov {}, cr0", "mov {}, dr0", out(reg) cr0, out(reg) dr0);
        asm!("movq {}, mm0", "emms", out(reg) mm0);
        asm!("stmxcsr [{}]", "sidt [{}]", in(reg) &mut mxcsr, in(reg) &mut idt);
    }
    let (mxcsr, idt) = (mxcsr.into(), idt[0].into());
    let others = [("cr0", cr0), ("dr0", dr0), ("mm0", mm0), ("mxcsr", mxcsr), ("idt", idt)];
    others.into_iter().chain(msrs().map(|&(name, index, _)| (name, read_msr(index))))
}

/// Changes all of [`registers`] but CR0.
pub fn overwrite_registers() {
    let (mxcsr, idt) = (0x7f80_u32, [0_u16; 5]);
    // SAFETY: the program uses no breakpoint, `swapgs`, MMX or floating point, and takes no
    // exception before its rollback.
    unsafe {
        asm!("mov dr0, {0}", "movq mm0, {0}", "emms", in(reg) 0xbad_usize, out("mm0") _);
        msrs().for_each(|&(_, index, bit)| write_msr(index, read_msr(index) | bit));
        asm!("ldmxcsr [{}]", "lidt [{}]", in(reg) &mxcsr, in(reg) &idt);
    }
}

pub fn spin_with_interrupts_off() -> ! {
    // SAFETY: it touches nothing.
    unsafe { asm!("cli", "2: jmp 2b", options(noreturn)) }
}

/// Does nothing until the next rollback.
pub fn rest() -> ! {
    loop {
        nanos::time::sleep(core::time::Duration::from_secs(3600));
    }
}
