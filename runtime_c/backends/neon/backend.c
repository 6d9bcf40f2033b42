#include "nbuild_backend.h"

/* The runtime calls CPU kernels directly, so this backend needs no callbacks or state. */
const nb_backend nb_backend_neon = {.id = "neon"};
