/* Reads and writes NumPy's .npy files. Both functions return NULL, or an error message. */
#ifndef NBUILD_NPY_H
#define NBUILD_NPY_H

#include <stdio.h>

#include "nbuild.h"

enum { NB_NPY_MAX_RANK = 64, NB_NPY_TEXT_BYTES = 64 + 44 * NB_NPY_MAX_RANK };

/* Fills `shape` and `data` from a file of the tensor's type and within its bounds, in any memory
 * or byte order. */
const char *nb_npy_read(FILE *file, const nb_tensor *tensor, size_t *shape, void *data);
const char *nb_npy_write(FILE *file, const nb_tensor *tensor, const size_t *shape,
                         const void *data);

/* Formats a shape as a Python tuple into `text`, of NB_NPY_TEXT_BYTES, and returns `text`. An axis
 * whose bounds differ is a range. */
char *nb_npy_format_shape(char *text, size_t rank, const size_t *low, const size_t *high);

#endif
