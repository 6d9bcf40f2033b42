#include "console.h"

#include "machine.h"

#define REGISTER(address) (*(volatile uint32_t *)(uintptr_t)(address))

enum {
    DATA = 0x00,
    FLAGS = 0x18,
    INTEGER_DIVISOR = 0x24,
    FRACTIONAL_DIVISOR = 0x28,
    LINE_CONTROL = 0x2C,
    CONTROL = 0x30
};
enum {
    BUSY = 1 << 3,
    TX_FULL = 1 << 5,
    EIGHT_BITS_AND_FIFO = 0x70,
    UART_ENABLE = 1,
    TX_ENABLE = 1 << 8
};
enum { BAUD_RATE = 115200 };

void nb_open_console(void)
{
    while (REGISTER(UART + CONTROL) & UART_ENABLE && REGISTER(UART + FLAGS) & BUSY) {
    }
    REGISTER(UART + CONTROL) = 0;
#ifdef GPIO
    /* The firmware routes this UART to Bluetooth. Function ALT0 routes it to GPIO 14, pin 8. */
    REGISTER(GPIO + 4) = (REGISTER(GPIO + 4) & ~(7u << 12)) | 4u << 12;
#endif
    const uint32_t divisor_q6 = (4 * UART_HZ + BAUD_RATE / 2) / BAUD_RATE;
    REGISTER(UART + INTEGER_DIVISOR) = divisor_q6 / 64;
    REGISTER(UART + FRACTIONAL_DIVISOR) = divisor_q6 % 64;
    REGISTER(UART + LINE_CONTROL) = EIGHT_BITS_AND_FIFO;
    REGISTER(UART + CONTROL) = UART_ENABLE | TX_ENABLE;
}

static void send_byte(char byte)
{
    while (REGISTER(UART + FLAGS) & TX_FULL) {
    }
    REGISTER(UART + DATA) = (unsigned char)byte;
}

void nb_print(const char *text)
{
    for (; *text; text++) {
        if (*text == '\n')
            send_byte('\r');
        send_byte(*text);
    }
}

void nb_print_number(uint64_t number, unsigned base, unsigned width)
{
    if (number >= base || width > 1)
        nb_print_number(number / base, base, width ? width - 1 : 0);
    send_byte("0123456789abcdef"[number % base]);
}
