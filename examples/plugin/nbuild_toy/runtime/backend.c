/* The driver of the toy backend. The CPU simulates the device, and the heap its memory. */
#include <stdlib.h>
#include <string.h>

#include "kernels.h"
#include "nbuild_backend.h"

enum { MEMORY_BYTES = 16 << 20 };

/* The context, which all the sessions of a process share. */
typedef struct toy_device {
    size_t free_bytes;
} toy_device;

static nb_status find_device(nb_binding *binding, uintptr_t *device_id)
{
    const char *selector = binding->options->device;
    if (selector && !strcmp(selector, "none"))
        return nb_fail(binding->session, NB_ERROR_UNAVAILABLE, "toy",
                       "the device option is 'none'");
    *device_id = 0;
    return NB_OK;
}

static nb_status create_context(nb_binding *binding)
{
    toy_device *toy = binding->context->state = malloc(sizeof *toy);
    if (!toy)
        return nb_fail(binding->session, NB_ERROR_BACKEND, "toy", "out of heap memory");
    toy->free_bytes = MEMORY_BYTES;
    return NB_OK;
}

static void destroy_context(nb_context *context)
{
    free(context->state);
}

/* Each session reserves a region of the device's memory, which its steps address by offset. */
static nb_status reserve_memory(nb_binding *binding)
{
    toy_device *toy = binding->context->state;
    const size_t bytes = binding->share->device_bytes;
    if (bytes > toy->free_bytes || !(binding->state = malloc(bytes)))
        return nb_fail(binding->session, NB_ERROR_BACKEND, "toy", "out of device memory");
    toy->free_bytes -= bytes;
    return NB_OK;
}

static nb_status release_memory(nb_binding *binding)
{
    toy_device *toy = binding->context->state;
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

static float *resolve_address(const nb_binding *binding, nb_address address)
{
    const unsigned char *weights = binding->session->model->program->weights;
    const unsigned char *base = address.base == NB_BASE_WEIGHTS ? weights : binding->state;
    return (float *)(base + address.offset);
}

static nb_status run_step(nb_binding *binding, const nb_step *step)
{
    const toy_command *command = step->code;
    const nb_address *operands = step->operands;
    const float *x = resolve_address(binding, operands[0]),
                *weights = resolve_address(binding, operands[1]);
    const float *bias = resolve_address(binding, operands[2]);
    float *out = resolve_address(binding, operands[3]);
    for (size_t row = 0; row < command->row_count; row++) {
        for (size_t column = 0; column < command->column_count; column++) {
            float sum = bias[column];
            for (size_t k = 0; k < command->depth; k++)
                sum += x[row * command->depth + k] * weights[k * command->column_count + column];
            *out++ = command->relu && sum < 0 ? 0 : sum;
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
    .before_load = reserve_memory,
    .after_unload = release_memory,
    .run = run_step,
    .upload = upload,
    .download = download,
};
