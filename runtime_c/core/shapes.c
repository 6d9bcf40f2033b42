/* Sets and gets the run-time shapes of a session's inputs and outputs. */
#include "messages.h"
#include "session.h"

static nb_status refuse_extent(nb_session *session, const nb_tensor *input, size_t axis,
                               size_t extent)
{
    static const char labels[][11] = {"axis ", " is ", ", outside ", ".."};
    const size_t values[] = {axis, extent, input->min_shape[axis], input->shape[axis]};
    nb_fail(session, NB_ERROR_SHAPE, input->name, "");
    for (size_t i = 0; i < sizeof values / sizeof *values; i++) {
        nb_append_text(session->message, labels[i]);
        nb_append_number(session->message, values[i]);
    }
    return NB_ERROR_SHAPE;
}

nb_status nb_set_input_shape(nb_session *session, size_t input_index, const size_t *shape)
{
    if (!session || !session->plan)
        return NB_ERROR_ARGUMENT;
    const nb_model *model = session->model;
    if (input_index >= model->input_count || (!shape && model->inputs[input_index].rank))
        return nb_fail(session, NB_ERROR_ARGUMENT, "input_index is out of range, or shape is NULL",
                       NULL);
    const nb_tensor *input = &model->inputs[input_index];
    for (size_t axis = 0; axis < input->rank; axis++)
        if (shape[axis] < input->min_shape[axis] || shape[axis] > input->shape[axis])
            return refuse_extent(session, input, axis, shape[axis]);
    size_t *current = nb_find_shape(session, input_index);
    for (size_t axis = 0; current && axis < input->rank; axis++)
        current[axis] = shape[axis];
    return NB_OK;
}

const size_t *nb_get_output_shape(const nb_session *session, size_t output_index)
{
    if (!session || !session->plan || output_index >= session->model->output_count)
        return NULL;
    const size_t *current = nb_find_shape(session, session->model->input_count + output_index);
    return current ? current : session->model->outputs[output_index].shape;
}
