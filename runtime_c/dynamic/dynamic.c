#include "dynamic.h"

#include "messages.h"
#include "pool.h"
#include "session.h"

static nb_dynamic_state *get_state(const nb_session *session)
{
    return (void *)(session->bases[NB_BASE_ARENA] + session->model->program->dynamic->offset);
}

/* The shapes of the states, which those of the next states follow. */
static size_t *get_state_shapes(const nb_session *session)
{
    return nb_find_shape(session, session->model->input_count + session->model->output_count);
}

static size_t count_state_extents(const nb_session *session)
{
    return session->model->program->state_count * session->max_rank;
}

static void copy_extents(size_t *destination, const size_t *source, size_t count)
{
    for (size_t i = 0; i < count; i++)
        destination[i] = source[i];
}

void nb_dynamic_open(nb_session *session, const nb_options *options)
{
    const nb_model *model = session->model;
    const nb_dynamic *dynamic = model->program->dynamic;
    nb_dynamic_state *state = get_state(session);
    state->seed = options->seed;
    for (size_t i = 0; i < dynamic->dim_count; i++)
        state->dims[i] = 0;
    session->shapes = (size_t *)(state->dims + dynamic->dim_count);
    session->max_rank = dynamic->max_rank;
    for (size_t i = 0; i < model->input_count + model->output_count; i++) {
        const nb_tensor *tensor =
            i < model->input_count ? &model->inputs[i] : &model->outputs[i - model->input_count];
        copy_extents(nb_find_shape(session, i), tensor->shape, tensor->rank);
    }
}

void nb_dynamic_reset(nb_session *session)
{
    const size_t *initial_shapes = session->model->program->dynamic->initial_state_shapes;
    copy_extents(get_state_shapes(session), initial_shapes, count_state_extents(session));
    get_state(session)->committed_key_count = 0;
}

void nb_dynamic_commit(nb_session *session)
{
    size_t *shapes = get_state_shapes(session), count = count_state_extents(session);
    copy_extents(shapes, shapes + count, count);
    nb_dynamic_state *state = get_state(session);
    state->committed_key_count = state->key_count;
}

nb_status nb_dynamic_run_step(nb_session *session, const nb_step *step)
{
    nb_launch launch = {session, step, get_state(session), session->operands, 0, step->task_count};
    nb_resolve_operands(session->bases, step, launch.operands);
    launch.operands[step->operand_count] = launch.state->dims;
    nb_status status = step->shape_function(&launch);
    if (status != NB_OK || !launch.work)
        return status;

    nb_step resolved = *step;
    resolved.work = launch.work;
    resolved.task_count =
        (uint16_t)nb_dim_min(nb_dim_min(step->task_count, (ptrdiff_t)launch.task_count),
                             (ptrdiff_t)launch.work);
    status = nb_task_count(session, &resolved) > 1
                 ? nb_pool_run(session, &resolved)
                 : step->kernel(launch.operands,
                                session->bases[NB_BASE_ARENA] + step->scratch_offset, 0,
                                launch.work);
    return status == NB_OK ? NB_OK : nb_fail(session, status, step->node, nb_status_text(status));
}

nb_status nb_fail_shape(nb_session *session, const char *subject, const char *const parts[3],
                        int64_t first, int64_t second)
{
    nb_fail(session, NB_ERROR_SHAPE, subject, parts[0]);
    const int64_t values[] = {first, second};
    for (size_t i = 0; i < 2; i++) {
        nb_append_text(session->message, values[i] < 0 ? "-" : "");
        nb_append_number(session->message, values[i] < 0 ? -(size_t)values[i] : (size_t)values[i]);
        nb_append_text(session->message, parts[i + 1]);
    }
    return NB_ERROR_SHAPE;
}

/* The next output of SplitMix64. */
uint64_t nb_draw_random_key(nb_dynamic_state *state)
{
    uint64_t key = state->seed + ++state->key_count * 0x9E3779B97F4A7C15u;
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9u;
    key = (key ^ key >> 27) * 0x94D049BB133111EBu;
    return key ^ key >> 31;
}
