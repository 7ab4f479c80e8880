# An option ROM that adds reserved ranges to the BIOS's memory map. Its last byte is for a checksum.
        .code16
        .set VECTOR, 0x15 * 4
        .set ENTRY, 20
        .set COUNT, 5
        .set MIB, 1 << 20
        .set GIB, 1 << 30

        .byte 0x55, 0xaa, 1
        push %ds
        push %eax
        push $0
        pop %ds
        mov VECTOR, %eax
        mov %eax, %cs:bios
        movw $handler, VECTOR
        mov %cs, VECTOR + 2
        pop %eax
        pop %ds
        lret

# The caller counts the entries in EBX. Ours come first, and 0 ends the list.
handler:
        cmp $0xe820, %ax
        je 1f
        ljmp *%cs:bios
1:      cmp $COUNT, %ebx
        jb ours
        sub $COUNT, %ebx
        pushf
        lcall *%cs:bios
        jc 2f
        test %ebx, %ebx
        jz 2f
        add $COUNT, %ebx
2:      lret $2

ours:   pusha
        imul $ENTRY, %bx, %si
        add $ranges, %si
        mov $ENTRY, %cx
        cld
        rep movsb %cs:(%si), %es:(%di)
        popa
        inc %ebx
        mov %edx, %eax
        mov $ENTRY, %ecx
        clc
        lret $2

bios:   .long 0

        .macro reserved start, end
        .quad \start, \end - \start
        .long 2
        .endm

# Three holes leave no low range in which the boot archive fits. The other two ranges hold the BARs.
ranges: reserved 32*MIB, 33*MIB
        reserved 64*MIB, 65*MIB
        reserved 156*MIB, 157*MIB
        reserved 3*GIB, 0xfec00000
        reserved 16*GIB, 1000*GIB

        .org 512
