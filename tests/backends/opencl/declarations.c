/* Compiles only if the backend declares OpenCL as Khronos's headers do. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl_ext.h>

#include "opencl/api.h"

#define SAME_VALUE(name, value) _Static_assert(CL_##name == (value), #name);
NB_CL_CONSTANTS(SAME_VALUE)
NB_CL_ERRORS(SAME_VALUE)

#define SAME_TYPE(result, name, ...)                                                               \
    _Static_assert(__builtin_types_compatible_p(__typeof__(cl##name), result(__VA_ARGS__)), #name);
NB_CL_FUNCTIONS(SAME_TYPE)
