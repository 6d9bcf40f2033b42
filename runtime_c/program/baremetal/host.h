/* File I/O and the exit status, through Arm semihosting under QEMU or a debugger. */
#ifndef NBUILD_HOST_H
#define NBUILD_HOST_H

#include <stdbool.h>
#include <stddef.h>

/* Returns -1 if the file does not exist, or there is no semihosting host. */
long nb_host_open(const char *path, bool is_write);
bool nb_host_read(long file, void *data, size_t bytes);
bool nb_host_write(long file, const void *data, size_t bytes);

/* Without a host, the core halts. */
_Noreturn void nb_exit(int status);

#endif
