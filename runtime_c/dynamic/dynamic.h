/* Run-time shapes and random keys. Only a model that has either links this part of the runtime. */
#ifndef NBUILD_DYNAMIC_H
#define NBUILD_DYNAMIC_H

#include "nbuild_dims.h"
#include "nbuild_program.h"

/* The dynamic part of a session, in its workspace. */
struct nb_dynamic_state {
    uint64_t seed;
    uint64_t committed_key_count; /* the random keys drawn by successful runs since the reset */
    uint64_t key_count;           /* the same, including the current run */
    ptrdiff_t dims[];             /* the value of each symbol; the shapes follow */
};

/* A dynamic step, as its shape function sees and completes it. */
struct nb_launch {
    nb_session *session;
    const nb_step *step;
    nb_dynamic_state *state;
    void **operands;
    size_t work; /* stays zero if the kernel has nothing to do */
    size_t task_count;
};

/* Fails with NB_ERROR_SHAPE. The message is `subject`, then `parts` with a value between each
 * two. */
NB_HIDDEN nb_status nb_fail_shape(nb_session *session, const char *subject,
                                  const char *const parts[3], int64_t first, int64_t second);

NB_HIDDEN uint64_t nb_draw_random_key(nb_dynamic_state *state);

/* The hooks of nb_dynamic. */
NB_HIDDEN void nb_dynamic_open(nb_session *session, const nb_options *options);
NB_HIDDEN void nb_dynamic_reset(nb_session *session);
NB_HIDDEN nb_status nb_dynamic_run_step(nb_session *session, const nb_step *step);
NB_HIDDEN void nb_dynamic_commit(nb_session *session);

#endif
