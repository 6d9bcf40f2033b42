/* The board's memory map. The command line defines NB_MACHINE_<name>. */
#ifndef NBUILD_MACHINE_H
#define NBUILD_MACHINE_H

#if defined(NB_MACHINE_virt)
#define RAM_START 0x40000000
#define RAM_END 0x100000000
#define IMAGE_OFFSET 0x200000 /* past the device tree */
#define UART 0x09000000
#define UART_HZ 24000000

#elif defined(NB_MACHINE_raspi3b)
#define RAM_START 0
#define RAM_END 0x3B000000 /* with 1 GiB; the GPU's RAM is above it. See also ram.c */
#define IMAGE_OFFSET 0x80000
#define MAILBOX 0x3F00B880
#define GPIO 0x3F200000
#define UART 0x3F201000
#define UART_HZ 48000000

#else
#error "define NB_MACHINE_virt or NB_MACHINE_raspi3b"
#endif

#endif
