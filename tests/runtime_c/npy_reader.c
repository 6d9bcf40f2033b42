/* Reads records from stdin: a type, a rank, the shape, a length and a file of that length, all
 * numbers in 64 bits. For each it writes a byte that tells whether the file was read, and then the
 * array. */
#define _GNU_SOURCE
#include <stdlib.h>

#include "npy.h"

static size_t read_number(void)
{
    size_t number;
    if (fread(&number, sizeof number, 1, stdin) != 1)
        exit(0);
    return number;
}

int main(void)
{
    for (;;) {
        size_t shape[NB_NPY_MAX_RANK], actual_shape[NB_NPY_MAX_RANK];
        nb_tensor tensor = {.name = "x", .type = (nb_type)read_number(), .shape = shape};
        tensor.min_shape = shape;
        tensor.rank = read_number();
        tensor.bytes = nb_type_bytes(tensor.type);
        for (size_t axis = 0; axis < tensor.rank; axis++)
            tensor.bytes *= shape[axis] = read_number();
        size_t length = read_number();
        void *content = malloc(length), *data = malloc(tensor.bytes);
        if (fread(content, 1, length, stdin) != length)
            return 1;
        FILE *file = fmemopen(content, length, "rb");
        const char *error = nb_npy_read(file, &tensor, actual_shape, data);
        putchar(!error);
        fwrite(data, 1, error ? 0 : tensor.bytes, stdout);
        fclose(file);
        free(content);
        free(data);
    }
}
