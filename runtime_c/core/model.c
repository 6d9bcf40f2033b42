/* Queries on a model that need no session. */
#include "nbuild_backend.h"

static const struct {
    char name[9];
    uint8_t bytes;
} types[] = {
    [NB_BOOL] = {"bool", 1},       [NB_INT8] = {"int8", 1},         [NB_INT16] = {"int16", 2},
    [NB_INT32] = {"int32", 4},     [NB_INT64] = {"int64", 8},       [NB_UINT8] = {"uint8", 1},
    [NB_UINT16] = {"uint16", 2},   [NB_UINT32] = {"uint32", 4},     [NB_UINT64] = {"uint64", 8},
    [NB_FLOAT16] = {"float16", 2}, [NB_BFLOAT16] = {"bfloat16", 2}, [NB_FLOAT32] = {"float32", 4},
    [NB_FLOAT64] = {"float64", 8},
};

size_t nb_type_bytes(nb_type type)
{
    return (size_t)type < sizeof types / sizeof *types ? types[type].bytes : 0;
}

const char *nb_type_name(nb_type type)
{
    return nb_type_bytes(type) ? types[type].name : "unknown";
}

static bool are_strings_equal(const char *a, const char *b)
{
    while (*a && *a == *b)
        a++, b++;
    return *a == *b;
}

const nb_backend *nb_find_backend(const nb_model *model, const char *id)
{
    for (size_t i = 0; i < model->backend_count; i++)
        if (are_strings_equal(model->backends[i]->id, id))
            return model->backends[i];
    return NULL;
}

const nb_backend *nb_nth_backend(const nb_model *model, size_t index)
{
    return index < model->backend_count ? model->backends[index] : NULL;
}

const nb_backend *nb_default_backend(const nb_model *model)
{
    return nb_nth_backend(model, 0);
}

const char *nb_backend_id(const nb_backend *backend)
{
    return backend ? backend->id : NULL;
}
