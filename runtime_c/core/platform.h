/* The system services that the core needs. Each subdirectory of platform/ implements them.
 * `nbuild profile` links them with the libraries of older bundles, so they must stay compatible. */
#ifndef NBUILD_PLATFORM_H
#define NBUILD_PLATFORM_H

#include "nbuild_kernel.h"

/* Returns the NB_CPU_ bits of the extensions that this CPU has. */
NB_HIDDEN uint32_t nb_platform_cpu_features(void);

/* Returns the number of forks between the process that first called it and this one. */
NB_HIDDEN uint32_t nb_platform_get_fork_depth(void);

NB_HIDDEN bool nb_platform_start(uintptr_t *thread, void *(*entry)(void *), void *argument);
NB_HIDDEN void nb_platform_join(uintptr_t thread);

/* Sleeps until nb_platform_wake, unless `*word` differs from `value`. May return early. */
NB_HIDDEN void nb_platform_wait(uint32_t *word, uint32_t value);
NB_HIDDEN void nb_platform_wake(uint32_t *word);

#endif
