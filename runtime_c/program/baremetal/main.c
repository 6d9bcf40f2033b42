/* The entry point of a bare-metal image. It runs the self-test, unless the host supplies inputs. */
#include "console.h"
#include "host.h"
#include "selftest.h"
#include "stream.h"

/* `nbuild run` writes the request: a 64-bit run count, and then the inputs of each run. The
 * reply has the outputs of each run. stream.h has the format of both. The 64-bit seed is optional. */
static const char REQUEST_PATH[] = "nbuild.in", REPLY_PATH[] = "nbuild.out";
static const char SEED_PATH[] = "nbuild.seed";

/* The generated part of the program defines them. */
extern unsigned char nb_arena[];
extern void *const nb_inputs[], *const nb_outputs[];

static nb_session session;
static long request_file, reply_file;

static void check_condition(bool condition, const char *message)
{
    if (!condition) {
        nb_print("FAIL: ");
        nb_print(message);
        nb_print("\n");
        nb_exit(1);
    }
}

static uint64_t get_microseconds(void)
{
    uint64_t ticks, hz;
    __asm__ volatile("isb\n mrs %0, cntvct_el0\n mrs %1, cntfrq_el0" : "=r"(ticks), "=r"(hz));
    return hz ? ticks / hz * 1000000 + ticks % hz * 1000000 / hz : 0;
}

static void run_model(const void *const *inputs)
{
    check_condition(nb_run(&session, inputs, nb_outputs) == NB_OK, nb_message(&session));
}

static bool read_request(void *data, size_t bytes)
{
    check_condition(nb_host_read(request_file, data, bytes), "the request is truncated");
    return true;
}

static bool write_reply(const void *data, size_t bytes)
{
    return nb_host_write(reply_file, data, bytes);
}

static uint64_t read_seed(void)
{
    uint64_t seed = 0;
    long file = nb_host_open(SEED_PATH, false);
    check_condition(file < 0 || nb_host_read(file, &seed, sizeof seed), "the seed is truncated");
    return seed;
}

static void serve_request(void)
{
    uint64_t run_count;
    reply_file = nb_host_open(REPLY_PATH, true);
    check_condition(reply_file >= 0, "cannot use the host's files");
    read_request(&run_count, sizeof run_count);
    while (run_count--) {
        check_condition(nb_read_inputs(&session, nb_inputs, read_request), nb_message(&session));
        run_model((const void *const *)nb_inputs);
        check_condition(nb_write_outputs(&session, nb_outputs, write_reply),
                        "cannot write the outputs");
    }
}

static bool run_selftest(void)
{
    bool has_test = nb_this_bundle.selftest;
    if (has_test)
        check_condition(nb_fill_selftest_inputs(&session, nb_inputs) == NB_OK,
                        nb_message(&session));
    uint64_t start = get_microseconds();
    run_model((const void *const *)nb_inputs);
    uint64_t elapsed = get_microseconds() - start;
    bool passed = has_test && nb_check_selftest(&session, nb_outputs, nb_print);
    nb_print(passed ? "PASS" : has_test ? "FAIL" : "This bundle has no self-test. It ran on zeros");
    nb_print(" in ");
    nb_print_number(elapsed / 1000, 10, 1);
    nb_print(".");
    nb_print_number(elapsed % 1000, 10, 3);
    nb_print(" ms on ");
    nb_print(nb_plan_name(&session));
    nb_print("\n");
    return passed;
}

_Noreturn void nb_main(void)
{
    const nb_model *model = nb_this_bundle.model;
    nb_open_console();
    request_file = nb_host_open(REQUEST_PATH, false);
    const nb_options options = {.seed = request_file < 0 ? 0 : read_seed()};
    check_condition(nb_open(&session, model, nb_arena, model->arena_bytes, &options) == NB_OK,
                    nb_message(&session));
    if (request_file < 0)
        nb_exit(!run_selftest());
    serve_request();
    nb_exit(0);
}
