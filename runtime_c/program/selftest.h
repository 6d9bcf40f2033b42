/* The self-test: an input and its expected outputs, stored in the program and not the library. */
#ifndef NBUILD_SELFTEST_H
#define NBUILD_SELFTEST_H

#include "nbuild_kernel.h"

/* An input is a tile of the same rank, repeated along every axis. */
typedef struct nb_input_tile {
    const void *data;
    const size_t *shape;
    const size_t *input_shape;
} nb_input_tile;

/* The checked elements of an output. It passes if it has `shape`, at most `max_outliers` of them
 * have an error above their bound, and the L2 norm of their errors is at most `max_norm`. */
typedef struct nb_output_check {
    const size_t *shape;
    size_t count;
    const uint64_t *indices;
    const void *expected; /* of the output's type */
    const double *bounds;
    size_t max_outliers;
    double max_norm;
} nb_output_check;

typedef struct nb_selftest {
    const nb_input_tile *inputs;
    const nb_output_check *outputs;
    const unsigned char *weights;
    size_t weight_bytes;
    uint32_t weights_crc32;
} nb_selftest;

typedef struct nb_bundle {
    const nb_model *model;
    const nb_selftest *selftest; /* NULL if there is none */
} nb_bundle;

/* The generated part of the program defines it. */
extern const nb_bundle nb_this_bundle;

/* Both require a self-test in `nb_this_bundle`. The first also sets the inputs' shapes. The second
 * checks the first run of a session with the seed 0, and calls `print` to report each failure. */
nb_status nb_fill_selftest_inputs(nb_session *session, void *const *inputs);
bool nb_check_selftest(const nb_session *session, void *const *outputs,
                       void (*print)(const char *text));

#endif
