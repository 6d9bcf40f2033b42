/* The interface of CPU kernels. A kernel calls no library, and assumes IEEE arithmetic: round to
 * nearest, with subnormal numbers. */
#ifndef NBUILD_KERNEL_H
#define NBUILD_KERNEL_H

#include <stdbool.h>

#include "nbuild.h"

#define NB_HIDDEN __attribute__((visibility("hidden")))

/* Never inlined, so that stages of one shape share their code. */
#define NB_KERNEL __attribute__((noinline)) NB_HIDDEN

/* Computes the work items in [begin, end) of its stage. `operands` points at the first element
 * of each input, then of each output. `scratch` is private to the thread, and aligned to 64
 * bytes. */
typedef nb_status nb_kernel(void *const *operands, void *scratch, size_t begin, size_t end);

#endif
