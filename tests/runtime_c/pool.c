#include "check.h"

#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Counts the visits to each item through `scratch`, so that shared scratch would be a data race. */
static nb_status count_visits(void *const *operands, void *scratch, size_t begin, size_t end)
{
    const int32_t *x = operands[0];
    int32_t *y = operands[1];
    nb_status status = NB_OK;
    for (size_t i = begin; i < end; i++) {
        *(volatile int32_t *)scratch = y[i] + 1;
        y[i] = *(volatile int32_t *)scratch;
        status = x[i] ? NB_ERROR_INDEX : status;
    }
    return status;
}

static nb_step make_step(nb_kernel *kernel, size_t work, unsigned task_count)
{
    static const nb_address operands[] = {{INPUT, 0}, {OUTPUT, 0}};
    return (nb_step){.kernel = kernel,
                     .work = work,
                     .task_count = (uint16_t)task_count,
                     .node = "node",
                     .scratch_stride = 64,
                     .operand_count = 2,
                     .operands = operands};
}

static void test_each_item_runs_once(unsigned threads)
{
    nb_step steps[LENGTH];
    for (unsigned i = 0; i < LENGTH; i++)
        steps[i] = make_step(count_visits, i + 1, i % THREADS + 1);
    fixture f;
    set_up(&f, &(nb_plan){"toy", 0, NULL, LENGTH, steps, 0}, 1);
    CHECK(open_session(&f, (nb_options){.threads = threads}) == NB_OK);
    CHECK(nb_threads(&f.session) == (threads && threads < THREADS ? threads : THREADS));
    for (int32_t runs = 1; runs <= 4; runs++) {
        CHECK(run_session(&f) == NB_OK);
        for (int32_t i = 0; i < LENGTH; i++)
            CHECK(f.output[i] == runs * (LENGTH - i));
        usleep(runs % 2 * 2000); /* the next run then finds the workers asleep */
    }
    tear_down(&f);
}

static void test_failure_of_any_task_is_reported(void)
{
    const nb_step step = make_step(count_visits, LENGTH, THREADS);
    fixture f;
    set_up(&f, &(nb_plan){"toy", 0, NULL, 1, &step, 0}, 1);
    CHECK(open_session(&f, (nb_options){0}) == NB_OK);
    for (size_t i = 0; i < LENGTH; i += 5) {
        f.input[i] = 1;
        CHECK(run_session(&f) == NB_ERROR_INDEX);
        f.input[i] = 0;
        CHECK(run_session(&f) == NB_OK);
    }
    tear_down(&f);
}

static nb_status record_thread(void *const *operands, void *scratch, size_t begin, size_t end)
{
    int32_t *y = operands[1];
    sigset_t mask;
    (void)scratch, (void)end;
    pthread_sigmask(SIG_SETMASK, NULL, &mask);
    y[begin] = (int32_t)syscall(SYS_gettid);
    y[THREADS + begin] = sigismember(&mask, SIGINT);
    return NB_OK;
}

/* Returns the state letter of proc(5), or 0 if the thread has exited. */
static char get_thread_state(int32_t thread)
{
    char path[64], state = 0;
    snprintf(path, sizeof path, "/proc/self/task/%d/stat", thread);
    FILE *file = fopen(path, "r");
    if (file && fscanf(file, "%*d (%*[^)]) %c", &state) != 1)
        state = 0;
    if (file)
        fclose(file);
    return state;
}

static bool wait_for_thread_state(char state, int32_t thread)
{
    for (int attempt = 0; attempt < 3000 && get_thread_state(thread) != state; attempt++)
        usleep(10000);
    return get_thread_state(thread) == state;
}

static void test_workers_block_signals_sleep_and_exit(void)
{
    const nb_step step = make_step(record_thread, THREADS, THREADS);
    fixture f;
    set_up(&f, &(nb_plan){"toy", 0, NULL, 1, &step, 0}, 1);
    CHECK(open_session(&f, (nb_options){0}) == NB_OK && run_session(&f) == NB_OK);
    CHECK(f.output[0] == syscall(SYS_gettid) && !f.output[THREADS]);
    for (size_t i = 1; i < THREADS; i++)
        CHECK(f.output[i] != f.output[i - 1] && f.output[THREADS + i] &&
              wait_for_thread_state('S', f.output[i]));
    tear_down(&f);
    for (size_t i = 1; i < THREADS; i++)
        CHECK(wait_for_thread_state(0, f.output[i]));
}

static void *run_own_session(void *unused)
{
    test_each_item_runs_once(2);
    return unused;
}

int main(void)
{
    for (unsigned threads = 0; threads <= THREADS + 1; threads++)
        test_each_item_runs_once(threads);
    test_failure_of_any_task_is_reported();
    test_workers_block_signals_sleep_and_exit();
    run_on_threads(run_own_session);
    return 0;
}
