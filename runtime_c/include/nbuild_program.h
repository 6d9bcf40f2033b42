/* The constant tables that describe a compiled model to the runtime. */
#ifndef NBUILD_PROGRAM_H
#define NBUILD_PROGRAM_H

#include "nbuild_kernel.h"

/* The base of an address. NB_BASE_TENSORS is the first of the inputs, which are followed by the
 * outputs, the current states and the next states. */
enum { NB_BASE_ARENA, NB_BASE_WEIGHTS, NB_BASE_DEVICE, NB_BASE_TENSORS };

/* NB_BASE_DEVICE is the memory of the step's own backend. */
typedef struct nb_address {
    uint64_t base : 24;
    uint64_t offset : 40;
} nb_address;

/* Sets the operands of a step, in its initializer. */
#define NB_OPERANDS(...)                           \
    .operands = (const nb_address[]){__VA_ARGS__}, \
    .operand_count = sizeof(const nb_address[]){__VA_ARGS__} / sizeof(nb_address)

typedef enum nb_step_kind {
    NB_STEP_KERNEL,   /* call `kernel` on the CPU */
    NB_STEP_DEVICE,   /* pass `code` to the backend */
    NB_STEP_UPLOAD,   /* copy `bytes` from operand 0, on the host, to operand 1, on the device */
    NB_STEP_DOWNLOAD, /* copy `bytes` from operand 0, on the device, to operand 1, on the host */
    NB_STEP_JUMP,     /* go to `target_step`, unless it has an operand that is a true bool */
    NB_STEP_DYNAMIC,  /* call `shape_function`, and then `kernel` if that gave it work */
} nb_step_kind;

typedef struct nb_dynamic_state nb_dynamic_state;
typedef struct nb_launch nb_launch;
typedef nb_status nb_shape_function(nb_launch *launch);

typedef struct nb_step {
    uint8_t kind;
    uint8_t share;  /* an index into the plan's shares */
    uint16_t task_count; /* the maximum number of threads to split it over */
    uint32_t operand_count;
    const nb_address *operands;
    union {
        nb_kernel *kernel;
        const void *code;
    };
    union {
        size_t work;
        size_t bytes;
        size_t target_step;
        nb_shape_function *shape_function;
    };
    size_t scratch_offset; /* in the backend's memory */
    size_t scratch_stride; /* from one task's scratch to the next */
    const char *node;      /* the ONNX node, for messages */
} nb_step;

/* The resources that one backend needs in a plan. */
typedef struct nb_share {
    const nb_backend *backend;
    size_t device_bytes;               /* the size of the backend's own memory */
    size_t weights_begin, weights_end; /* the byte range of the weights that it reads */
} nb_share;

typedef struct nb_plan {
    const char *name;
    size_t share_count;
    const nb_share *shares;
    size_t step_count;
    const nb_step *steps;
    size_t rollback_step_count; /* follow the others, and restore the state after a failure */
} nb_plan;

/* A tensor that persists between runs. It has two buffers in the arena, or one if it is updated
 * in place. */
typedef struct nb_state {
    size_t offsets[2];
    size_t bytes; /* initially */
} nb_state;

/* The part of a program with run-time shapes or random operators: see dynamic.h. The core calls it
 * through these pointers, so that other programs need not link it. */
typedef struct nb_dynamic {
    void (*open)(nb_session *session, const nb_options *options);
    void (*reset)(nb_session *session);
    nb_status (*run_step)(nb_session *session, const nb_step *step);
    void (*commit)(nb_session *session); /* after a successful run */
    size_t offset;                       /* of the nb_dynamic_state in the arena */
    size_t dim_count;
    uint32_t max_rank; /* of the inputs, outputs and states */
    const size_t *initial_state_shapes;
} nb_dynamic;

struct nb_program {
    uint32_t cpu_features; /* required by the kernels: see nbuild_cpu.h */
    const unsigned char *weights;
    size_t plan_count;
    const nb_plan *plans; /* in order of preference */
    size_t max_operands;  /* of any step */
    size_t state_count;
    const nb_state *states;
    size_t workspace_offset; /* of the runtime's workspace in the arena */
    const nb_dynamic *dynamic; /* NULL for a static model */
};

/* The workspace holds the workers, a pointer for each base and operand, and then the bindings. */
enum { NB_WORKER_BYTES = 128, NB_BINDING_BYTES = 48 };
#define NB_WORKSPACE_BYTES(thread_count, pointer_count, share_count)                               \
    (((thread_count) - 1) * NB_WORKER_BYTES + (pointer_count) * sizeof(void *) +                   \
     (share_count) * NB_BINDING_BYTES)

#endif
