/* Detects fp16 overflow with FPSR's cumulative overflow flag, which is per thread. The memory
 * clobbers order these functions against a kernel's loads and stores, and so its arithmetic. */
#ifndef NB_NEON_OVERFLOW_H
#define NB_NEON_OVERFLOW_H

#include "nbuild_kernel.h"
#include "neon/load_store.h"

enum { NB_FPSR_OVERFLOW = 1 << 2 };

/* Sets the flag to `value`, and returns its previous value. A write is slow, and rarely needed. */
NB_INLINE bool nb_swap_overflow_flag(bool value) {
    uint64_t fpsr;
    __asm__ volatile("mrs %0, fpsr" : "=r"(fpsr) : : "memory");
    const bool previous = fpsr & NB_FPSR_OVERFLOW;
    if (__builtin_expect(previous != value, 0))
        __asm__ volatile("msr fpsr, %0" : : "r"(fpsr ^ NB_FPSR_OVERFLOW) : "memory");
    return previous;
}

/* Replaces all but the first `byte_count` bytes with quiet NaNs, which never set the flag. */
NB_INLINE uint8x16_t nb_vpad_with_nan(uint8x16_t value, uint8_t byte_count) {
    const uint8x16_t index = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return vorrq_u8(value, vcgeq_u8(index, vdupq_n_u8(byte_count)));
}

#endif
