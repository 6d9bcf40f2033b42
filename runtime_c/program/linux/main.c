/* A bundle's program: it runs the model on .npy files, tests it, or times it. */
#define _GNU_SOURCE
#include <errno.h>
#include <getopt.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

#include "npy.h"
#include "pipe.h"
#include "selftest.h"
#include "stream.h"

enum { EXIT_FAILED = 1, EXIT_USAGE = 2 };
enum { MAX_COUNT = 1000000, BENCH_MIN_RUNS = 5, BENCH_MAX_RUNS = 10000 };
static const double BENCH_SECONDS = 2;

static const char usage[] =
    "Usage: %s [OPTIONS] INPUT.npy... OUTPUT.npy...\n"
    "Runs the model. Give a file for each input, then for each output, as --info lists them.\n"
    "An input's shape is that of its file.\n"
    "\n"
    "  --info           list the inputs and outputs\n"
    "  --selftest       check the outputs for a stored input, and the weights' checksum\n"
    "  --bench          time the model, on the input files if there are any\n"
    "  --runs N         with --bench: time N runs (default: as many as fit in 2 seconds)\n"
    "  --frames N       run N times in one session; each file has an extra first axis of N\n"
    "  --pipe           serve a Python session on standard input and output\n"
    "  --threads N      use at most N threads\n"
    "  --seed N         the seed of the model's random operators (default: 0)\n"
    "  --device TEXT    the device that a GPU backend uses\n"
    "  --cache-dir DIR  where a GPU backend caches compiled programs\n";

static const nb_model *model;
static nb_session session;
static size_t frame_count; /* 0 if the files have no frame axis */
static void **inputs, **outputs;

/* The shape of a file's array: the frame count, and then the shape of each frame. */
typedef struct file_shape {
    size_t extents[NB_NPY_MAX_RANK + 1];
} file_shape;

__attribute__((format(printf, 2, 3))) static _Noreturn void
exit_with_error(int exit_status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "%s: ", model->name);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    exit(exit_status);
}

static void check_status(nb_status status)
{
    if (status != NB_OK)
        exit_with_error(EXIT_FAILED, "%s", nb_message(&session));
}

/* nb_open or any nb_run may switch to the next plan. */
static void report_fallback(void)
{
    static bool is_reported;
    if (is_reported || !nb_fallback_reason(&session) || !nb_plan_name(&session))
        return;
    fprintf(stderr, "%s: falling back to %s: %s\n", model->name, nb_plan_name(&session),
            nb_fallback_reason(&session));
    is_reported = true;
}

static nb_status run_model(void)
{
    nb_status status = nb_run(&session, (const void *const *)inputs, outputs);
    report_fallback();
    return status;
}

static void *allocate_bytes(size_t bytes)
{
    void *memory;
    if (posix_memalign(&memory, NB_ARENA_ALIGNMENT, bytes + 1))
        exit_with_error(EXIT_FAILED, "there is not enough memory for %zu bytes", bytes);
    return memory;
}

static void **allocate_buffers(const nb_tensor *tensors, size_t count)
{
    void **buffers = allocate_bytes(count * sizeof *buffers);
    for (size_t i = 0; i < count; i++)
        buffers[i] = allocate_bytes(tensors[i].bytes * (frame_count ? frame_count : 1));
    return buffers;
}

/* Reads or writes a tensor's file, which holds all its frames. */
static void transfer_tensor(const char *path, nb_tensor tensor, file_shape *shape, void *data,
                            bool is_write)
{
    file_shape low = {{frame_count}}, high = low;
    size_t *extents = shape->extents + !frame_count;
    if (frame_count) {
        for (size_t axis = 0; axis < tensor.rank; axis++) {
            low.extents[axis + 1] = tensor.min_shape[axis];
            high.extents[axis + 1] = tensor.shape[axis];
        }
        tensor.min_shape = low.extents, tensor.shape = high.extents, tensor.rank++;
        extents[0] = frame_count;
    }
    FILE *file = fopen(path, is_write ? "wb" : "rb");
    if (!file)
        exit_with_error(EXIT_FAILED, "%s: %s", path, strerror(errno));
    const char *error = (is_write ? nb_npy_write(file, &tensor, extents, data)
                                  : nb_npy_read(file, &tensor, extents, data));
    if (fclose(file) && !error)
        error = strerror(errno);
    char text[NB_NPY_TEXT_BYTES];
    if (error)
        exit_with_error(EXIT_FAILED, "%s: %s. The %s %s is %s of shape %s.", path, error,
                        is_write ? "output" : "input", tensor.name, nb_type_name(tensor.type),
                        nb_npy_format_shape(text, tensor.rank, tensor.min_shape, tensor.shape));
}

static file_shape *allocate_shapes(const nb_tensor *tensors, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (tensors[i].rank + !!frame_count > NB_NPY_MAX_RANK)
            exit_with_error(EXIT_FAILED, "%s has more axes than a .npy file can hold",
                            tensors[i].name);
    return memset(allocate_bytes(count * sizeof(file_shape)), 0, count * sizeof(file_shape));
}

/* Reads the inputs, sets their shapes, and returns those for the caller to free. */
static file_shape *read_inputs(char **paths)
{
    file_shape *shapes = allocate_shapes(model->inputs, model->input_count);
    for (size_t i = 0; i < model->input_count; i++) {
        transfer_tensor(paths[i], model->inputs[i], &shapes[i], inputs[i], false);
        check_status(nb_set_input_shape(&session, i, shapes[i].extents + 1));
    }
    return shapes;
}

static void fill_default_inputs(void)
{
    if (nb_this_bundle.selftest)
        check_status(nb_fill_selftest_inputs(&session, inputs));
    else
        for (size_t i = 0; i < model->input_count; i++)
            memset(inputs[i], 0, model->inputs[i].bytes);
}

static void get_frame_pointers(void **pointers, void **buffers, const nb_tensor *tensors,
                               const file_shape *shapes, size_t count, size_t frame)
{
    for (size_t i = 0; i < count; i++)
        pointers[i] =
            (char *)buffers[i] + frame * nb_count_bytes(&tensors[i], shapes[i].extents + 1);
}

static void record_output_shapes(file_shape *shapes, size_t frame)
{
    for (size_t i = 0; i < model->output_count; i++) {
        const size_t *shape = nb_get_output_shape(&session, i);
        for (size_t axis = 0; axis < model->outputs[i].rank; axis++) {
            size_t *extent = &shapes[i].extents[axis + 1];
            if (frame && *extent != shape[axis])
                exit_with_error(EXIT_FAILED,
                                "axis %zu of the output %s is %zu in frame 0 and %zu in frame %zu, "
                                "which one file cannot hold: use `nbuild run` or the library",
                                axis, model->outputs[i].name, *extent, shape[axis], frame);
            *extent = shape[axis];
        }
    }
}

static void refuse_to_overwrite_inputs(char **paths)
{
    struct stat input, output;
    for (size_t out = model->input_count; out < model->input_count + model->output_count; out++)
        for (size_t in = 0; in < model->input_count; in++)
            if (!stat(paths[out], &output) && !stat(paths[in], &input) && S_ISREG(input.st_mode) &&
                input.st_dev == output.st_dev && input.st_ino == output.st_ino)
                exit_with_error(EXIT_USAGE, "%s is also an input: name another file for the output",
                                paths[out]);
}

static void run_files(char **paths)
{
    refuse_to_overwrite_inputs(paths);
    file_shape *input_shapes = read_inputs(paths);
    file_shape *output_shapes = allocate_shapes(model->outputs, model->output_count);
    void **in = allocate_bytes((model->input_count + model->output_count) * sizeof *in);
    void **out = in + model->input_count;
    for (size_t frame = 0; frame == 0 || frame < frame_count; frame++) {
        get_frame_pointers(in, inputs, model->inputs, input_shapes, model->input_count, frame);
        get_frame_pointers(out, outputs, model->outputs, output_shapes, model->output_count, frame);
        check_status(nb_run(&session, (const void *const *)in, out));
        report_fallback();
        record_output_shapes(output_shapes, frame);
    }
    for (size_t i = 0; i < model->output_count; i++)
        transfer_tensor(paths[model->input_count + i], model->outputs[i], &output_shapes[i],
                        outputs[i], true);
    free(in);
    free(input_shapes);
    free(output_shapes);
}

static double time_one_run(void)
{
    struct timespec start, end;
    check_status(nb_reset(&session)); /* a state that grows would reach its bound */
    clock_gettime(CLOCK_MONOTONIC, &start);
    check_status(run_model());
    clock_gettime(CLOCK_MONOTONIC, &end);
    return (double)(end.tv_sec - start.tv_sec) + (double)(end.tv_nsec - start.tv_nsec) / 1e9;
}

static void print_plan_and_threads(void)
{
    unsigned threads = nb_threads(&session);
    printf(" on %s with %u thread%s\n", nb_plan_name(&session), threads, threads > 1 ? "s" : "");
}

static void print_text(const char *text)
{
    fputs(text, stdout);
}

static bool run_selftest(void)
{
    if (!nb_this_bundle.selftest)
        exit_with_error(EXIT_FAILED,
                        "this bundle has no self-test: none was stored when it was built");
    check_status(nb_fill_selftest_inputs(&session, inputs));
    double seconds = time_one_run();
    bool passed = nb_check_selftest(&session, outputs, print_text);
    printf("%s in %.3f ms", passed ? "PASS" : "FAIL", seconds * 1e3);
    print_plan_and_threads();
    return passed;
}

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void run_benchmark(size_t run_count)
{
    size_t max_runs = run_count ? run_count : BENCH_MAX_RUNS;
    size_t min_runs = run_count ? run_count : BENCH_MIN_RUNS, count = 0;
    double *times = allocate_bytes(max_runs * sizeof *times);
    time_one_run(); /* a warm-up, which pages in the weights */
    for (double total = 0; count < min_runs || (count < max_runs && total < BENCH_SECONDS); count++)
        total += times[count] = time_one_run();
    qsort(times, count, sizeof *times, compare_doubles);
    printf("median %.4f ms, fastest %.4f ms, slowest %.4f ms, of %zu runs", times[count / 2] * 1e3,
           times[0] * 1e3, times[count - 1] * 1e3, count);
    print_plan_and_threads();
    free(times);
}

static void print_tensors(const char *role, const nb_tensor *tensors, size_t count)
{
    char text[NB_NPY_TEXT_BYTES];
    for (const nb_tensor *tensor = tensors; count--; tensor++)
        printf("%-8s%s: %s %s\n", role, tensor->name, nb_type_name(tensor->type),
               nb_npy_format_shape(text, tensor->rank, tensor->min_shape, tensor->shape));
}

static void print_info(void)
{
    printf("%s, built for %s: an arena of %zu bytes, up to %u threads\n", model->name,
           model->target, model->arena_bytes, model->max_threads);
    print_tensors("input", model->inputs, model->input_count);
    print_tensors("output", model->outputs, model->output_count);
}

static unsigned parse_count(const char *option, const char *text)
{
    char *end;
    long count = strtol(text, &end, 10);
    if (*end || count < 1 || count > MAX_COUNT)
        exit_with_error(EXIT_USAGE, "%s takes a number from 1 to %d; got '%s'", option, MAX_COUNT,
                        text);
    return (unsigned)count;
}

static uint64_t parse_seed(const char *text)
{
    errno = 0;
    uint64_t seed = strtoull(text, NULL, 10);
    if (errno || !*text || text[strspn(text, "0123456789")])
        exit_with_error(EXIT_USAGE, "--seed takes a number from 0 to 2^64 - 1; got '%.40s'", text);
    return seed;
}

typedef struct command_line {
    enum { RUN, SELFTEST, BENCH, PIPE } action;
    size_t run_count;
    nb_options options;
} command_line;

static command_line parse_options(int argc, char **argv)
{
    static const struct option long_options[] = {
        {"help", no_argument, NULL, 'h'},          {"info", no_argument, NULL, 'i'},
        {"selftest", no_argument, NULL, 's'},      {"bench", no_argument, NULL, 'b'},
        {"runs", required_argument, NULL, 'r'},    {"frames", required_argument, NULL, 'f'},
        {"threads", required_argument, NULL, 't'}, {"device", required_argument, NULL, 'd'},
        {"cache-dir", required_argument, NULL, 'c'}, {"pipe", no_argument, NULL, 'p'},
        {"seed", required_argument, NULL, 'e'},    {NULL, 0, NULL, 0},
    };
    command_line command_line = {.action = RUN};
    for (int option; (option = getopt_long(argc, argv, "h", long_options, NULL)) != -1;) {
        switch (option) {
        case 'h':
            printf(usage, model->name);
            exit(0);
        case 'i':
            print_info();
            exit(0);
        case 's':
        case 'b':
            command_line.action = option == 's' ? SELFTEST : BENCH;
            break;
        case 'p':
            command_line.action = PIPE;
            break;
        case 'r':
            command_line.run_count = parse_count("--runs", optarg);
            break;
        case 'f':
            frame_count = parse_count("--frames", optarg);
            break;
        case 't':
            command_line.options.threads = parse_count("--threads", optarg);
            break;
        case 'e':
            command_line.options.seed = parse_seed(optarg);
            break;
        case 'd':
            command_line.options.device = optarg;
            break;
        case 'c':
            command_line.options.cache_dir = optarg;
            break;
        default:
            exit_with_error(EXIT_USAGE, "see --help");
        }
    }
    if (command_line.action == SELFTEST)
        command_line.options.seed = 0; /* that of the expected outputs */
    return command_line;
}

int main(int argc, char **argv)
{
    model = nb_this_bundle.model;
    command_line command_line = parse_options(argc, argv);
    size_t file_count = (size_t)(argc - optind), expected_count = 0;
    if (command_line.action == RUN)
        expected_count = model->input_count + model->output_count;
    else if (command_line.action == BENCH && file_count)
        expected_count = model->input_count;
    if (file_count != expected_count)
        exit_with_error(EXIT_USAGE, "expected %zu files and got %zu: see --help and --info",
                        expected_count, file_count);

    if (command_line.action == PIPE && !nb_open_reply_stream())
        exit_with_error(EXIT_FAILED, "--pipe: %s", strerror(errno));
    check_status(nb_open(&session, model, allocate_bytes(model->arena_bytes), model->arena_bytes,
                         &command_line.options));
    report_fallback();
    inputs = allocate_buffers(model->inputs, model->input_count);
    outputs = allocate_buffers(model->outputs, model->output_count);

    bool passed = true;
    if (command_line.action == RUN) {
        run_files(argv + optind);
    } else if (command_line.action == SELFTEST) {
        passed = run_selftest();
    } else if (command_line.action == PIPE) {
        if (!nb_serve_requests(&session, inputs, outputs, run_model))
            exit_with_error(EXIT_FAILED, "--pipe: a request is malformed, or the pipe is closed");
    } else {
        file_count ? free(read_inputs(argv + optind)) : fill_default_inputs();
        run_benchmark(command_line.run_count);
    }
    check_status(nb_close(&session));
    return passed ? 0 : EXIT_FAILED;
}
