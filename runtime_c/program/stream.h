/* Tensors in a byte stream, for `--pipe` and for a bare-metal image. A tensor is its elements,
 * dense and row-major. If its shape can vary, a 64-bit extent for each axis precedes them. */
#ifndef NBUILD_STREAM_H
#define NBUILD_STREAM_H

#include <stdbool.h>

#include "nbuild.h"

static inline size_t nb_count_bytes(const nb_tensor *tensor, const size_t *shape)
{
    size_t bytes = nb_type_bytes(tensor->type);
    for (size_t axis = 0; axis < tensor->rank; axis++)
        bytes *= shape[axis];
    return bytes;
}

/* Reads each input, and sets its shape. Returns false if `read` fails or a shape is refused. */
bool nb_read_inputs(nb_session *session, void *const *inputs,
                    bool (*read)(void *data, size_t bytes));

/* Writes each output of the latest run. Returns false if `write` fails. */
bool nb_write_outputs(const nb_session *session, void *const *outputs,
                      bool (*write)(const void *data, size_t bytes));

#endif
