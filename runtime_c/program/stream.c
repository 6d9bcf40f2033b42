#include "stream.h"

static bool is_dynamic(const nb_tensor *tensor)
{
    for (size_t axis = 0; axis < tensor->rank; axis++)
        if (tensor->min_shape[axis] != tensor->shape[axis])
            return true;
    return false;
}

bool nb_read_inputs(nb_session *session, void *const *inputs,
                    bool (*read)(void *data, size_t bytes))
{
    for (size_t i = 0; i < session->model->input_count; i++) {
        const nb_tensor *tensor = &session->model->inputs[i];
        size_t bytes = tensor->bytes;
        if (is_dynamic(tensor)) {
            size_t shape[tensor->rank];
            if (!read(shape, sizeof shape) || nb_set_input_shape(session, i, shape) != NB_OK)
                return false;
            bytes = nb_count_bytes(tensor, shape);
        }
        if (!read(inputs[i], bytes))
            return false;
    }
    return true;
}

bool nb_write_outputs(const nb_session *session, void *const *outputs,
                      bool (*write)(const void *data, size_t bytes))
{
    for (size_t i = 0; i < session->model->output_count; i++) {
        const nb_tensor *tensor = &session->model->outputs[i];
        const size_t *shape = nb_get_output_shape(session, i);
        if ((is_dynamic(tensor) && !write(shape, tensor->rank * sizeof *shape)) ||
            !write(outputs[i], nb_count_bytes(tensor, shape)))
            return false;
    }
    return true;
}
