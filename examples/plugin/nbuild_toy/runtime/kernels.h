#ifndef TOY_KERNELS_H
#define TOY_KERNELS_H

#include "nbuild_kernel.h"

/* out[row_count][column_count] = x[row_count][depth] * weights[depth][column_count] + bias. */
typedef struct toy_command {
    size_t row_count, column_count, depth;
    bool relu;
} toy_command;

#endif
