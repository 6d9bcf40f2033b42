#include "check.h"

#include <fenv.h>

#include "nbuild_cpu.h"

/* Adds the input to the state. A negative input fails, after the next state has been written. */
static nb_status accumulate(void *const *operands, void *scratch, size_t begin, size_t end)
{
    const int32_t *x = operands[0], *state = operands[1];
    int32_t *y = operands[2], *next = operands[3];
    (void)scratch;
    for (size_t i = begin; i < end; i++)
        y[i] = next[i] = state[i] + x[i];
    return x[0] < 0 ? NB_ERROR_INDEX : NB_OK;
}

static void set_up_accumulator(fixture *f)
{
    static const nb_address operands[] = {{INPUT, 0}, {STATE, 0}, {OUTPUT, 0}, {NEXT_STATE, 0}};
    static const nb_step step = {.kernel = accumulate, .work = LENGTH, .node = "Add total",
                                 .operand_count = 4, .operands = operands};
    static const nb_plan plan = {"toy", 0, NULL, 1, &step, 0};
    static const nb_state state = {{0, 512}, LENGTH * sizeof(int32_t)};
    set_up(f, &plan, 1);
    f->program.states = &state;
    f->program.state_count = 1;
}

static void test_open_rejects_invalid_arena_or_model(void)
{
    fixture f;
    set_up_accumulator(&f);
    nb_session *s = &f.session;
    CHECK(nb_open(NULL, &f.model, f.arena, ARENA_BYTES, NULL) == NB_ERROR_ARGUMENT);
    CHECK(nb_open(s, NULL, f.arena, ARENA_BYTES, NULL) == NB_ERROR_ARGUMENT);
    CHECK(nb_open(s, &f.model, NULL, ARENA_BYTES, NULL) == NB_ERROR_ARENA);
    CHECK(nb_open(s, &f.model, f.arena, ARENA_BYTES - 1, NULL) == NB_ERROR_ARENA);
    char expected[NB_MESSAGE_BYTES];
    sprintf(expected, "toy: arena_bytes is %d, smaller than the model's ARENA_BYTES of %d",
            ARENA_BYTES - 1, ARENA_BYTES);
    CHECK_TEXT(nb_message(s), expected);
    CHECK(nb_open(s, &f.model, (char *)f.arena + 32, ARENA_BYTES, NULL) == NB_ERROR_ARENA);
    CHECK(strstr(nb_message(s), "aligned"));
    f.program.cpu_features = 1u << 31 | NB_CPU_SVE2;
    CHECK(open_session(&f, (nb_options){0}) == NB_ERROR_CPU);
    CHECK(strstr(nb_message(s), "sve2") && strstr(nb_message(s), "--target aarch64"));
    f.model.abi_version++;
    CHECK(open_session(&f, (nb_options){0}) == NB_ERROR_ABI);

    CHECK(run_session(&f) == NB_ERROR_ARGUMENT && nb_reset(s) == NB_ERROR_ARGUMENT);
    CHECK(!nb_plan_name(s) && !nb_threads(s));
    tear_down(&f);
}

static void test_run_rejects_invalid_buffers_and_closed_session(void)
{
    fixture f;
    set_up_accumulator(&f);
    nb_session *s = &f.session;
    CHECK(nb_open(s, &f.model, f.arena, ARENA_BYTES, NULL) == NB_OK);
    CHECK(nb_run(s, NULL, (void *[]){f.output}) == NB_ERROR_ARGUMENT);
    CHECK(nb_message(s)[0] == 'x');
    CHECK(nb_run(s, (const void *[]){f.input}, (void *[]){(char *)f.output + 2}) ==
          NB_ERROR_ARGUMENT);
    CHECK(nb_message(s)[0] == 'y');
    CHECK(run_session(&f) == NB_OK && nb_close(s) == NB_OK && run_session(&f) == NB_ERROR_ARGUMENT);
    CHECK(nb_run(NULL, NULL, NULL) == NB_ERROR_ARGUMENT && nb_close(NULL) == NB_OK);
    tear_down(&f);
}

static int32_t run_accumulator(fixture *f, int32_t value, nb_status expected)
{
    for (size_t i = 0; i < LENGTH; i++)
        f->input[i] = value;
    CHECK(run_session(f) == expected);
    return f->output[LENGTH - 1];
}

static void test_state_survives_failure_until_reset(void)
{
    fixture f;
    set_up_accumulator(&f);
    CHECK(open_session(&f, (nb_options){0}) == NB_OK);
    CHECK(run_accumulator(&f, 3, NB_OK) == 3 && run_accumulator(&f, 4, NB_OK) == 7);
    run_accumulator(&f, -100, NB_ERROR_INDEX);
    CHECK_TEXT(nb_message(&f.session), "Add total: an index is out of range");
    CHECK(run_accumulator(&f, 1, NB_OK) == 8);
    CHECK(nb_reset(&f.session) == NB_OK && run_accumulator(&f, 5, NB_OK) == 5);
    tear_down(&f);
}

static nb_status count_up(void *const *operands, void *scratch, size_t begin, size_t end)
{
    (void)scratch, (void)begin, (void)end;
    *(bool *)operands[2] = ++*(int32_t *)operands[1] < *(const int32_t *)operands[0];
    return NB_OK;
}

static void test_jumps(void)
{
    const nb_step steps[] = {
        {.kernel = count_up, NB_OPERANDS({INPUT, 0}, {OUTPUT, 0}, {ARENA, 8})},
        {.kind = NB_STEP_JUMP, .target_step = 3, NB_OPERANDS({ARENA, 8})},
        {.kind = NB_STEP_JUMP, .target_step = 0},
    };
    fixture f;
    set_up(&f, &(nb_plan){"loop", 0, NULL, COUNT(steps), steps, 0}, 1);
    f.input[0] = 1000;
    CHECK(open_session(&f, (nb_options){0}) == NB_OK && run_session(&f) == NB_OK &&
          f.output[0] == 1000);
    tear_down(&f);
}

static nb_status probe_rounding_mode(void *const *operands, void *scratch, size_t begin, size_t end)
{
    volatile float one = 1, tiny = 0x1p-30f;
    (void)scratch, (void)end;
    ((int32_t *)operands[0])[begin] = one + tiny == one;
    return NB_OK;
}

static void test_rounding_mode_is_set_and_restored(void)
{
    const nb_step step = {
        .kernel = probe_rounding_mode, .work = 2, .task_count = 2, NB_OPERANDS({OUTPUT, 0})};
    fixture f;
    set_up(&f, &(nb_plan){"toy", 0, NULL, 1, &step, 0}, 1);
    fesetround(FE_UPWARD);
    CHECK(open_session(&f, (nb_options){0}) == NB_OK && run_session(&f) == NB_OK);
    CHECK(f.output[0] == 1 && f.output[1] == 1);
    probe_rounding_mode((void *[]){f.output}, NULL, 0, 1);
    CHECK(f.output[0] == 0);
    fesetround(FE_TONEAREST);
    tear_down(&f);
}

static void test_backend_lookup(void)
{
    const nb_backend fast = {.id = "fast"}, faster = {.id = "faster"};
    const nb_model model = {.backend_count = 2, .backends = (const nb_backend *[]){&faster, &fast}};
    CHECK(nb_default_backend(&model) == &faster && nb_find_backend(&model, "fast") == &fast);
    CHECK(!nb_find_backend(&model, "fas") && !nb_find_backend(&model, ""));
    CHECK(nb_nth_backend(&model, 1) == &fast && !nb_backend_id(nb_nth_backend(&model, 2)));
}

static void test_long_message_is_truncated(void)
{
    char text[3 * NB_MESSAGE_BYTES] = {0};
    nb_session session;
    nb_fail(&session, NB_ERROR_BACKEND, memset(text, 'a', sizeof text - 1), text);
    CHECK(strlen(nb_message(&session)) == NB_MESSAGE_BYTES - 1);
}

int main(void)
{
    test_open_rejects_invalid_arena_or_model();
    test_run_rejects_invalid_buffers_and_closed_session();
    test_state_survives_failure_until_reset();
    test_jumps();
    test_rounding_mode_is_set_and_restored();
    test_backend_lookup();
    test_long_message_is_truncated();
    return 0;
}
