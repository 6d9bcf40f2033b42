/* The state that the sessions of one model share on a device: its program and its weights. */
#ifndef NB_OPENCL_MODEL_H
#define NB_OPENCL_MODEL_H

#include "device.h"
#include "kernels.h"

typedef struct nb_cl_model {
    struct nb_cl_model *next;
    const nb_share *share;
    unsigned users;
    cl_program program;
    cl_mem weights;
    char *uncached_source; /* set until the program is in the cache */
} nb_cl_model;

/* The before_load and after_unload hooks. nb_cl_get_model is valid between them. */
NB_HIDDEN nb_status nb_cl_acquire_model(nb_binding *binding);
NB_HIDDEN nb_status nb_cl_release_model(nb_binding *binding);
NB_HIDDEN nb_cl_model *nb_cl_get_model(const nb_binding *binding);

NB_HIDDEN void nb_cl_cache_model(const nb_binding *binding, nb_cl_model *model);

/* Returns the kernel of the plan's step `index`, or NULL if another backend runs that step. */
NB_HIDDEN const nb_opencl_kernel *nb_cl_get_step_kernel(const nb_binding *binding, size_t index);

#endif
