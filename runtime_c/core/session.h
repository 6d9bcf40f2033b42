/* The functions on a session that the files of the runtime share. */
#ifndef NBUILD_SESSION_H
#define NBUILD_SESSION_H

#include "nbuild_backend.h"

/* After a backend failed with `status`: unloads the session's plan and loads the next usable one.
 * Returns `status` if the plan is the last. If no later plan loads, the session is closed. */
NB_HIDDEN nb_status nb_switch_to_next_plan(nb_session *session, nb_status status);

static inline unsigned char *nb_resolve_address(unsigned char *const *bases, nb_address address)
{
    return bases[address.base] + address.offset;
}

static inline void nb_resolve_operands(unsigned char *const *bases, const nb_step *step,
                                       void **operands)
{
    const nb_address *address = step->operands;
    for (size_t remaining = step->operand_count; remaining; remaining--)
        *operands++ = nb_resolve_address(bases, *address++);
}

static inline unsigned char **nb_get_state_bases(const nb_session *session)
{
    const nb_model *model = session->model;
    return session->bases + NB_BASE_TENSORS + model->input_count + model->output_count;
}

/* The run-time shape of the tensor whose base is NB_BASE_TENSORS + `tensor_index`. Returns NULL
 * for a static model. */
static inline size_t *nb_find_shape(const nb_session *session, size_t tensor_index)
{
    return session->shapes ? session->shapes + tensor_index * session->max_rank : NULL;
}

#endif
