/* The operations in the C form of a run-time extent. */
#ifndef NBUILD_DIMS_H
#define NBUILD_DIMS_H

#include <stddef.h>

static inline ptrdiff_t nb_dim_min(ptrdiff_t a, ptrdiff_t b)
{
    return a < b ? a : b;
}

static inline ptrdiff_t nb_dim_max(ptrdiff_t a, ptrdiff_t b)
{
    return a > b ? a : b;
}

/* A quotient by zero is zero. */
static inline ptrdiff_t nb_dim_floor_div(ptrdiff_t a, ptrdiff_t b)
{
    return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0;
}

#endif
