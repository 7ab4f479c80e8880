/* The layout of a nanOS program. Virtual addresses are physical ones. src/paging.rs gives each
   part its rights, so each starts on a page of its own. */
ENTRY(nanos_entry)

PHDRS {
    text PT_LOAD FLAGS(5);
    rodata PT_LOAD FLAGS(4);
    data PT_LOAD FLAGS(6);
    note PT_NOTE FLAGS(4);
}

SECTIONS {
    . = 1M;
    nanos_text = .;
    .text : { *(.text.entry) *(.text .text.*) } :text

    . = ALIGN(4K);
    nanos_rodata = .;
    .note.Xen : { KEEP(*(.note.Xen)) } :rodata :note
    .rodata : { *(.rodata .rodata.* .data.rel.ro .data.rel.ro.*) } :rodata
    .got : { *(.got .got.plt) } :rodata

    /* The stack grows down into a page that is not mapped. */
    . = ALIGN(4K);
    nanos_guard = .;
    . += 4K + 256K;
    nanos_stack_top = .;

    .data : { *(.tables) nanos_tables_end = .; *(.data .data.*) } :data
    ASSERT(nanos_tables_end <= 2M, "a nanOS program has at most 700 KiB of code and constants")
    .bss : { *(.bss .bss.*) *(COMMON) } :data
    . = ALIGN(4K);
    nanos_end = .;

    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .gcc_except_table* .note.gnu.* .comment) }
}
