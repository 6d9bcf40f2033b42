/* A session's thread pool: the caller of nb_run, and the workers. `nbuild profile` compiles its
 * own pool against this header in older bundles too, so the names must stay compatible. */
#ifndef NBUILD_POOL_H
#define NBUILD_POOL_H

#include "nbuild_program.h"
#include "platform.h"

/* One thread's part of a step. */
typedef struct nb_task {
    nb_kernel *kernel;
    void *const *operands;
    void *scratch;
    size_t begin, end;
} nb_task;

static inline unsigned nb_task_count(const nb_session *session, const nb_step *step)
{
    return step->task_count < session->threads ? step->task_count : session->threads;
}

/* Returns task `index` of `count`. Tasks are even, contiguous ranges of the step's work items. */
static inline nb_task nb_task_of(const nb_session *session, const nb_step *step, size_t index,
                                 size_t count)
{
    unsigned char *scratch = session->bases[NB_BASE_ARENA] + step->scratch_offset;
    return (nb_task){step->kernel, session->operands, scratch + index * step->scratch_stride,
                     step->work * index / count, step->work * (index + 1) / count};
}

static inline nb_status nb_run_task(const nb_task *task)
{
    return task->kernel(task->operands, task->scratch, task->begin, task->end);
}

/* Workers do not survive fork, and POSIX does not let the child of a threaded process start any. */
static inline void nb_pool_forget_inherited_workers(nb_session *session)
{
    if (session->threads > 1 && session->fork_depth != nb_platform_get_fork_depth())
        session->threads = 1;
}

/* Sets session->threads to `threads`, or to fewer if the system cannot start that many. */
NB_HIDDEN void nb_pool_start(nb_session *session, unsigned threads);
NB_HIDDEN void nb_pool_stop(nb_session *session);

/* Runs a step as several tasks, at most one for each thread, and waits for them all. */
NB_HIDDEN nb_status nb_pool_run(nb_session *session, const nb_step *step);

#endif
