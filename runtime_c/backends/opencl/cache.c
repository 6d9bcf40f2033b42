/* An entry is a header and a program binary. Its file name is a hash of the device and the
 * source, so that a new driver's entry replaces the old one's. */
#define _GNU_SOURCE
#include "cache.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct entry_header {
    char format[8];
    uint64_t key, checksum;
} entry_header;

static const char format[8] = "nbcl 1\n";
static const uint64_t fnv_basis = 0xcbf29ce484222325, fnv_prime = 0x100000001b3;

static uint64_t hash_bytes(uint64_t state, const void *data, size_t bytes)
{
    for (const unsigned char *byte = data; bytes--; byte++)
        state = (state ^ *byte) * fnv_prime;
    return state;
}

static uint64_t hash_strings(const char *const *strings)
{
    uint64_t state = fnv_basis;
    for (; *strings; strings++)
        state = hash_bytes(state, *strings, strlen(*strings) + 1);
    return state;
}

static entry_header make_header(const nb_cl_device *device, const char *source,
                                const unsigned char *binary, size_t bytes)
{
    const char *key[] = {device->name, device->version, device->driver, device->options, source, 0};
    entry_header result = {.key = hash_strings(key),
                           .checksum = hash_bytes(fnv_basis, binary, bytes)};
    memcpy(result.format, format, sizeof format);
    return result;
}

static bool format_entry_path(char *path, const char *directory, const nb_cl_device *device,
                              const char *source, const char *suffix)
{
    const uint64_t name = hash_strings((const char *[]){device->name, source, NULL});
    return snprintf(path, PATH_MAX, "%s/%016" PRIx64 ".nbcl%s", directory, name, suffix) < PATH_MAX;
}

unsigned char *nb_cl_cache_read(const char *directory, const nb_cl_device *device,
                                const char *source, size_t *bytes)
{
    char path[PATH_MAX];
    struct stat file_status;
    entry_header stored_header;
    if (!format_entry_path(path, directory, device, source, "") || stat(path, &file_status) ||
        file_status.st_size <= (off_t)sizeof stored_header)
        return NULL;
    FILE *file = fopen(path, "rbe");
    if (!file)
        return NULL;
    unsigned char *binary = malloc(*bytes = (size_t)file_status.st_size - sizeof stored_header);
    bool is_complete = binary && fread(&stored_header, sizeof stored_header, 1, file) &&
                       fread(binary, *bytes, 1, file);
    fclose(file);
    if (is_complete) {
        const entry_header expected = make_header(device, source, binary, *bytes);
        if (!memcmp(&stored_header, &expected, sizeof stored_header))
            return binary;
    }
    free(binary);
    return NULL;
}

/* Entries are executable code, so the directories are private to the user. */
static void make_parent_directories(char *path)
{
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
}

void nb_cl_cache_write(const char *directory, const nb_cl_device *device, const char *source,
                       const unsigned char *binary, size_t bytes)
{
    char path[PATH_MAX], temporary_path[PATH_MAX];
    if (!format_entry_path(path, directory, device, source, "") ||
        !format_entry_path(temporary_path, directory, device, source, ".XXXXXX"))
        return;
    make_parent_directories(path);
    const int file = mkstemp(temporary_path);
    if (file < 0)
        return;
    const entry_header header = make_header(device, source, binary, bytes);
    const bool is_complete = write(file, &header, sizeof header) == (ssize_t)sizeof header &&
                       write(file, binary, bytes) == (ssize_t)bytes;
    if (close(file) || !is_complete || rename(temporary_path, path))
        unlink(temporary_path);
}
