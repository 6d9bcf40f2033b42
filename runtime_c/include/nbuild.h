/* The nbuild runtime: open a session on a model, run it, close it. */
#ifndef NBUILD_H
#define NBUILD_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Bundles in one program share the first runtime that the linker finds, so this must match. */
#define NB_ABI_VERSION 2
#define NB_ARENA_ALIGNMENT 64
#define NB_MESSAGE_BYTES 256

typedef enum nb_status {
    NB_OK = 0,
    NB_ERROR_ABI,         /* the model comes from another version of nbuild than the runtime */
    NB_ERROR_ARGUMENT,    /* a null or misaligned pointer, or a session that is not open */
    NB_ERROR_ARENA,       /* the arena is too small or misaligned */
    NB_ERROR_CPU,         /* the CPU lacks instructions that the model was built with */
    NB_ERROR_UNAVAILABLE, /* a backend has no driver or device here */
    NB_ERROR_BACKEND,     /* a backend or its device failed */
    NB_ERROR_INDEX,       /* an index in the data is out of range */
    NB_ERROR_OVERFLOW,    /* with --precision fp16, a value exceeds the range of fp16 */
    NB_ERROR_SHAPE,       /* a run-time extent is out of its bounds, or contradicts another */
} nb_status;

typedef enum nb_type {
    NB_BOOL,
    NB_INT8,
    NB_INT16,
    NB_INT32,
    NB_INT64,
    NB_UINT8,
    NB_UINT16,
    NB_UINT32,
    NB_UINT64,
    NB_FLOAT16,
    NB_BFLOAT16,
    NB_FLOAT32,
    NB_FLOAT64,
} nb_type;

/* With run-time shapes, `shape` and `bytes` are upper bounds. */
typedef struct nb_tensor {
    const char *name;
    nb_type type;
    size_t rank;
    const size_t *shape;
    size_t bytes;
    const size_t *min_shape; /* the lower bounds */
} nb_tensor;

typedef struct nb_backend nb_backend;
typedef struct nb_program nb_program;

typedef struct nb_model {
    uint32_t abi_version;
    const char *name;
    const char *target;
    size_t input_count;
    const nb_tensor *inputs;
    size_t output_count;
    const nb_tensor *outputs;
    size_t arena_bytes;
    unsigned max_threads;
    size_t backend_count;
    const nb_backend *const *backends; /* in order of preference */
    const nb_program *program;
} nb_model;

/* A field that is zero takes its default. */
typedef struct nb_options {
    unsigned threads;      /* at most, and by default, the model's max_threads */
    const char *device;    /* selects a GPU backend's device; the backend defines the syntax */
    const char *cache_dir; /* where a GPU backend caches compiled programs; none by default */
    uint64_t seed;         /* of the model's random operators */
} nb_options;

/* The fields are private. A session must not move between nb_open and nb_close. */
typedef struct nb_session {
    const nb_model *model;
    const struct nb_plan *plan;
    unsigned char **bases;
    void **operands;
    struct nb_binding *bindings;
    struct nb_worker *workers;
    unsigned threads;
    char message[NB_MESSAGE_BYTES];
    char fallback_reason[NB_MESSAGE_BYTES];
    uint32_t fork_depth; /* of the process that started the workers */
    uint32_t max_rank;
    size_t *shapes;
} nb_session;

/* The arena belongs to the session until nb_close. `options` may be NULL. */
nb_status nb_open(nb_session *session, const nb_model *model, void *arena, size_t arena_bytes,
                  const nb_options *options);

/* Sets the shape of an input for the following runs. It starts at the upper bounds. */
nb_status nb_set_input_shape(nb_session *session, size_t input_index, const size_t *shape);

/* One buffer for each of the model's inputs and outputs, dense at its run-time shape. An output's
 * has room for its `bytes`, and overlaps no other buffer. */
nb_status nb_run(nb_session *session, const void *const *inputs, void *const *outputs);

/* The shape of an output of the latest run, if that succeeded. It is valid until the next run.
 * Returns NULL if there is no such output. */
const size_t *nb_get_output_shape(const nb_session *session, size_t output_index);

/* Returns the state tensors of a model built with --state to zeros at their lower bounds, and
 * restarts the random operators from the seed, as nb_open does. */
nb_status nb_reset(nb_session *session);

/* Releases all resources, even on failure. A no-op on a session that is not open. */
nb_status nb_close(nb_session *session);

/* The message of the session's latest failure, including one of nb_open, or "". */
const char *nb_message(const nb_session *session);
const char *nb_status_text(nb_status status);

/* The backends of the plan that the session runs, such as "neon,ref". */
const char *nb_plan_name(const nb_session *session);

/* Why the session does not run the model's first plan, or NULL if it does. */
const char *nb_fallback_reason(const nb_session *session);

/* The session's thread count, including the calling thread. */
unsigned nb_threads(const nb_session *session);

/* Look up the model's backends. Each returns NULL if there is no such backend. */
const nb_backend *nb_find_backend(const nb_model *model, const char *id);
const nb_backend *nb_default_backend(const nb_model *model);
const nb_backend *nb_nth_backend(const nb_model *model, size_t index);
const char *nb_backend_id(const nb_backend *backend);

size_t nb_type_bytes(nb_type type);
const char *nb_type_name(nb_type type);

#ifdef __cplusplus
}
#endif

#endif
