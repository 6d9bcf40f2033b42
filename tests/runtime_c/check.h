/* Helpers of the runtime's tests: assertions, and a handwritten model for any plans. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "nbuild_backend.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

#define CHECK(condition)                                                 \
    do {                                                                 \
        if (!(condition)) {                                              \
            fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
            exit(1);                                                     \
        }                                                                \
    } while (0)

#define CHECK_TEXT(actual, expected)                                                               \
    do {                                                                                           \
        if (strcmp(actual, expected)) {                                                            \
            fprintf(stderr, "%s:%d: '%s' is not '%s'\n", __FILE__, __LINE__, actual, expected);    \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)

enum { ARENA = NB_BASE_ARENA, INPUT = NB_BASE_TENSORS, OUTPUT, STATE, NEXT_STATE };
enum { LENGTH = 64, THREADS = 4, TENSOR_BYTES = 1024 };
enum { ARENA_BYTES = TENSOR_BYTES + NB_WORKSPACE_BYTES(THREADS, NEXT_STATE + 1 + 4, 2) };

/* One input and one output, each of LENGTH integers. It must not move once it is set up. */
typedef struct fixture {
    nb_program program;
    nb_model model;
    nb_session session;
    int32_t input[LENGTH], output[LENGTH];
    void *arena;
} fixture;

static inline void set_up(fixture *f, const nb_plan *plans, size_t plan_count)
{
    static const size_t shape[] = {LENGTH};
    static const nb_tensor x = {"x", NB_INT32, 1, shape, sizeof f->input, shape};
    static const nb_tensor y = {"y", NB_INT32, 1, shape, sizeof f->output, shape};
    *f = (fixture){
        .program = {.plan_count = plan_count, .plans = plans, .max_operands = 4,
                    .workspace_offset = TENSOR_BYTES},
        .model = {NB_ABI_VERSION, "toy", "board", 1, &x, 1, &y, ARENA_BYTES, THREADS, 0, NULL,
                  &f->program},
    };
    CHECK(posix_memalign(&f->arena, NB_ARENA_ALIGNMENT, ARENA_BYTES) == 0);
    memset(f->arena, 0xFF, ARENA_BYTES);
    memset(&f->session, 0xFF, sizeof f->session);
}

static inline void tear_down(fixture *f)
{
    CHECK(nb_close(&f->session) == NB_OK);
    free(f->arena);
}

static inline nb_status open_session(fixture *f, nb_options options)
{
    return nb_open(&f->session, &f->model, f->arena, ARENA_BYTES, &options);
}

static inline nb_status run_session(fixture *f)
{
    return nb_run(&f->session, (const void *[]){f->input}, (void *[]){f->output});
}

static inline void run_on_threads(void *(*function)(void *))
{
    pthread_t threads[THREADS];
    for (size_t i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, function, NULL) == 0);
    for (size_t i = 0; i < THREADS; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
}
