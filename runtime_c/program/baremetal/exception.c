#include "console.h"
#include "host.h"

static const char *describe_exception(uint64_t syndrome)
{
    switch (syndrome >> 26 & 0x3F) {
    case 0x00:
        return "undefined instruction";
    case 0x21:
        return "instruction abort";
    case 0x22:
    case 0x26:
        return "misaligned PC or stack";
    case 0x25:
        return "data abort";
    default:
        return "unexpected exception";
    }
}

/* start.S calls this on a fresh stack. The ELF file beside the image has the symbols for `pc`. */
_Noreturn void nb_report_exception(uint64_t syndrome, uint64_t pc, uint64_t address)
{
    nb_print("FAIL: ");
    nb_print(describe_exception(syndrome));
    nb_print(" at pc 0x");
    nb_print_number(pc, 16, 8);
    nb_print(" (ESR 0x");
    nb_print_number(syndrome, 16, 8);
    nb_print(", FAR 0x");
    nb_print_number(address, 16, 8);
    nb_print(")\n");
    nb_exit(1);
}
