/* Opens and closes a session, and selects its plan. */
#include "session.h"

#include "contexts.h"
#include "messages.h"
#include "nbuild_cpu.h"
#include "platform.h"
#include "pool.h"

static const nb_options default_options;

static nb_status check_cpu(nb_session *session, const nb_model *model)
{
    static const char names[][9] = NB_CPU_NAMES;
    uint32_t missing = model->program->cpu_features & ~nb_platform_cpu_features();
    if (!missing)
        return NB_OK;
    nb_set_text(session->message, "this CPU lacks");
    for (size_t bit = 0; bit < sizeof names / sizeof *names; bit++) {
        if (missing >> bit & 1) {
            nb_append_text(session->message, " ");
            nb_append_text(session->message, names[bit]);
            nb_append_text(session->message, ",");
        }
    }
    nb_append_text(session->message, " which the target ");
    nb_append_text(session->message, model->target);
    nb_append_text(session->message,
                   " has. Build with --target aarch64, or with this board's target");
    return NB_ERROR_CPU;
}

static nb_status check_open_arguments(nb_session *session, const nb_model *model, void *arena,
                                      size_t arena_bytes)
{
    if (!model)
        return nb_fail(session, NB_ERROR_ARGUMENT, "the model is NULL", NULL);
    if (model->abi_version != NB_ABI_VERSION)
        return nb_fail(session, NB_ERROR_ABI, nb_status_text(NB_ERROR_ABI),
                       "build all the bundles of a program with one version");
    if (!arena || (uintptr_t)arena % NB_ARENA_ALIGNMENT)
        return nb_fail(session, NB_ERROR_ARENA, model->name,
                       "the arena is NULL, or not aligned to 64 bytes");
    if (arena_bytes < model->arena_bytes) {
        nb_fail(session, NB_ERROR_ARENA, model->name, "arena_bytes is ");
        nb_append_number(session->message, arena_bytes);
        nb_append_text(session->message, ", smaller than the model's ARENA_BYTES of ");
        nb_append_number(session->message, model->arena_bytes);
        return NB_ERROR_ARENA;
    }
    return check_cpu(session, model);
}

static void init_workspace(nb_session *session, unsigned char *arena)
{
    const nb_program *program = session->model->program;
    unsigned char *workspace = arena + program->workspace_offset;
    session->workers = (void *)workspace;
    session->bases = (void *)(workspace + (session->model->max_threads - 1) * NB_WORKER_BYTES);
    session->operands = (void *)(nb_get_state_bases(session) + 2 * program->state_count);
    session->bindings = (void *)(session->operands + program->max_operands);
    session->shapes = NULL;
    session->bases[NB_BASE_ARENA] = arena;
    session->bases[NB_BASE_WEIGHTS] = (unsigned char *)program->weights;
}

static nb_status load_first_usable_plan(nb_session *session, size_t first_index,
                                        const nb_options *options)
{
    const nb_program *program = session->model->program;
    nb_status status = NB_OK;
    for (size_t i = first_index; i < program->plan_count; i++) {
        if (i == 1)
            nb_set_text(session->fallback_reason, session->message);
        session->message[0] = '\0';
        status = nb_load_plan(session, &program->plans[i], options);
        if (status == NB_OK) {
            session->plan = &program->plans[i];
            break;
        }
    }
    return status;
}

nb_status nb_switch_to_next_plan(nb_session *session, nb_status status)
{
    const nb_program *program = session->model->program;
    const size_t next_index = (size_t)(session->plan - program->plans) + 1;
    if (next_index == program->plan_count)
        return status;
    char cause[NB_MESSAGE_BYTES];
    nb_set_text(cause, session->message);
    nb_unload_plan(session, session->plan);
    nb_set_text(session->message, cause);
    session->plan = NULL;
    status = load_first_usable_plan(session, next_index, &default_options);
    if (status != NB_OK)
        nb_pool_stop(session);
    return status;
}

nb_status nb_open(nb_session *session, const nb_model *model, void *arena,
                  size_t arena_bytes, const nb_options *options)
{
    if (!session)
        return NB_ERROR_ARGUMENT;
    session->model = model;
    session->plan = NULL;
    session->threads = 0;
    session->message[0] = session->fallback_reason[0] = '\0';
    options = options ? options : &default_options;

    nb_status status = check_open_arguments(session, model, arena, arena_bytes);
    if (status != NB_OK)
        return status;
    init_workspace(session, arena);
    if (model->program->dynamic)
        model->program->dynamic->open(session, options);
    status = load_first_usable_plan(session, 0, options);
    if (status != NB_OK)
        return status;
    session->fork_depth = nb_platform_get_fork_depth();
    bool has_thread_limit = options->threads && options->threads < model->max_threads;
    nb_pool_start(session, has_thread_limit ? options->threads : model->max_threads);
    return nb_reset(session);
}

nb_status nb_reset(nb_session *session)
{
    if (!session || !session->plan)
        return NB_ERROR_ARGUMENT;
    const nb_program *program = session->model->program;
    unsigned char *arena = session->bases[NB_BASE_ARENA], **bases = nb_get_state_bases(session);
    for (size_t i = 0; i < program->state_count; i++) {
        const nb_state state = program->states[i];
        bases[i] = arena + state.offsets[0];
        bases[program->state_count + i] = arena + state.offsets[1];
        for (size_t offset = 0; offset < state.bytes; offset++)
            arena[state.offsets[0] + offset] = 0;
    }
    if (program->dynamic)
        program->dynamic->reset(session);
    return NB_OK;
}

nb_status nb_close(nb_session *session)
{
    if (!session || !session->plan)
        return NB_OK;
    const nb_plan *plan = session->plan;
    nb_pool_forget_inherited_workers(session);
    nb_pool_stop(session);
    session->plan = NULL;
    session->threads = 0;
    session->message[0] = '\0';
    return nb_unload_plan(session, plan);
}

const char *nb_plan_name(const nb_session *session)
{
    return session && session->plan ? session->plan->name : NULL;
}

const char *nb_fallback_reason(const nb_session *session)
{
    return session && session->fallback_reason[0] ? session->fallback_reason : NULL;
}

unsigned nb_threads(const nb_session *session)
{
    if (!session || !session->plan)
        return 0;
    return session->fork_depth == nb_platform_get_fork_depth() ? session->threads : 1;
}
