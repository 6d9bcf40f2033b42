#include "check.h"

/* Each hook logs its backend's id and a letter: uppercase for setup, lowercase for teardown. */
static _Thread_local char call_log[256];
static const char *failing_calls = ""; /* the entries that fail */
static int live_contexts;         /* of backend a, whose lock guards it */

static nb_status log_call(const char *id, char letter, nb_session *session)
{
    char entry[] = {id[0], letter, ' ', 0};
    strcat(call_log, entry);
    entry[2] = 0;
    return strstr(failing_calls, entry) ? nb_fail(session, NB_ERROR_BACKEND, entry, NULL) : NB_OK;
}

#define HOOK(name, letter)                                                                         \
    static nb_status name(nb_binding *binding)                                                     \
    {                                                                                              \
        return log_call(binding->share->backend->id, letter, binding->session);                    \
    }
HOOK(before_load, 'B')
HOOK(after_load, 'A')
HOOK(before_unload, 'a')
HOOK(after_unload, 'b')
HOOK(finish, 'F')

static nb_status find_device(nb_binding *binding, uintptr_t *device)
{
    *device = binding->options->device ? (uintptr_t)atoi(binding->options->device) : 0;
    return NB_OK;
}

static nb_status create_context(nb_binding *binding)
{
    const char *id = binding->share->backend->id;
    nb_status status = log_call(id, 'C', binding->session);
    binding->context->state = (void *)id;
    if (status == NB_OK && id[0] == 'a')
        live_contexts++;
    return status;
}

static void destroy_context(nb_context *context)
{
    const char *id = context->state;
    log_call(id, 'c', NULL);
    if (id[0] == 'a')
        live_contexts--;
}

static nb_status run_step(nb_binding *binding, const nb_step *step)
{
    (void)step;
    return log_call(binding->share->backend->id, 'R', binding->session);
}

#define BACKEND(name)                                                                              \
    static nb_contexts name##_contexts;                                                            \
    static const nb_backend name = {.id = #name,                                                   \
                                    .contexts = &name##_contexts,                                  \
                                    .find_device = find_device,                                    \
                                    .create_context = create_context,                              \
                                    .destroy_context = destroy_context,                            \
                                    .before_load = before_load,                                    \
                                    .after_load = after_load,                                      \
                                    .before_unload = before_unload,                                \
                                    .after_unload = after_unload,                                  \
                                    .run = run_step,                                               \
                                    .finish = finish};
BACKEND(a)
BACKEND(z)

static const nb_share shares[] = {{.backend = &a}, {.backend = &z}};
static const nb_step steps[] = {{.kind = NB_STEP_DEVICE, .share = 1, .node = "first"},
                                {.kind = NB_STEP_DEVICE, .share = 0, .node = "second"}};
static const nb_plan plans[] = {{"a,z", 2, shares, 2, steps, 0}, {"z", 1, shares + 1, 0, NULL, 0}};
static const nb_options one_thread = {.threads = 1};

#define CHECK_CALL_LOG(expected)                                                                   \
    do {                                                                                           \
        CHECK_TEXT(call_log, expected);                                                            \
        call_log[0] = 0;                                                                           \
    } while (0)

static void test_failed_open_undoes_earlier_hooks(void)
{
    static const char *const cases[][2] = {
        {"aC", "aC "},
        {"zC", "aC zC ac "},
        {"aB", "aC zC aB zc ac "},
        {"zB", "aC zC aB zB ab zc ac "},
        {"aA", "aC zC aB zB aA zb ab zc ac "},
        {"zA", "aC zC aB zB aA zA aa zb ab zc ac "},
        {"zA aa zb", "aC zC aB zB aA zA aa zb ab zc ac "},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        fixture f;
        set_up(&f, plans, 1);
        failing_calls = cases[i][0];
        CHECK(open_session(&f, one_thread) == NB_ERROR_BACKEND);
        CHECK(!strncmp(nb_message(&f.session), failing_calls, 2));
        tear_down(&f);
        CHECK_CALL_LOG(cases[i][1]);
    }
}

static void test_close_continues_after_failure(void)
{
    fixture f;
    set_up(&f, plans, 1);
    failing_calls = "aa zb";
    CHECK(open_session(&f, one_thread) == NB_OK && nb_close(&f.session) == NB_ERROR_BACKEND);
    CHECK_TEXT(nb_message(&f.session), "aa");
    tear_down(&f);
    CHECK_CALL_LOG("aC zC aB zB aA zA za aa zb ab zc ac ");
}

static void test_failed_step_still_finishes_every_backend(void)
{
    fixture f;
    set_up(&f, plans, 1);
    failing_calls = "zR";
    CHECK(open_session(&f, one_thread) == NB_OK);
    call_log[0] = 0;
    CHECK(run_session(&f) == NB_ERROR_BACKEND);
    CHECK_CALL_LOG("zR aF zF ");
    failing_calls = "";
    CHECK(run_session(&f) == NB_OK);
    CHECK_CALL_LOG("zR aR aF zF ");
    tear_down(&f);
    call_log[0] = 0;
}

static void test_failed_open_falls_back_to_next_plan(void)
{
    fixture f;
    set_up(&f, plans, 2);
    failing_calls = "aB";
    CHECK(open_session(&f, one_thread) == NB_OK);
    CHECK_TEXT(nb_plan_name(&f.session), "z");
    CHECK_TEXT(nb_fallback_reason(&f.session), "aB");
    CHECK_TEXT(nb_message(&f.session), "");
    tear_down(&f);
    CHECK_CALL_LOG("aC zC aB zc ac zC zB zA za zb zc ");
}

static void test_failed_run_repeats_on_the_next_plan(void)
{
    fixture f;
    set_up(&f, plans, 2);
    failing_calls = "aR";
    CHECK(open_session(&f, one_thread) == NB_OK && run_session(&f) == NB_OK);
    CHECK_TEXT(nb_plan_name(&f.session), "z");
    CHECK_TEXT(nb_fallback_reason(&f.session), "aR");
    CHECK_TEXT(nb_message(&f.session), "");
    tear_down(&f);
    CHECK(live_contexts == 0);
    call_log[0] = 0;
}

static void test_sessions_share_one_context_per_device(void)
{
    static const char *const devices[] = {"7", "7", "1", "2", "3", "4"};
    static const int live_counts[] = {1, 1, 2, 3, 4, 4};
    fixture f[COUNT(devices)];
    failing_calls = "";
    for (size_t i = 0; i < COUNT(f); i++) {
        set_up(&f[i], plans, 1);
        nb_status status = open_session(&f[i], (nb_options){.threads = 1, .device = devices[i]});
        CHECK(status == (i <= NB_MAX_DEVICES ? NB_OK : NB_ERROR_BACKEND));
        CHECK(live_contexts == live_counts[i]);
    }
    for (size_t i = COUNT(f); i--; call_log[0] = 0) {
        CHECK(live_contexts == live_counts[i]);
        tear_down(&f[i]);
    }
    CHECK(live_contexts == 0);
}

static void *open_and_close(void *unused)
{
    for (int i = 0; i < 500; i++, call_log[0] = 0) {
        fixture f;
        set_up(&f, plans, 1);
        CHECK(open_session(&f, one_thread) == NB_OK);
        tear_down(&f);
    }
    return unused;
}

int main(void)
{
    test_failed_open_undoes_earlier_hooks();
    test_close_continues_after_failure();
    test_failed_step_still_finishes_every_backend();
    test_failed_open_falls_back_to_next_plan();
    test_failed_run_repeats_on_the_next_plan();
    test_sessions_share_one_context_per_device();
    run_on_threads(open_and_close);
    CHECK(live_contexts == 0);
    return 0;
}
