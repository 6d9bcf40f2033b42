/* start.S defines nb_image_start and nb_ram_end for the board. */
ENTRY(_start)

SECTIONS
{
    . = nb_image_start;
    .text : { KEEP(*(.text.header)) *(.text .text.*) }
    .data : { *(.got .got.* .data .data.*) }
    .rodata : { *(.rodata .rodata.*) }
    .bss (NOLOAD) : ALIGN(64) {
        . += 128K;
        nb_stack_top = .;
        nb_bss_start = .;
        *(.bss .bss.* COMMON)
        . = ALIGN(16);
        nb_bss_end = .;
    }
    nb_image_bytes = ABSOLUTE(nb_bss_end) - nb_image_start;
    /DISCARD/ : { *(.eh_frame .comment .note.*) }
}

ASSERT(nb_bss_end <= nb_ram_end, "the weights, the arena and the buffers do not fit in the board's RAM")
