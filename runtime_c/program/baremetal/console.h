/* Text on the board's PL011 UART, at 115200 baud. */
#ifndef NBUILD_CONSOLE_H
#define NBUILD_CONSOLE_H

#include <stdint.h>

void nb_open_console(void);
void nb_print(const char *text);

/* Pads with leading zeros to `width` digits. */
void nb_print_number(uint64_t number, unsigned base, unsigned width);

#endif
