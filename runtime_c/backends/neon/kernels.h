/* The functions that generated NEON kernels call. */
#ifndef NB_NEON_KERNELS_H
#define NB_NEON_KERNELS_H

#include <stdbool.h>

#include "neon/load_store.h"
#include "neon/masked.h"
#include "neon/overflow.h"
#include "neon/quantized.h"
#include "neon/vector_math.h"

NB_INLINE ptrdiff_t nb_clamp_to_zero(ptrdiff_t value) { return value < 0 ? 0 : value; }

/* Selects an address. The empty statement keeps the compiler from branching around each load. */
NB_INLINE const void *nb_select_address(bool condition, const void *address, const void *fallback) {
    const void *selected = condition ? address : fallback;
    __asm__("" : "+r"(selected));
    return selected;
}

#endif
