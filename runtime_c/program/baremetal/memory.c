/* A compiler may call these even in freestanding code, to copy or to clear a structure. */
#include <stddef.h>

void *memmove(void *destination, const void *source, size_t bytes)
{
    unsigned char *out = destination;
    const unsigned char *in = source;
    for (size_t i = 0; i < bytes; i++) {
        size_t index = out < in ? i : bytes - 1 - i;
        out[index] = in[index];
    }
    return destination;
}

void *memcpy(void *restrict destination, const void *restrict source, size_t bytes)
{
    for (size_t i = 0; i < bytes; i++)
        ((unsigned char *)destination)[i] = ((const unsigned char *)source)[i];
    return destination;
}

void *memset(void *destination, int value, size_t bytes)
{
    for (size_t i = 0; i < bytes; i++)
        ((unsigned char *)destination)[i] = (unsigned char)value;
    return destination;
}
