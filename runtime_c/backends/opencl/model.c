#include "model.h"

#include <stdlib.h>
#include <string.h>

#include "cache.h"
#include "prelude.h"

const nb_opencl_kernel *nb_cl_get_step_kernel(const nb_binding *binding, size_t index)
{
    const nb_step *step = &binding->plan->steps[index];
    const bool is_own_backend = &binding->plan->shares[step->share] == binding->share;
    return step->kind == NB_STEP_DEVICE && is_own_backend ? step->code : NULL;
}

/* Concatenates the prelude and each distinct kernel into `source`, unless it is NULL. Returns
 * the length. */
static size_t join_sources(const nb_binding *binding, char *source)
{
    size_t length = strlen(prelude);
    if (source)
        strcpy(source, prelude);
    for (size_t i = 0; i < binding->plan->step_count; i++) {
        const nb_opencl_kernel *kernel = nb_cl_get_step_kernel(binding, i);
        size_t first_use = 0;
        while (kernel && nb_cl_get_step_kernel(binding, first_use) != kernel)
            first_use++;
        if (!kernel || first_use < i)
            continue;
        if (source)
            strcpy(source + length, kernel->source);
        length += strlen(kernel->source);
    }
    return length;
}

static cl_program load_cached_program(const nb_cl_device *device, const char *directory,
                                      const char *source)
{
    size_t bytes;
    unsigned char *binary = nb_cl_cache_read(directory, device, source, &bytes);
    if (!binary)
        return NULL;
    cl_program program = nb_cl.CreateProgramWithBinary(
        device->context, 1, &device->id, &bytes, (const unsigned char **)&binary, NULL, NULL);
    if (program && nb_cl.BuildProgram(program, 1, &device->id, device->options, NULL, NULL)) {
        nb_cl.ReleaseProgram(program);
        program = NULL;
    }
    free(binary);
    return program;
}

static void store_cached_program(const nb_cl_device *device, const char *directory,
                                 const char *source, cl_program program)
{
    size_t bytes;
    if (nb_cl.GetProgramInfo(program, NB_CL_PROGRAM_BINARY_SIZES, sizeof bytes, &bytes, NULL))
        return;
    unsigned char *binary = bytes ? malloc(bytes) : NULL;
    if (binary &&
        !nb_cl.GetProgramInfo(program, NB_CL_PROGRAM_BINARIES, sizeof binary, &binary, NULL))
        nb_cl_cache_write(directory, device, source, binary, bytes);
    free(binary);
}

void nb_cl_cache_model(const nb_binding *binding, nb_cl_model *model)
{
    store_cached_program(binding->context->state, binding->options->cache_dir,
                         model->uncached_source, model->program);
    free(model->uncached_source);
    model->uncached_source = NULL;
}

static nb_status compile_program(nb_session *session, const nb_cl_device *device,
                                 const char *source, nb_cl_model *model)
{
    NB_CL_CREATE(session, model->program, ProgramWithSource, device->context, 1, &source, NULL);
    cl_program program = model->program;
    cl_int error = nb_cl.BuildProgram(program, 1, &device->id, device->options, NULL, NULL);
    nb_status status = nb_cl_check(session, "clBuildProgram", error);
    size_t bytes;
    if (error != NB_CL_BUILD_PROGRAM_FAILURE ||
        nb_cl.GetProgramBuildInfo(program, device->id, NB_CL_PROGRAM_BUILD_LOG, 0, NULL, &bytes))
        return status;
    char *log = calloc(1, bytes + 1);
    if (log &&
        !nb_cl.GetProgramBuildInfo(program, device->id, NB_CL_PROGRAM_BUILD_LOG, bytes, log, NULL))
        nb_cl_fail(session, status, "clBuildProgram failed: %s", log);
    free(log);
    return status;
}

static nb_status build_program(const nb_binding *binding, nb_cl_model *model)
{
    const nb_cl_device *device = binding->context->state;
    const char *directory = binding->options->cache_dir;
    const bool uses_cache = directory && *directory;
    char *source = nb_cl_allocate(binding->session, join_sources(binding, NULL) + 1);
    if (!source)
        return NB_ERROR_BACKEND;
    join_sources(binding, source);
    nb_status status = NB_OK;
    if (!(uses_cache && (model->program = load_cached_program(device, directory, source)))) {
        status = compile_program(binding->session, device, source, model);
        if (uses_cache)
            model->uncached_source = source, source = NULL;
    }
    free(source);
    return status;
}

static nb_status load_model(const nb_binding *binding, nb_cl_model *model)
{
    const nb_cl_device *device = binding->context->state;
    const nb_share *share = binding->share;
    if (share->weights_end > share->weights_begin) {
        const unsigned char *weights = binding->session->model->program->weights;
        NB_CL_CREATE(binding->session, model->weights, Buffer, device->context,
                     NB_CL_MEM_READ_ONLY | NB_CL_MEM_COPY_HOST_PTR,
                     share->weights_end - share->weights_begin,
                     (void *)(weights + share->weights_begin));
    }
    return build_program(binding, model);
}

static cl_int destroy_model(nb_cl_model *model)
{
    cl_int error = NB_CL_SUCCESS;
    NB_CL_RELEASE(error, Program, model->program);
    NB_CL_RELEASE(error, MemObject, model->weights);
    free(model->uncached_source);
    free(model);
    return error;
}

/* Returns the pointer to the model in the device's list, or else the list's NULL terminator. */
static nb_cl_model **find_model_link(const nb_binding *binding)
{
    nb_cl_model **link = &((nb_cl_device *)binding->context->state)->models;
    while (*link && (*link)->share != binding->share)
        link = &(*link)->next;
    return link;
}

nb_cl_model *nb_cl_get_model(const nb_binding *binding)
{
    return *find_model_link(binding);
}

nb_status nb_cl_acquire_model(nb_binding *binding)
{
    nb_cl_model **link = find_model_link(binding);
    if (!*link) {
        nb_cl_model *model = nb_cl_allocate(binding->session, sizeof *model);
        if (!model)
            return NB_ERROR_BACKEND;
        nb_status status = load_model(binding, model);
        if (status != NB_OK) {
            destroy_model(model);
            return status;
        }
        model->share = binding->share;
        *link = model;
    }
    (*link)->users++;
    return NB_OK;
}

nb_status nb_cl_release_model(nb_binding *binding)
{
    nb_cl_model **link = find_model_link(binding), *model = *link;
    if (--model->users)
        return NB_OK;
    *link = model->next;
    return nb_cl_check(binding->session, "releasing the model", destroy_model(model));
}
