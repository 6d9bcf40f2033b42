/* Checks that the image fits the board's RAM. It runs before .bss is cleared, and uses none. */
#include "console.h"
#include "host.h"
#include "machine.h"

extern const char nb_bss_end[];

#ifdef MAILBOX

#define REGISTER(offset) (*(volatile uint32_t *)(uintptr_t)(MAILBOX + (offset)))

enum { READ = 0x00, READ_STATUS = 0x18, WRITE = 0x20, WRITE_STATUS = 0x38 };
enum { PROPERTY_CHANNEL = 8, GET_ARM_MEMORY = 0x00010005, MAX_POLLS = 1 << 24 };
static const uint32_t EMPTY = 1u << 30, FULL = 1u << 31, SUCCESS = 1u << 31;
static const uint32_t UNCACHED_BUS_ALIAS = 0xC0000000;

static bool wait_until_clear(unsigned offset, uint32_t bit)
{
    for (int poll = 0; poll < MAX_POLLS; poll++) {
        if (!(REGISTER(offset) & bit))
            return true;
    }
    return false;
}

/* The firmware does not see the CPU's caches. */
static void flush_cache_line(const volatile void *address)
{
    __asm__ volatile("dsb sy\n dc civac, %0\n dsb sy" : : "r"(address) : "memory");
}

/* Asks the firmware, through the mailbox property interface. The result excludes the GPU's RAM. */
static uintptr_t get_ram_end(void)
{
    _Alignas(64) volatile uint32_t message[16] = {sizeof message, 0, GET_ARM_MEMORY, 8};
    flush_cache_line(message);
    if (!wait_until_clear(WRITE_STATUS, FULL))
        return RAM_END;
    REGISTER(WRITE) = (uint32_t)(uintptr_t)message | UNCACHED_BUS_ALIAS | PROPERTY_CHANNEL;
    if (!wait_until_clear(READ_STATUS, EMPTY))
        return RAM_END;
    (void)REGISTER(READ);
    flush_cache_line(message);
    return message[1] == SUCCESS ? (uintptr_t)message[5] + message[6] : RAM_END;
}

#else

static uintptr_t get_ram_end(void)
{
    return RAM_END;
}

#endif

void nb_check_ram(void)
{
    const uintptr_t required = (uintptr_t)nb_bss_end - RAM_START;
    const uintptr_t available = get_ram_end() - RAM_START;
    if (required <= available)
        return;
    nb_open_console();
    nb_print("FAIL: the image needs ");
    nb_print_number((required + (1 << 20) - 1) >> 20, 10, 1);
    nb_print(" MiB of RAM, and this board gives its CPU ");
    nb_print_number(available >> 20, 10, 1);
    nb_print(" MiB. Use a board with more RAM, or a smaller model.\n");
    nb_exit(1);
}
