/* The observer for QEMU: it emits a marker for the plugin at the start of each region. */
#include "observer.h"
#include "pool.h"

/* Covers every offset of a marker: one page for NB_REGION_NONE, then one byte per region. */
NB_HIDDEN _Alignas(4096) unsigned char nb_marker_area[4096 + (1 << 20)];

/* Only the CPU can be modelled, and a model's last plan is the one that needs no device. */
nb_status nb_observed_open(nb_session *session, const nb_model *model, void *arena,
                           size_t arena_bytes, const nb_options *options)
{
    static nb_program program;
    static nb_model cpu_model;
    program = *model->program;
    program.plans += program.plan_count - 1;
    program.plan_count = 1;
    cpu_model = *model;
    cpu_model.program = &program;

    nb_enter_region(NB_REGION_OPEN, 0);
    nb_status status = nb_open(session, &cpu_model, arena, arena_bytes, options);
    nb_enter_region(NB_REGION_NONE, 0);
    return status;
}

nb_status nb_observed_run(nb_session *session, const void *const *inputs, void *const *outputs)
{
    nb_enter_region(NB_REGION_BINDING, 0);
    nb_status status = nb_run(session, inputs, outputs);
    nb_enter_region(NB_REGION_NONE, 0);
    return status;
}

/* Replaces the thread pool: tasks run sequentially, so that all counts are deterministic. */
void nb_pool_start(nb_session *session, unsigned threads)
{
    session->threads = threads;
}

void nb_pool_stop(nb_session *session)
{
    session->threads = 1;
}

nb_status nb_pool_run(nb_session *session, const nb_step *step)
{
    unsigned task_count = nb_task_count(session, step);
    nb_status status = NB_OK;
    for (unsigned i = 0; i < task_count && status == NB_OK; i++) {
        if (i > 0)
            nb_enter_region(NB_REGION_FIRST_STEP + (step - session->plan->steps), i);
        nb_task task = nb_task_of(session, step, i, task_count);
        status = nb_run_task(&task);
    }
    return status;
}
