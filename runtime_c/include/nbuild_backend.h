/* The run-time interface of a backend. Each defines `const nb_backend nb_backend_ID`. */
#ifndef NBUILD_BACKEND_H
#define NBUILD_BACKEND_H

#include "nbuild_program.h"

enum { NB_MAX_DEVICES = 4 };

/* The state of one backend on one device, shared by all sessions of a process. */
typedef struct nb_context {
    unsigned users;
    uintptr_t device;
    void *state; /* private to the backend */
} nb_context;

/* A backend's zero-initialized static storage. Only the runtime accesses it. */
typedef struct nb_contexts {
    uint32_t lock;
    uint32_t owner; /* 1 + the fork depth of the first process that used the backend */
    nb_context slots[NB_MAX_DEVICES];
} nb_contexts;

/* The state of one backend in one session. */
typedef struct nb_binding {
    nb_session *session;
    const nb_plan *plan;
    const nb_share *share;
    const nb_options *options; /* valid only while the session opens */
    nb_context *context;
    void *state; /* private to the backend */
} nb_binding;

/* A hook that fails cleans up after itself, and returns nb_fail(...). */
typedef nb_status nb_hook(nb_binding *binding);

/* Any function may be NULL. Those down to after_unload run under the backend's lock. */
struct nb_backend {
    const char *id;
    nb_contexts *contexts; /* NULL if the backend has no shared state and no hooks */

    /* Maps the options to a device identifier. If it is NULL, there is one device. */
    nb_status (*find_device)(nb_binding *binding, uintptr_t *device);
    nb_hook *create_context;                      /* for a device's first user */
    void (*destroy_context)(nb_context *context); /* after its last */

    /* after_unload undoes before_load, and before_unload undoes after_load. */
    nb_hook *before_load;
    nb_hook *after_load;
    nb_hook *before_unload;
    nb_hook *after_unload;

    /* For a backend with its own memory. `run` may be asynchronous. `upload` and `download` have
     * finished with `host` when they return. */
    nb_status (*run)(nb_binding *binding, const nb_step *step);
    nb_status (*upload)(nb_binding *binding, size_t offset, const void *host, size_t bytes);
    nb_status (*download)(nb_binding *binding, size_t offset, void *host, size_t bytes);

    /* Called after every run, even a failed one. Waits for queued steps and returns their
     * status. */
    nb_hook *finish;

    /* `nbuild profile` calls this in place of `run`. It is synchronous and measures device time. */
    nb_status (*timed_run)(nb_binding *binding, const nb_step *step, uint64_t *nanoseconds);
};

/* Sets the session's message to "subject: detail", and returns `status`. `detail` may be NULL. */
nb_status nb_fail(nb_session *session, nb_status status, const char *subject, const char *detail);

#endif
