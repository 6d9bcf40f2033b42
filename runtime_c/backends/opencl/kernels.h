/* The descriptor of an OpenCL stage. */
#ifndef NB_OPENCL_KERNELS_H
#define NB_OPENCL_KERNELS_H

#include "nbuild_kernel.h"

/* OpenCL C, which the board's driver compiles. */
#define NB_OPENCL_SOURCE(...) #__VA_ARGS__ "\n"

/* The kernel takes a buffer and a byte offset for each operand. */
typedef struct nb_opencl_kernel {
    const char *name;
    const char *source;
    size_t global_size[2], local_size[2];
    /* With either, it also takes the `failed_step` buffer, and the step number to store there. */
    bool checks_indices, checks_overflow;
} nb_opencl_kernel;

#endif
