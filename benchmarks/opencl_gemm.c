/* Compares each GEMM of the model `net` with CLBlast's SGEMM, on the first OpenCL device.
 *
 *     opencl_gemm < PROBLEMS      one per line: first step, last step, batch, M, N, K
 *
 * A round times CALLS_PER_ROUND enqueued calls and one wait. The two sides alternate, and CLBlast
 * is tried with both layouts of B. It prints each side's fastest round, in seconds per call. */
#define CL_TARGET_OPENCL_VERSION 120
#include <clblast_c.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "nbuild_backend.h"
#include "net.h"

enum { ROUNDS_PER_LAYOUT = 15, CALLS_PER_ROUND = 5 };

#define REQUIRE(condition)                                                                         \
    if (!(condition))                                                                              \
    fprintf(stderr, "failed: %s\n%s\n", #condition, nb_message(&session)), exit(1)

static nb_session session;
static cl_context context;
static cl_command_queue queue;

static double read_clock(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static float *make_random_floats(size_t bytes)
{
    float *values = malloc(bytes);
    for (size_t i = 0; i < bytes / sizeof *values; i++)
        values[i] = (float)drand48() - 0.5f;
    return values;
}

static cl_mem make_random_buffer(size_t count)
{
    float *values = make_random_floats(count * sizeof *values);
    cl_mem buffer =
        clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, count * sizeof *values, values, NULL);
    free(values);
    return buffer;
}

static double time_nbuild(size_t first_step, size_t last_step)
{
    nb_binding *binding = &session.bindings[0];
    const nb_backend *backend = binding->share->backend;
    const nb_step *steps = session.plan->steps;
    const double start = read_clock();
    for (int i = 0; i < CALLS_PER_ROUND; i++) {
        for (const nb_step *step = steps + first_step; step <= steps + last_step; step++)
            REQUIRE(step->kind != NB_STEP_DEVICE || backend->run(binding, step) == NB_OK);
    }
    REQUIRE(backend->finish(binding) == NB_OK);
    return (read_clock() - start) / CALLS_PER_ROUND;
}

static double time_clblast(size_t batch, size_t m, size_t n, size_t k, const cl_mem *buffers,
                           bool is_b_transposed)
{
    const CLBlastLayout layout = CLBlastLayoutRowMajor;
    const CLBlastTranspose a_transpose = CLBlastTransposeNo;
    const CLBlastTranspose b_transpose = is_b_transposed ? CLBlastTransposeYes : CLBlastTransposeNo;
    const size_t b_stride = is_b_transposed ? k : n;
    const cl_mem a = buffers[0], b = buffers[1], c = buffers[2];
    const double start = read_clock();
    for (int i = 0; i < CALLS_PER_ROUND; i++) {
        REQUIRE(!(batch > 1 ? CLBlastSgemmStridedBatched(layout, a_transpose, b_transpose, m, n, k,
                                                         1, a, 0, k, m * k, b, 0, b_stride, k * n,
                                                         0, c, 0, n, m * n, batch, &queue, NULL)
                            : CLBlastSgemm(layout, a_transpose, b_transpose, m, n, k, 1, a, 0, k, b,
                                           0, b_stride, 0, c, 0, n, &queue, NULL)));
    }
    REQUIRE(!clFinish(queue));
    return (read_clock() - start) / CALLS_PER_ROUND;
}

int main(void)
{
    cl_platform_id platform;
    cl_device_id device;
    char name[256];
    REQUIRE(!clGetPlatformIDs(1, &platform, NULL));
    REQUIRE(!clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL));
    REQUIRE(!clGetDeviceInfo(device, CL_DEVICE_NAME, sizeof name, name, NULL));
    REQUIRE(context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL));
    REQUIRE(queue = clCreateCommandQueue(context, device, 0, NULL));
    puts(name);

    void *inputs[NET_INPUT_COUNT], *outputs[NET_OUTPUT_COUNT];
    for (size_t i = 0; i < NET_INPUT_COUNT; i++)
        inputs[i] = make_random_floats(net_model.inputs[i].bytes);
    for (size_t i = 0; i < NET_OUTPUT_COUNT; i++)
        outputs[i] = malloc(net_model.outputs[i].bytes);
    void *arena = aligned_alloc(NB_ARENA_ALIGNMENT, NET_ARENA_BYTES);
    REQUIRE(!nb_open(&session, &net_model, arena, NET_ARENA_BYTES, &(nb_options){.device = "0"}));
    REQUIRE(!nb_run(&session, (const void *const *)inputs, outputs));

    size_t first_step, last_step, batch, m, n, k;
    while (scanf("%zu %zu %zu %zu %zu %zu", &first_step, &last_step, &batch, &m, &n, &k) == 6) {
        cl_mem buffers[] = {make_random_buffer(batch * m * k), make_random_buffer(batch * k * n),
                            make_random_buffer(batch * m * n)};
        double best[2] = {1e9, 1e9};
        for (int round = 0; round < 2 * ROUNDS_PER_LAYOUT; round++) {
            const double times[] = {time_nbuild(first_step, last_step),
                                    time_clblast(batch, m, n, k, buffers, round % 2)};
            for (int side = 0; side < 2; side++)
                best[side] = times[side] < best[side] ? times[side] : best[side];
        }
        printf("%g %g\n", best[0], best[1]);
        for (int i = 0; i < 3; i++)
            clReleaseMemObject(buffers[i]);
    }
    return nb_close(&session);
}
