//! From the PVH entry point, in 32-bit mode without paging, to the program's first function.

use crate::boot::Boot;
use crate::{exception, hypercall, memory, paging};

// The first page tables map the low 2 MiB with all rights, until `paging::protect` refines them.
// The target's `core` uses SSE, so that is on before any Rust runs.
core::arch::global_asm!(
    r#"
    .section .note.Xen, "a", @note
    .balign 4
    .long 4, 4, 18                  // XEN_ELFNOTE_PHYS32_ENTRY
    .asciz "Xen"
    .long nanos_entry

    .section .text.entry, "ax"
    .code32
    .global nanos_entry
nanos_entry:
    movl ${tables} + 0x1000 + {link}, {tables}
    movl ${tables} + 0x2000 + {link}, {tables} + 0x1000
    movl $0x80 + {link}, {tables} + 0x2000
    movl $0x620, %eax               // PAE, OSFXSR, OSXMMEXCPT
    movl %eax, %cr4
    movl ${tables}, %eax
    movl %eax, %cr3
    movl $0xc0000080, %ecx          // EFER
    movl $0x900, %eax               // LME, NXE
    xorl %edx, %edx
    wrmsr
    lgdt 2f
    movl $0x80010033, %eax          // PG, WP, NE, ET, MP, PE
    movl %eax, %cr0
    ljmp $8, $1f

    .code64
1:  xorl %eax, %eax
    movl %eax, %ss
    movl $nanos_stack_top, %esp
    movl %ebx, %edi
    call {start}

2:  .word 4 * 8 - 1
    .long {gdt}
    "#,
    tables = sym paging::TABLES,
    link = const paging::WRITABLE,
    gdt = sym exception::GDT,
    start = sym start,
    options(att_syntax)
);

unsafe extern "Rust" {
    /// Defined by [`crate::entry!`].
    safe fn nanos_main(boot: Boot) -> !;
}

extern "C" fn start(start_info: usize) -> ! {
    // SAFETY: this runs once and first, and `start_info` is what the PVH boot protocol passed.
    let boot = unsafe {
        paging::protect();
        hypercall::choose_instruction();
        exception::install();
        Boot::read(start_info, paging::image())
    };
    if let Err(error) = memory::map_shared_info() {
        panic!("cannot map Xen's shared_info page: {error}");
    }
    nanos_main(boot)
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    match info.location() {
        Some(place) => crate::log!("panic at {place}: {}", info.message()),
        None => crate::log!("panic: {}", info.message()),
    }
    hypercall::crash()
}
