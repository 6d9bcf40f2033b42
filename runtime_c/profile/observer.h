/* `nbuild profile` links a bundle's library with an observer, timed.c or traced.c. It recompiles
 * the bundle's run.c with this header included first, and redirects main.c's calls of nb_open and
 * nb_run. Released bundles contain a run.c that uses NB_OBSERVE_STEP and NB_RUN_ON_DEVICE. */
#ifndef NBUILD_OBSERVER_H
#define NBUILD_OBSERVER_H

#include "nbuild_backend.h"

/* Costs are attributed to regions: nb_open, nb_run's setup, and each step of the plan. */
enum { NB_REGION_NONE = -1, NB_REGION_OPEN, NB_REGION_BINDING, NB_REGION_FIRST_STEP };

nb_status nb_observed_open(nb_session *session, const nb_model *model, void *arena,
                           size_t arena_bytes, const nb_options *options);
nb_status nb_observed_run(nb_session *session, const void *const *inputs, void *const *outputs);
nb_status nb_observed_close(nb_session *session); /* in dims.c */

#ifdef NB_TRACED

/* Emits a marker that the QEMU plugin detects in both user and system emulation: three loads from
 * nb_marker_area, at offsets 0, `region` and `task`. The isb ends the translation block. */
static inline void nb_enter_region(long region, long task)
{
    __asm__ volatile("mov x0, %0\n mov x1, %1\n adrp x2, nb_marker_area + 4096\n"
                     "ldrb wzr, [x2]\n ldrb wzr, [x2, x0]\n ldrb wzr, [x2, x1]\n isb"
                     :
                     : "r"(region), "ri"(task)
                     : "x0", "x1", "x2", "memory");
}

#define NB_RUN_ON_DEVICE(binding, step) (binding)->share->backend->run(binding, step)

#else

void nb_enter_region(long region, long task);
nb_status nb_observed_device_run(nb_binding *binding, const nb_step *step);
#define NB_RUN_ON_DEVICE nb_observed_device_run

#endif

#define NB_OBSERVE_STEP(index) nb_enter_region(NB_REGION_FIRST_STEP + (index), 0)

#endif
