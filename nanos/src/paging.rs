//! The page tables, which never change after boot: no page is both writable and executable.
//!
//! Addresses map to themselves. Page 0 and the page below the stack are not mapped.

use core::ops::Range;

use xen_abi::PAGE_SIZE;

use crate::memory::{HOLE, MAPPED};

/// Present, and already accessed and dirty, so that the CPU never writes to a table.
const PRESENT: usize = 0x61;
pub const WRITABLE: usize = PRESENT | 2;
const NO_EXECUTE: usize = 1 << 63;
const LARGE: usize = 0x80;
const LARGE_SIZE: usize = 2 << 20;

#[repr(C, align(4096))]
pub struct Tables {
    top: [usize; 512],
    gibibytes: [usize; 512],
    low: [usize; MAPPED / LARGE_SIZE],
    first_large_page: [usize; 512],
    hole: [usize; 512],
}

// The entry code reaches them before any paging, and so does `protect` with only 2 MiB mapped.
#[unsafe(link_section = ".tables")]
// SAFETY: all zeroes are empty tables.
pub static mut TABLES: Tables = unsafe { core::mem::zeroed() };

unsafe extern "C" {
    safe static nanos_text: u8;
    safe static nanos_rodata: u8;
    safe static nanos_guard: u8;
    safe static nanos_end: u8;
}

/// The memory that the program and its stack take up.
pub fn image() -> Range<usize> {
    &raw const nanos_text as usize..&raw const nanos_end as usize
}

/// The page below the stack.
pub fn guard() -> Range<usize> {
    let start = &raw const nanos_guard as usize;
    start..start + PAGE_SIZE
}

/// # Safety
/// Runs once, at boot.
pub unsafe fn protect() {
    let tables = &raw mut TABLES;
    // SAFETY: nothing else refers to the tables yet.
    let tables = unsafe { &mut *tables };
    let rodata = &raw const nanos_rodata as usize;
    for (page, entry) in tables.first_large_page.iter_mut().enumerate() {
        *entry = match page * PAGE_SIZE {
            0 => 0,
            at if (image().start..rodata).contains(&at) => at | PRESENT,
            at if (rodata..guard().start).contains(&at) => at | PRESENT | NO_EXECUTE,
            at if guard().contains(&at) => 0,
            at => at | WRITABLE | NO_EXECUTE,
        };
    }
    let large =
        |base: usize, index: usize| (base + index * LARGE_SIZE) | WRITABLE | LARGE | NO_EXECUTE;
    for (index, entry) in tables.low.iter_mut().enumerate().skip(1) {
        *entry = large(0, index);
    }
    for (index, entry) in tables.hole.iter_mut().enumerate() {
        *entry = large(HOLE, index);
    }
    for (entry, directory) in tables.gibibytes.iter_mut().zip(tables.low.chunks(512)) {
        *entry = directory.as_ptr() as usize | WRITABLE;
    }
    tables.gibibytes[HOLE >> 30] = tables.hole.as_ptr() as usize | WRITABLE;
    // SAFETY: the running code and its stack keep their addresses. In assembly, the table that
    // the CPU is using changes last, and the TLB is flushed right after.
    unsafe {
        core::arch::asm!(
            "mov [{first}], {entry}",
            "mov cr3, {top}",
            first = in(reg) tables.low.as_mut_ptr(),
            entry = in(reg) tables.first_large_page.as_ptr() as usize | WRITABLE,
            top = in(reg) tables.top.as_ptr(),
        );
    }
}
