/* A session on a device. Kernel arguments are set once, so a run only enqueues the steps. */
#include <stdlib.h>

#include "model.h"

/* Queued work need not start before a flush. */
enum { STEPS_PER_FLUSH = 16 };

typedef struct kernel_launch {
    cl_kernel kernel;
    const size_t *local_size; /* NULL lets the driver choose */
} kernel_launch;

typedef struct session_state {
    const nb_cl_device *device;
    cl_mem memory;
    cl_mem failed_step; /* 0, or 1 + the index of the first step that failed */
    cl_command_queue profiling_queue;
    size_t queued_count;      /* since the host last waited */
    bool may_have_failed;     /* since the host last read `failed_step` */
    kernel_launch launches[]; /* one for each step of the plan */
} session_state;

static const cl_uint no_failure = 0;

static bool can_fail(const nb_opencl_kernel *code)
{
    return code->checks_indices || code->checks_overflow;
}

static nb_status set_argument_pair(nb_session *session, cl_kernel kernel, cl_uint pair_index,
                                   cl_mem buffer, cl_ulong value)
{
    NB_CL_TRY_CALL(session, SetKernelArg, kernel, 2 * pair_index, sizeof buffer, &buffer);
    return NB_CL_CALL(session, SetKernelArg, kernel, 2 * pair_index + 1, sizeof value, &value);
}

static nb_status prepare_step(nb_binding *binding, const nb_cl_model *model, size_t index)
{
    nb_session *session = binding->session;
    session_state *state = binding->state;
    const nb_step *step = &binding->plan->steps[index];
    const nb_opencl_kernel *code = step->code;
    NB_CL_CREATE(session, state->launches[index].kernel, Kernel, model->program, code->name);
    cl_kernel kernel = state->launches[index].kernel;
    const size_t weights_begin = binding->share->weights_begin;
    for (cl_uint i = 0; i < step->operand_count; i++) {
        const nb_address address = step->operands[i];
        const bool is_weight = address.base == NB_BASE_WEIGHTS;
        cl_mem buffer = is_weight ? model->weights : state->memory;
        NB_CL_TRY(set_argument_pair(session, kernel, i, buffer,
                                    address.offset - (is_weight ? weights_begin : 0)));
    }
    if (can_fail(code))
        NB_CL_TRY(
            set_argument_pair(session, kernel, step->operand_count, state->failed_step, index + 1));
    size_t max_group_size;
    NB_CL_TRY_CALL(session, GetKernelWorkGroupInfo, kernel, state->device->id,
                   NB_CL_KERNEL_WORK_GROUP_SIZE, sizeof max_group_size, &max_group_size, NULL);
    state->launches[index].local_size =
        code->local_size[0] * code->local_size[1] <= max_group_size ? code->local_size : NULL;
    return NB_OK;
}

static nb_status prepare_session(nb_binding *binding)
{
    session_state *state = binding->state;
    const nb_cl_model *model = nb_cl_get_model(binding);
    NB_CL_CREATE(binding->session, state->memory, Buffer, state->device->context,
                 NB_CL_MEM_READ_WRITE, binding->share->device_bytes, NULL);
    NB_CL_CREATE(binding->session, state->failed_step, Buffer, state->device->context,
                 NB_CL_MEM_READ_WRITE | NB_CL_MEM_COPY_HOST_PTR, sizeof no_failure,
                 (void *)&no_failure);
    for (size_t i = 0; i < binding->plan->step_count; i++) {
        if (nb_cl_get_step_kernel(binding, i))
            NB_CL_TRY(prepare_step(binding, model, i));
    }
    return NB_OK;
}

static nb_status enqueue_step(nb_binding *binding, cl_command_queue queue, const nb_step *step,
                              cl_event *event)
{
    session_state *state = binding->state;
    const nb_opencl_kernel *code = step->code;
    const kernel_launch *launch = &state->launches[step - binding->plan->steps];
    state->may_have_failed |= can_fail(code);
    return NB_CL_CALL(binding->session, EnqueueNDRangeKernel, queue, launch->kernel, 2, NULL,
                      code->global_size, launch->local_size, 0, NULL, event);
}

static nb_status run_step(nb_binding *binding, const nb_step *step)
{
    session_state *state = binding->state;
    const nb_step *end = binding->plan->steps + binding->plan->step_count;
    NB_CL_TRY(enqueue_step(binding, state->device->queue, step, NULL));
    const bool cpu_is_next = step + 1 < end && step[1].kind == NB_STEP_KERNEL;
    if (++state->queued_count % STEPS_PER_FLUSH == 0 || cpu_is_next)
        NB_CL_TRY_CALL(binding->session, Flush, state->device->queue);
    return NB_OK;
}

/* A blocking write would wait for queued kernels, so those uploads use a staging buffer. */
static nb_status upload(nb_binding *binding, size_t offset, const void *host, size_t bytes)
{
    nb_session *session = binding->session;
    session_state *state = binding->state;
    cl_command_queue queue = state->device->queue;
    if (!state->queued_count)
        return NB_CL_CALL(session, EnqueueWriteBuffer, queue, state->memory, NB_CL_TRUE, offset,
                          bytes, host, 0, NULL, NULL);
    cl_mem staging_buffer;
    NB_CL_CREATE(session, staging_buffer, Buffer, state->device->context,
                 NB_CL_MEM_READ_ONLY | NB_CL_MEM_COPY_HOST_PTR, bytes, (void *)host);
    cl_int error = nb_cl.EnqueueCopyBuffer(queue, staging_buffer, state->memory, 0, offset, bytes,
                                           0, NULL, NULL);
    NB_CL_RELEASE(error, MemObject, staging_buffer);
    return nb_cl_check(session, "clEnqueueCopyBuffer", error);
}

static nb_status check_failed_step(nb_binding *binding)
{
    session_state *state = binding->state;
    cl_uint failed_step = no_failure;
    if (state->may_have_failed)
        NB_CL_TRY_CALL(binding->session, EnqueueReadBuffer, state->device->queue,
                       state->failed_step, NB_CL_TRUE, 0, sizeof failed_step, &failed_step, 0, NULL,
                       NULL);
    if (failed_step)
        NB_CL_TRY_CALL(binding->session, EnqueueWriteBuffer, state->device->queue,
                       state->failed_step, NB_CL_TRUE, 0, sizeof no_failure, &no_failure, 0, NULL,
                       NULL);
    state->may_have_failed = false;
    if (!failed_step)
        return NB_OK;
    const nb_step *step = &binding->plan->steps[failed_step - 1];
    const nb_opencl_kernel *code = step->code;
    const nb_status status = code->checks_indices ? NB_ERROR_INDEX : NB_ERROR_OVERFLOW;
    return nb_fail(binding->session, status, step->node, nb_status_text(status));
}

static nb_status download(nb_binding *binding, size_t offset, void *host, size_t bytes)
{
    session_state *state = binding->state;
    NB_CL_TRY_CALL(binding->session, EnqueueReadBuffer, state->device->queue, state->memory,
                   NB_CL_TRUE, offset, bytes, host, 0, NULL, NULL);
    state->queued_count = 0;
    return check_failed_step(binding);
}

static nb_status finish_run(nb_binding *binding)
{
    session_state *state = binding->state;
    if (state->queued_count)
        NB_CL_TRY_CALL(binding->session, Finish, state->device->queue);
    state->queued_count = 0;
    return check_failed_step(binding);
}

static nb_status read_duration(nb_session *session, cl_command_queue queue, cl_event event,
                               uint64_t *nanoseconds)
{
    cl_ulong start, end;
    NB_CL_TRY_CALL(session, Finish, queue);
    NB_CL_TRY_CALL(session, GetEventProfilingInfo, event, NB_CL_PROFILING_COMMAND_START,
                   sizeof start, &start, NULL);
    NB_CL_TRY_CALL(session, GetEventProfilingInfo, event, NB_CL_PROFILING_COMMAND_END, sizeof end,
                   &end, NULL);
    *nanoseconds = end - start;
    return NB_OK;
}

/* Uses a separate queue, so that other runs do not pay for timestamps. */
static nb_status run_timed_step(nb_binding *binding, const nb_step *step, uint64_t *nanoseconds)
{
    session_state *state = binding->state;
    if (!state->profiling_queue)
        NB_CL_CREATE(binding->session, state->profiling_queue, CommandQueue, state->device->context,
                     state->device->id, NB_CL_QUEUE_PROFILING_ENABLE);
    NB_CL_TRY(finish_run(binding));
    cl_event event;
    NB_CL_TRY(enqueue_step(binding, state->profiling_queue, step, &event));
    nb_status status = read_duration(binding->session, state->profiling_queue, event, nanoseconds);
    nb_cl.ReleaseEvent(event);
    return status;
}

/* Some drivers finish compiling a kernel at its first launch. Each kernel therefore runs once,
 * on uninitialized memory, before the program is cached. */
static nb_status fill_cache(nb_binding *binding)
{
    nb_cl_model *model = nb_cl_get_model(binding);
    if (!model->uncached_source || !binding->options->cache_dir || !*binding->options->cache_dir)
        return NB_OK;
    for (size_t i = 0; i < binding->plan->step_count; i++) {
        if (nb_cl_get_step_kernel(binding, i))
            NB_CL_TRY(run_step(binding, &binding->plan->steps[i]));
    }
    nb_status status = finish_run(binding);
    if (status != NB_OK && status != NB_ERROR_INDEX && status != NB_ERROR_OVERFLOW)
        return status;
    binding->session->message[0] = '\0';
    nb_cl_cache_model(binding, model);
    return NB_OK;
}

static cl_int destroy_session_state(nb_binding *binding)
{
    session_state *state = binding->state;
    cl_int error = NB_CL_SUCCESS;
    for (size_t i = 0; i < binding->plan->step_count; i++)
        NB_CL_RELEASE(error, Kernel, state->launches[i].kernel);
    NB_CL_RELEASE(error, CommandQueue, state->profiling_queue);
    NB_CL_RELEASE(error, MemObject, state->failed_step);
    NB_CL_RELEASE(error, MemObject, state->memory);
    free(state);
    return error;
}

static nb_status open_session(nb_binding *binding)
{
    const size_t bytes = sizeof(session_state) + binding->plan->step_count * sizeof(kernel_launch);
    session_state *state = binding->state = nb_cl_allocate(binding->session, bytes);
    if (!state)
        return NB_ERROR_BACKEND;
    state->device = binding->context->state;
    nb_status status = prepare_session(binding);
    if (status == NB_OK)
        status = fill_cache(binding);
    if (status != NB_OK)
        destroy_session_state(binding);
    return status;
}

static nb_status close_session(nb_binding *binding)
{
    return nb_cl_check(binding->session, "releasing the session", destroy_session_state(binding));
}

static nb_contexts contexts;

const nb_backend nb_backend_opencl = {
    .id = "opencl",
    .contexts = &contexts,
    .find_device = nb_cl_find_device,
    .create_context = nb_cl_create_context,
    .destroy_context = nb_cl_destroy_context,
    .before_load = nb_cl_acquire_model,
    .after_load = open_session,
    .before_unload = close_session,
    .after_unload = nb_cl_release_model,
    .run = run_step,
    .upload = upload,
    .download = download,
    .finish = finish_run,
    .timed_run = run_timed_step,
};
