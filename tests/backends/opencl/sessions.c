/* Sessions of y[i] = 2 * x[indices[i]] + z[i] on the device.
 *
 *     sessions SCENARIO [CACHE_DIR] */
#define _GNU_SOURCE
#include <pthread.h>

#include "net.h"
#include "spy.h"

enum { ROWS = 6, COLUMNS = 8, CYCLES = 200 };

#define CHECK(condition)                                                                           \
    if (!(condition))                                                                              \
    fprintf(stderr, "line %d: %s, after %s\n", __LINE__, #condition, failed_call ?: "no failure"), \
        exit(1)

typedef struct client {
    _Alignas(64) unsigned char arena[NET_ARENA_BYTES];
    nb_session session;
} client;

static nb_options options;
static client first, second;

static nb_status open_session(client *caller, const nb_model *model)
{
    return nb_open(&caller->session, model, caller->arena, sizeof caller->arena, &options);
}

/* Checks the output of a successful run. */
static nb_status run_with_index(client *caller, int seed, int64_t last_index)
{
    float x[ROWS][COLUMNS], z[ROWS][COLUMNS], y[ROWS][COLUMNS];
    int64_t indices[ROWS];
    for (int i = 0; i < ROWS; i++) {
        indices[i] = i < ROWS - 1 ? (i + seed) % ROWS : last_index;
        for (int j = 0; j < COLUMNS; j++)
            x[i][j] = (float)(seed + i * j), z[i][j] = (float)(i - j);
    }
    nb_status status = nb_run(&caller->session, (const void *[]){x, indices, z}, (void *[]){y});
    for (int i = 0; i < ROWS && status == NB_OK; i++) {
        for (int j = 0; j < COLUMNS; j++)
            CHECK(y[i][j] == 2 * x[indices[i]][j] + z[i][j]);
    }
    return status;
}

static nb_status run_and_check(client *caller, int seed)
{
    return run_with_index(caller, seed, 0);
}

static void test_single_session(void)
{
    CHECK(!open_session(&first, &net_model) && !run_and_check(&first, 1) &&
          !nb_close(&first.session));
    puts(call_counts[CALL_CreateProgramWithSource] ? "compiled" : "cached");
}

static void test_overlapping_sessions(void)
{
    for (int cycle = 0; cycle < CYCLES; cycle++) {
        client *closed_first = cycle % 2 ? &first : &second,
               *closed_last = cycle % 2 ? &second : &first;
        CHECK(!open_session(&first, &net_model) && !run_and_check(&first, cycle));
        const long buffers = call_counts[CALL_CreateBuffer];
        CHECK(!open_session(&second, &net_model));
        CHECK(call_counts[CALL_CreateBuffer] == buffers + 2); /* memory and failed_step */
        CHECK(!run_and_check(&second, cycle + 1) && !run_and_check(&first, cycle + 2));
        CHECK(!nb_close(&closed_first->session) && !run_and_check(closed_last, cycle + 3) &&
              !nb_close(&closed_last->session));
        CHECK(live_objects == 0 && live_blocks == 0);
    }
    CHECK(call_counts[CALL_CreateContext] == CYCLES && call_counts[CALL_BuildProgram] == CYCLES);
}

static void *open_run_close_repeatedly(void *caller)
{
    for (int cycle = 0; cycle < 20; cycle++) {
        CHECK(!open_session(caller, &net_model));
        for (int seed = 0; seed < 5; seed++)
            CHECK(!run_and_check(caller, seed + 100 * (caller == &first)));
        CHECK(!nb_close(&((client *)caller)->session));
    }
    return NULL;
}

static void test_concurrent_sessions(void)
{
    pthread_t other;
    CHECK(!pthread_create(&other, NULL, open_run_close_repeatedly, &first));
    open_run_close_repeatedly(&second);
    CHECK(!pthread_join(other, NULL));
}

static void test_out_of_range_index(void)
{
    CHECK(!open_session(&first, &net_model) && !open_session(&second, &net_model));
    for (int64_t index = -ROWS - 1; index <= ROWS; index += 2 * ROWS + 1) {
        CHECK(run_with_index(&first, 0, index) == NB_ERROR_INDEX);
        puts(nb_message(&first.session));
        CHECK(!run_and_check(&second, 1) && !run_and_check(&first, 2));
    }
    CHECK(!nb_close(&first.session) && !nb_close(&second.session));
}

static void count_waits(void)
{
    CHECK(!open_session(&first, &net_model));
    wait_count = 0;
    CHECK(!run_and_check(&first, 0));
    printf("%ld\n", wait_count);
    CHECK(!nb_close(&first.session));
}

/* Injects a failure into each call from open to close in turn, and prints the outcome. */
static void fail_each_call(const nb_model *model, client *other_client)
{
    const long objects = live_objects, blocks = live_blocks;
    for (long call_number = 1; call_number == 1 || failed_call; call_number++) {
        failed_call = NULL, calls_until_failure = call_number;
        nb_session *session = &second.session;
        const char *phase = "open";
        nb_status status = open_session(&second, model);
        if (status == NB_OK && (phase = "run", status = run_and_check(&second, 3)) == NB_OK)
            phase = "close", status = nb_close(session);
        calls_until_failure = 0;
        if (failed_call)
            printf("%s\t%s\t%d\t%s\n", phase, failed_call, status, nb_message(session));
        if (!strcmp(phase, "run"))
            CHECK(!run_and_check(&second, 4));
        CHECK(!nb_close(session));
        CHECK(live_objects == objects && live_blocks == blocks);
        CHECK(!other_client || !run_and_check(other_client, 5));
    }
}

static void test_injected_failures(void)
{
    /* To the backend this is another model, with a program and weights of its own. */
    nb_share share = net_model.program->plans[0].shares[0];
    nb_plan plan = net_model.program->plans[0];
    nb_program program = *net_model.program;
    nb_model other = net_model;
    plan.shares = &share, program.plans = &plan, other.program = &program;

    test_single_session();
    fail_each_call(&net_model, NULL);
    CHECK(!open_session(&first, &net_model));
    fail_each_call(&net_model, &first);
    options.cache_dir = NULL;
    fail_each_call(&other, &first);
    CHECK(!nb_close(&first.session));
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } scenarios[] = {{"once", test_single_session},
                     {"cycles", test_overlapping_sessions},
                     {"threads", test_concurrent_sessions},
                     {"bad_index", test_out_of_range_index},
                     {"waits", count_waits},
                     {"failures", test_injected_failures}};
    options.cache_dir = argc > 2 ? argv[2] : NULL;
    for (size_t i = 0; i < sizeof scenarios / sizeof *scenarios; i++) {
        if (!strcmp(argv[1], scenarios[i].name))
            scenarios[i].run();
    }
    CHECK(call_counts[CALL_CreateContext] && live_objects == 0 && live_blocks == 0);
    return 0;
}
