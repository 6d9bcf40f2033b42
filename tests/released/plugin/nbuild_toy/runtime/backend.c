/* The toy's driver. The CPU plays the device, and the heap its memory. */
#include <stdlib.h>
#include <string.h>

#include "kernels.h"
#include "nbuild_backend.h"

enum { MEMORY_BYTES = 16 << 20 };

/* The context: what all the sessions of a process share. */
typedef struct device {
    size_t free_bytes;
} device;

static nb_status find_device(nb_binding *binding, uintptr_t *identity)
{
    const char *wanted = binding->options->device;
    if (wanted && !strcmp(wanted, "none"))
        return nb_fail(binding->session, NB_ERROR_UNAVAILABLE, "toy", "it is turned off");
    *identity = 0;
    return NB_OK;
}

static nb_status create_context(nb_binding *binding)
{
    device *toy = binding->context->state = malloc(sizeof *toy);
    if (!toy)
        return nb_fail(binding->session, NB_ERROR_BACKEND, "toy", "the heap is full");
    toy->free_bytes = MEMORY_BYTES;
    return NB_OK;
}

static void destroy_context(nb_context *context)
{
    free(context->state);
}

/* Each session takes a part of the device's memory, which its steps address by offset. */
static nb_status reserve(nb_binding *binding)
{
    device *toy = binding->context->state;
    const size_t bytes = binding->share->device_bytes;
    if (bytes > toy->free_bytes || !(binding->state = malloc(bytes)))
        return nb_fail(binding->session, NB_ERROR_BACKEND, "toy", "its memory is full");
    toy->free_bytes -= bytes;
    return NB_OK;
}

static nb_status give_back(nb_binding *binding)
{
    device *toy = binding->context->state;
    toy->free_bytes += binding->share->device_bytes;
    free(binding->state);
    return NB_OK;
}

static nb_status upload(nb_binding *binding, size_t offset, const void *host, size_t bytes)
{
    memcpy((char *)binding->state + offset, host, bytes);
    return NB_OK;
}

static nb_status download(nb_binding *binding, size_t offset, void *host, size_t bytes)
{
    memcpy(host, (char *)binding->state + offset, bytes);
    return NB_OK;
}

static float *locate(const nb_binding *binding, nb_address address)
{
    const unsigned char *weights = binding->session->model->program->weights;
    const unsigned char *base = address.base == NB_BASE_WEIGHTS ? weights : binding->state;
    return (float *)(base + address.offset);
}

static nb_status run(nb_binding *binding, const nb_step *step)
{
    const toy_command *job = step->code;
    const nb_address *at = step->operands;
    const float *x = locate(binding, at[0]), *weights = locate(binding, at[1]);
    const float *bias = locate(binding, at[2]);
    float *out = locate(binding, at[3]);
    for (size_t row = 0; row < job->rows; row++) {
        for (size_t column = 0; column < job->columns; column++) {
            float sum = bias[column];
            for (size_t k = 0; k < job->depth; k++)
                sum += x[row * job->depth + k] * weights[k * job->columns + column];
            *out++ = job->relu && sum < 0 ? 0 : sum;
        }
    }
    return NB_OK;
}

static nb_contexts contexts;

const nb_backend nb_backend_toy = {
    .id = "toy",
    .contexts = &contexts,
    .find_device = find_device,
    .create_context = create_context,
    .destroy_context = destroy_context,
    .before_load = reserve,
    .after_unload = give_back,
    .run = run,
    .upload = upload,
    .download = download,
};
