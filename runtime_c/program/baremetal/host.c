#include "host.h"

#include <stdint.h>

enum { SYS_OPEN = 0x01, SYS_WRITE = 0x05, SYS_READ = 0x06, SYS_EXIT = 0x18 };
enum { READ_BINARY = 1, WRITE_BINARY = 5, APPLICATION_EXIT = 0x20026 };
enum { MAX_CHUNK_BYTES = 1 << 20 };

/* In start.S. */
long nb_semihost(long operation, const uintptr_t *arguments);
_Noreturn void nb_halt(void);

long nb_host_open(const char *path, bool is_write)
{
    size_t length = 0;
    while (path[length])
        length++;
    uintptr_t arguments[] = {(uintptr_t)path, is_write ? WRITE_BINARY : READ_BINARY, length};
    return nb_semihost(SYS_OPEN, arguments);
}

static bool transfer_bytes(long operation, long file, uintptr_t data, size_t bytes)
{
    for (size_t offset = 0; offset < bytes; offset += MAX_CHUNK_BYTES) {
        size_t chunk_bytes = bytes - offset < MAX_CHUNK_BYTES ? bytes - offset : MAX_CHUNK_BYTES;
        if (nb_semihost(operation, (uintptr_t[]){(uintptr_t)file, data + offset, chunk_bytes}))
            return false;
    }
    return true;
}

bool nb_host_read(long file, void *data, size_t bytes)
{
    return transfer_bytes(SYS_READ, file, (uintptr_t)data, bytes);
}

bool nb_host_write(long file, const void *data, size_t bytes)
{
    return transfer_bytes(SYS_WRITE, file, (uintptr_t)data, bytes);
}

void nb_exit(int status)
{
    nb_semihost(SYS_EXIT, (uintptr_t[]){APPLICATION_EXIT, (uintptr_t)status});
    nb_halt();
}
