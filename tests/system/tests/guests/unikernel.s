# A PV kernel that prints `pages=HEX COMMAND LINE` on its console, and powers off.

.macro note type, value:vararg
    .balign 4
    .long 4, 2f - 1f, \type
    .asciz "Xen"
1:  \value
2:  .balign 4
.endm

.section .note.Xen, "a", @note
    note 1, .quad _start        # ENTRY
    note 3, .quad 0             # VIRT_BASE
    note 4, .quad 0             # PADDR_OFFSET
    note 5, .asciz "xen-3.0"    # XEN_VERSION
    note 6, .asciz "test"       # GUEST_OS
    note 8, .asciz "generic"    # LOADER

# Offsets in start_info, and in the console's ring.
.set NR_PAGES, 32
.set CONSOLE_FRAME, 72
.set CONSOLE_PORT, 80
.set COMMAND_LINE, 128
.set OUT, 1024
.set OUT_PRODUCER, 3084

.text
.globl _start
_start:
    mov %rsi, %rbx
    lea ring(%rip), %rbp
    mov $14, %eax               # update_va_mapping(ring, writable, UVMF_INVLPG)
    mov %rbp, %rdi
    mov CONSOLE_FRAME(%rbx), %rsi
    shl $12, %rsi
    or $3, %rsi
    mov $2, %edx
    syscall

    lea label(%rip), %rsi
    call print
    mov NR_PAGES(%rbx), %r8d
    mov $8, %ecx
1:  rol $4, %r8d
    mov %r8d, %eax
    and $15, %eax
    lea digits(%rip), %rsi
    mov (%rsi, %rax), %al
    call put
    loop 1b
    mov $32, %al
    call put
    lea COMMAND_LINE(%rbx), %rsi
    call print
    mov $10, %al
    call put

    mov $32, %eax               # event_channel_op(EVTCHNOP_send)
    mov $4, %edi
    lea CONSOLE_PORT(%rbx), %rsi
    syscall
    push $0                     # sched_op(SCHEDOP_shutdown, SHUTDOWN_poweroff)
    mov $29, %eax
    mov $2, %edi
    mov %rsp, %rsi
    syscall

print:
    lodsb
    test %al, %al
    jz 1f
    call put
    jmp print
put:
    mov OUT_PRODUCER(%rbp), %edx
    and $2047, %edx
    mov %al, OUT(%rbp, %rdx)
    incl OUT_PRODUCER(%rbp)
1:  ret

label: .asciz "pages="
digits: .ascii "0123456789abcdef"

.bss
.balign 4096
ring: .skip 4096
