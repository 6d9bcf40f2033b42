/* Sessions in the child of a fork. */
#include "check.h"

#include <sys/wait.h>
#include <unistd.h>

enum { TIMEOUT_SECONDS = 60 };

static nb_status increment(void *const *operands, void *scratch, size_t begin, size_t end)
{
    (void)scratch;
    for (size_t i = begin; i < end; i++)
        ((int32_t *)operands[0])[i]++;
    return NB_OK;
}

static int hook_call_count;

static nb_status count_hook_call(nb_binding *binding)
{
    (void)binding;
    hook_call_count++;
    return NB_OK;
}

static nb_contexts contexts;
static const nb_backend device = {.id = "device", .contexts = &contexts,
                                  .after_load = count_hook_call, .before_unload = count_hook_call,
                                  .finish = count_hook_call};
static const nb_share device_share = {.backend = &device};
static const nb_address output = {OUTPUT, 0};
static const nb_step step = {.kernel = increment, .work = LENGTH, .task_count = THREADS,
                             .operand_count = 1, .operands = &output};
static const nb_plan plans[] = {{"device", 1, &device_share, 1, &step, 0}, {"cpu", 0, NULL, 1, &step, 0}};

static void check_in_child(void (*check)(fixture *), fixture *f)
{
    const pid_t child = fork();
    if (child == 0) {
        alarm(TIMEOUT_SECONDS);
        hook_call_count = 0;
        check(f);
        CHECK(nb_close(&f->session) == NB_OK && hook_call_count == 0);
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void check_close_only(fixture *f)
{
    CHECK(nb_threads(&f->session) == 1);
}

static void check_run_on_cpu(fixture *f)
{
    const int32_t expected = f->output[0] + 1;
    CHECK(run_session(f) == NB_OK);
    CHECK_TEXT(nb_plan_name(&f->session), "cpu");
    for (size_t i = 0; i < LENGTH; i++)
        CHECK(f->output[i] == expected);
}

static void check_fallback(fixture *f)
{
    check_run_on_cpu(f);
    CHECK(strstr(nb_fallback_reason(&f->session), "before fork"));
    CHECK(nb_close(&f->session) == NB_OK && open_session(f, (nb_options){.threads = 1}) == NB_OK);
    check_run_on_cpu(f);
}

static void check_error(fixture *f)
{
    CHECK(run_session(f) == NB_ERROR_UNAVAILABLE && run_session(f) == NB_ERROR_UNAVAILABLE);
    CHECK(strstr(nb_message(&f->session), "before fork"));
    CHECK(nb_close(&f->session) == NB_OK);
    CHECK(open_session(f, (nb_options){0}) == NB_ERROR_UNAVAILABLE);
}

static void test_fork(const nb_plan *first_plan, size_t plan_count, void (*check)(fixture *))
{
    fixture f;
    set_up(&f, first_plan, plan_count);
    CHECK(open_session(&f, (nb_options){0}) == NB_OK && run_session(&f) == NB_OK);
    check_in_child(check, &f);
    CHECK(run_session(&f) == NB_OK && f.output[LENGTH - 1] == 2 &&
          nb_threads(&f.session) == THREADS);
    CHECK_TEXT(nb_plan_name(&f.session), first_plan->name);
    tear_down(&f);
}

int main(void)
{
    test_fork(plans + 1, 1, check_close_only);
    test_fork(plans + 1, 1, check_run_on_cpu);
    test_fork(plans, 2, check_fallback);
    test_fork(plans, 1, check_error);
    return 0;
}
