/* Kernels assume IEEE arithmetic, whatever mode the calling program has chosen. */
#ifndef NBUILD_FLOAT_MODE_H
#define NBUILD_FLOAT_MODE_H

#include <stdint.h>

#if defined(__aarch64__)

enum { NB_IEEE_MODE = 0 };

static inline uint64_t nb_read_float_mode(void)
{
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static inline void nb_write_float_mode(uint64_t mode)
{
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}

#elif defined(__x86_64__)

enum { NB_IEEE_MODE = 0x1F80 };

static inline uint64_t nb_read_float_mode(void)
{
    return __builtin_ia32_stmxcsr();
}

static inline void nb_write_float_mode(uint64_t mode)
{
    __builtin_ia32_ldmxcsr((unsigned)mode);
}

#else
#error "nbuild's runtime is for aarch64 and x86-64"
#endif

/* Returns the previous mode. A write stalls the pipeline, so a redundant one is skipped. */
static inline uint64_t nb_swap_float_mode(uint64_t mode)
{
    uint64_t previous_mode = nb_read_float_mode();
    if (previous_mode != mode)
        nb_write_float_mode(mode);
    return previous_mode;
}

#endif
