/* Executes the steps of a session's plan. */
#include "contexts.h"
#include "float_mode.h"
#include "messages.h"
#include "nbuild_backend.h"
#include "pool.h"
#include "session.h"

/* `nbuild profile` recompiles this file with its own definitions of these macros. */
#ifndef NB_OBSERVE_STEP
#define NB_OBSERVE_STEP(index)
#define NB_RUN_ON_DEVICE(binding, step) (binding)->share->backend->run(binding, step)
enum { MAY_SWITCH_PLANS = true };
#else
enum { MAY_SWITCH_PLANS = false }; /* the observer's tables are for one plan */
#endif

static nb_status run_on_device(nb_session *session, const nb_step *step)
{
    nb_binding *binding = &session->bindings[step->share];
    const nb_backend *backend = binding->share->backend;
    const nb_address *operands = step->operands;
    if (step->kind == NB_STEP_UPLOAD)
        return backend->upload(binding, operands[1].offset,
                               nb_resolve_address(session->bases, operands[0]), step->bytes);
    if (step->kind == NB_STEP_DOWNLOAD)
        return backend->download(binding, operands[0].offset,
                                 nb_resolve_address(session->bases, operands[1]), step->bytes);
    return NB_RUN_ON_DEVICE(binding, step);
}

/* A loop may run thousands of small steps, so loop invariants are read once. */
static nb_status run_steps(nb_session *session, size_t begin_index, size_t count)
{
    if (!count)
        return NB_OK;
    const nb_step *const first = session->plan->steps, *const end = first + begin_index + count;
    unsigned char *const *const bases = session->bases, *const arena = bases[NB_BASE_ARENA];
    void **const operands = session->operands;
    const unsigned max_inline_tasks = session->threads > 1 ? 1 : UINT16_MAX;

    for (const nb_step *next = first + begin_index; next != end;) {
        NB_OBSERVE_STEP(next - first);
        const nb_step *step = next++;
        if (__builtin_expect(step->kind == NB_STEP_KERNEL, 1)) {
            nb_resolve_operands(bases, step, operands);
            nb_status status =
                step->task_count > max_inline_tasks
                    ? nb_pool_run(session, step)
                    : step->kernel(operands, arena + step->scratch_offset, 0, step->work);
            if (status != NB_OK)
                return nb_fail(session, status, step->node, nb_status_text(status));
        } else if (step->kind != NB_STEP_JUMP) {
            nb_status status = step->kind == NB_STEP_DYNAMIC
                                   ? session->model->program->dynamic->run_step(session, step)
                                   : run_on_device(session, step);
            if (status != NB_OK)
                return status;
        } else if (!step->operand_count || !*nb_resolve_address(bases, step->operands[0])) {
            next = first + step->target_step;
        }
    }
    return NB_OK;
}

static nb_status run_plan(nb_session *session)
{
    const nb_plan *plan = session->plan;
    nb_status status = run_steps(session, 0, plan->step_count);
    if (status != NB_OK)
        run_steps(session, plan->step_count, plan->rollback_step_count);
    return status;
}

/* Returns the first failure, which may be `status`, and preserves its message. */
static nb_status finish_backends(nb_session *session, nb_status status)
{
    for (size_t i = 0; i < session->plan->share_count; i++) {
        nb_hook *hook = session->plan->shares[i].backend->finish;
        if (hook && status == NB_OK) {
            status = hook(&session->bindings[i]);
        } else if (hook) {
            char first_message[NB_MESSAGE_BYTES];
            nb_set_text(first_message, session->message);
            hook(&session->bindings[i]);
            nb_set_text(session->message, first_message);
        }
    }
    return status;
}

/* The inputs and the state are unchanged after a failure, so the next plan can repeat the run. */
static nb_status run_first_working_plan(nb_session *session)
{
    for (;;) {
        nb_status status = nb_check_context_owners(session);
        if (status == NB_OK)
            status = finish_backends(session, run_plan(session));
        if (!MAY_SWITCH_PLANS || (status != NB_ERROR_BACKEND && status != NB_ERROR_UNAVAILABLE))
            return status;
        if ((status = nb_switch_to_next_plan(session, status)) != NB_OK)
            return status;
    }
}

static bool is_empty(const nb_session *session, const nb_tensor *tensor, size_t index)
{
    const size_t *shape = index < session->model->input_count ? nb_find_shape(session, index) : NULL;
    for (size_t axis = 0; shape && axis < tensor->rank; axis++)
        if (!shape[axis])
            return true;
    return false;
}

/* An empty tensor needs no buffer. */
static bool bind_buffers(nb_session *session, size_t first_index, const nb_tensor *tensors,
                         size_t count, const void *const *buffers)
{
    for (size_t i = 0; i < count; i++) {
        const void *buffer = buffers ? buffers[i] : NULL;
        if (!tensors[i].bytes || (!buffer && is_empty(session, &tensors[i], first_index + i)))
            buffer = session->bases[NB_BASE_ARENA];
        if (!buffer || (uintptr_t)buffer & (nb_type_bytes(tensors[i].type) - 1)) {
            nb_fail(session, NB_ERROR_ARGUMENT, tensors[i].name,
                    "its buffer is NULL, or not aligned to the size of an element");
            return false;
        }
        session->bases[NB_BASE_TENSORS + first_index + i] = (unsigned char *)buffer;
    }
    return true;
}

nb_status nb_run(nb_session *session, const void *const *inputs, void *const *outputs)
{
    if (!session || !session->plan)
        return NB_ERROR_ARGUMENT;
    const nb_model *model = session->model;
    if (!bind_buffers(session, 0, model->inputs, model->input_count, inputs) ||
        !bind_buffers(session, model->input_count, model->outputs, model->output_count,
                      (const void *const *)outputs))
        return NB_ERROR_ARGUMENT;

    nb_pool_forget_inherited_workers(session);
    uint64_t caller_mode = nb_swap_float_mode(NB_IEEE_MODE);
    nb_status status = run_first_working_plan(session);
    nb_swap_float_mode(caller_mode);
    if (status != NB_OK)
        return status;

    if (model->program->dynamic)
        model->program->dynamic->commit(session);
    const size_t count = model->program->state_count;
    unsigned char **states = nb_get_state_bases(session);
    for (size_t i = 0; i < count; i++) {
        unsigned char *next_state = states[count + i];
        states[count + i] = states[i];
        states[i] = next_state;
    }
    return NB_OK;
}
