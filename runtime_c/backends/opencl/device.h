/* The backend's context: a device, its queue, and the models that are loaded on it. */
#ifndef NB_OPENCL_DEVICE_H
#define NB_OPENCL_DEVICE_H

#include "api.h"

typedef struct nb_cl_device {
    cl_device_id id;
    cl_context context;
    cl_command_queue queue; /* in-order, and shared by every session */
    char *name, *version, *driver;
    char options[128]; /* for clBuildProgram */
    struct nb_cl_model *models;
} nb_cl_device;

NB_HIDDEN nb_status nb_cl_find_device(nb_binding *binding, uintptr_t *device);
NB_HIDDEN nb_status nb_cl_create_context(nb_binding *binding);
NB_HIDDEN void nb_cl_destroy_context(nb_context *context);

/* Returns zeroed memory, or sets the session's message and returns NULL. */
NB_HIDDEN void *nb_cl_allocate(nb_session *session, size_t bytes);

#endif
