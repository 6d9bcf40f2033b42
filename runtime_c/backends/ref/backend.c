#include "nbuild_backend.h"

/* Its kernels are plain functions, so it needs no context. */
const nb_backend nb_backend_ref = {.id = "ref"};
