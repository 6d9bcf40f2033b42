#include "pool.h"

#include "float_mode.h"
#include "platform.h"

/* Tens of microseconds: spinning from one stage to the next is cheaper than a wake-up. */
enum { SPIN_COUNT = 2048 };

/* A counter that one thread increments and one other waits for. */
typedef struct event {
    uint32_t count;
    uint32_t is_sleeping;
} event;

/* The caller writes the first cache line, and the worker the second. */
typedef struct nb_worker {
    _Alignas(64) event started;
    nb_task task; /* a NULL kernel stops the thread */
    uintptr_t thread;
    _Alignas(64) event finished;
    nb_status status;
} nb_worker;

_Static_assert(sizeof(nb_worker) == NB_WORKER_BYTES, "NB_WORKER_BYTES is out of date");

static void pause_cpu(void)
{
#ifdef __aarch64__
    __asm__ volatile("isb"); /* `yield` takes no time on Cortex-A cores */
#else
    __builtin_ia32_pause();
#endif
}

static void wait_for_event(event *event, uint32_t count)
{
    for (int spin = 0; spin < SPIN_COUNT; spin++) {
        if (__atomic_load_n(&event->count, __ATOMIC_ACQUIRE) == count)
            return;
        pause_cpu();
    }
    /* Both threads store and then load in one total order, so a wake-up cannot be lost. */
    __atomic_store_n(&event->is_sleeping, 1, __ATOMIC_SEQ_CST);
    while (__atomic_load_n(&event->count, __ATOMIC_SEQ_CST) != count)
        nb_platform_wait(&event->count, count - 1);
    __atomic_store_n(&event->is_sleeping, 0, __ATOMIC_RELAXED);
}

static void signal_event(event *event)
{
    __atomic_store_n(&event->count, event->count + 1, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&event->is_sleeping, __ATOMIC_SEQ_CST))
        nb_platform_wake(&event->count);
}

static void *run_worker(void *argument)
{
    nb_worker *worker = argument;
    nb_swap_float_mode(NB_IEEE_MODE);
    for (;;) {
        wait_for_event(&worker->started, worker->finished.count + 1);
        if (!worker->task.kernel)
            return NULL;
        worker->status = nb_run_task(&worker->task);
        signal_event(&worker->finished);
    }
}

void nb_pool_start(nb_session *session, unsigned threads)
{
    for (session->threads = 1; session->threads < threads; session->threads++) {
        nb_worker *worker = &session->workers[session->threads - 1];
        worker->started = worker->finished = (event){0, 0};
        if (!nb_platform_start(&worker->thread, run_worker, worker))
            break;
    }
}

void nb_pool_stop(nb_session *session)
{
    for (; session->threads > 1; session->threads--) {
        nb_worker *worker = &session->workers[session->threads - 2];
        worker->task.kernel = NULL;
        signal_event(&worker->started);
        nb_platform_join(worker->thread);
    }
}

nb_status nb_pool_run(nb_session *session, const nb_step *step)
{
    unsigned count = nb_task_count(session, step);
    nb_worker *workers = session->workers;
    for (unsigned i = 0; i + 1 < count; i++) {
        workers[i].task = nb_task_of(session, step, i + 1, count);
        signal_event(&workers[i].started);
    }
    nb_task caller_task = nb_task_of(session, step, 0, count);
    nb_status status = nb_run_task(&caller_task);
    for (unsigned i = 0; i + 1 < count; i++) {
        wait_for_event(&workers[i].finished, workers[i].started.count);
        if (status == NB_OK)
            status = workers[i].status;
    }
    return status;
}
