/* From the boot loader to C. The image starts with the header of an arm64 Linux kernel, so that
 * QEMU, U-Boot and the Pi's firmware load and enter it like a kernel: with the MMU off. */
#include "machine.h"

#define GIB 0x40000000
#define BLOCK 0x200000

/* Descriptors of the translation tables. Attribute 0 is cached memory, and 1 is a device. */
#define MAIR 0x00FF
#define TABLE 0x3
#define MEMORY 0x701                 /* a block, inner shareable, accessed */
#define DEVICE 0x0060000000000405    /* a block, accessed, never executed */
#define TCR 0x80803520               /* 32-bit addresses, 4 KiB granule, cached walks, no TTBR1 */
#define SCTLR_OFF 0x30D00800         /* the RES1 bits */
#define SCTLR_ON (SCTLR_OFF | 0x100D) /* the MMU, both caches, and the stack's alignment check */

    .globl nb_image_start, nb_ram_end, _start
    .set nb_image_start, RAM_START + IMAGE_OFFSET
    .set nb_ram_end, RAM_END

    .section .text.header, "ax"
_start:
    b boot
    .long 0
    .quad IMAGE_OFFSET
    .quad nb_image_bytes
    .quad 0, 0, 0, 0 /* little-endian, and as low in RAM as it can go */
    .ascii "ARM\x64"
    .long 0

boot:
    msr daifset, 0xF
    mrs x0, mpidr_el1
    tst x0, 0xFFFFFF
    b.ne nb_halt /* every core but the first */
    mrs x0, CurrentEL
    cmp x0, 2 << 2
    b.lo at_el1
    b.eq at_el2

    msr cptr_el3, xzr /* the FPU does not trap */
    mov x0, 0x5B1     /* EL2 is non-secure and 64-bit */
    msr scr_el3, x0
    mov x0, 0x3C9 /* EL2, with interrupts masked */
    msr spsr_el3, x0
    adr x0, at_el2
    msr elr_el3, x0
    eret

at_el2:
    mov x0, 0x33FF /* the FPU does not trap */
    msr cptr_el2, x0
    msr cntvoff_el2, xzr
    mov x0, 1 << 31 /* EL1 is 64-bit */
    msr hcr_el2, x0
    ldr x0, =SCTLR_OFF
    msr sctlr_el1, x0
    mov x0, 0x3C5 /* EL1, with interrupts masked */
    msr spsr_el2, x0
    adr x0, at_el1
    msr elr_el2, x0
    eret

at_el1:
    msr spsel, 1
    ldr x0, =nb_stack_top
    mov sp, x0
    ldr x0, =vectors
    msr vbar_el1, x0
    mov x0, 3 << 20 /* enable the FPU */
    msr cpacr_el1, x0

    /* Without the MMU all memory is a device: uncached, and an unaligned access faults. */
    mov x0, MAIR
    msr mair_el1, x0
    ldr x0, =TCR
    msr tcr_el1, x0
    ldr x0, =level1_table
    msr ttbr0_el1, x0
    tlbi vmalle1
    ic iallu
    dsb sy
    isb
    ldr x0, =SCTLR_ON
    msr sctlr_el1, x0
    isb

    bl nb_check_ram
    ldr x0, =nb_bss_start
    ldr x1, =nb_bss_end
1:  cmp x0, x1
    b.hs nb_main
    stp xzr, xzr, [x0], 16
    b 1b

    .globl nb_halt
nb_halt:
    wfi
    b nb_halt

/* A semihosting call. Without a host the instruction is undefined, and `exception` handles it. */
    .globl nb_semihost
nb_semihost:
    hlt 0xF000
    ret

exception:
    mrs x1, elr_el1
    adr x0, nb_semihost
    cmp x0, x1
    b.ne 1f
    msr elr_el1, x30 /* the call returns -1 */
    mov x0, -1
    eret
1:  ldr x0, =nb_stack_top
    mov sp, x0
    mrs x0, esr_el1
    mrs x2, far_el1
    b nb_report_exception
    .ltorg

    .section .text.vectors, "ax"
    .balign 2048
vectors:
    .rept 16
    .balign 128
    b exception
    .endr

/* An identity mapping. RAM is cacheable memory, and everything else is device memory. */
    .section .rodata.tables, "a"
    .macro map count, size, from
    .set address, \from
    .rept \count
    .if address >= RAM_START && address < RAM_END
    .quad address + MEMORY
    .else
    .quad address + DEVICE
    .endif
    .set address, address + \size
    .endr
    .endm

    .balign 4096
level2_table:
    map 512, BLOCK, 0
level1_table:
    .quad level2_table + TABLE
    map 3, GIB, GIB
