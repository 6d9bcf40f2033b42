#ifndef TOY_KERNELS_H
#define TOY_KERNELS_H

#include "nbuild_kernel.h"

/* out[rows][columns] = x[rows][depth] times weights[depth][columns], plus bias[columns]. */
typedef struct toy_command {
    size_t rows, columns, depth;
    bool relu;
} toy_command;

#endif
