/* Loads and unloads a plan: acquires the backends' contexts and calls their hooks. */
#ifndef NBUILD_CONTEXTS_H
#define NBUILD_CONTEXTS_H

#include "nbuild_backend.h"

/* On failure, it undoes the hooks that succeeded. */
NB_HIDDEN nb_status nb_load_plan(nb_session *session, const nb_plan *plan,
                                 const nb_options *options);

/* Continues after a failure, and returns the first one. */
NB_HIDDEN nb_status nb_unload_plan(nb_session *session, const nb_plan *plan);

/* Fails if a backend of the session's plan has contexts that a parent process created. */
NB_HIDDEN nb_status nb_check_context_owners(nb_session *session);

#endif
