#include "selftest.h"

static double convert_bits_to_float(uint32_t bits)
{
    union {
        uint32_t bits;
        float value;
    } number = {bits};
    return number.value;
}

static double convert_half_to_float(uint16_t half)
{
    uint32_t bits = (uint32_t)(half & 0x8000) << 16 | (uint32_t)(half & 0x7FFF) << 13;
    bool is_finite = (half & 0x7C00) != 0x7C00;
    return is_finite ? convert_bits_to_float(bits) * 0x1p112
                     : convert_bits_to_float(bits | 0x7F800000);
}

static double read_element(nb_type type, const void *data)
{
#define READ_AS(type) *(const type *)data
    switch (type) {
    case NB_BOOL:
    case NB_UINT8:
        return READ_AS(uint8_t);
    case NB_INT8:
        return READ_AS(int8_t);
    case NB_INT16:
        return READ_AS(int16_t);
    case NB_INT32:
        return READ_AS(int32_t);
    case NB_INT64:
        return (double)READ_AS(int64_t);
    case NB_UINT16:
        return READ_AS(uint16_t);
    case NB_UINT32:
        return READ_AS(uint32_t);
    case NB_UINT64:
        return (double)READ_AS(uint64_t);
    case NB_FLOAT16:
        return convert_half_to_float(READ_AS(uint16_t));
    case NB_BFLOAT16:
        return convert_bits_to_float((uint32_t)READ_AS(uint16_t) << 16);
    case NB_FLOAT32:
        return READ_AS(float);
    case NB_FLOAT64:
        break;
    }
    return READ_AS(double);
#undef READ_AS
}

/* Infinite where only one of the two elements is finite. */
static double compute_error(nb_type type, const void *actual, const void *expected)
{
    double a = read_element(type, actual), b = read_element(type, expected);
    if (a != a || b != b)
        return a != a && b != b ? 0 : __builtin_inf();
    if (a != b)
        return __builtin_fabs(a - b);
    bool may_be_rounded = type == NB_INT64 || type == NB_UINT64;
    return may_be_rounded && *(const uint64_t *)actual != *(const uint64_t *)expected;
}

/* The same test as `compare_output` in verification/tolerance.py, which derives the limits. */
static bool check_output(nb_type type, const char *data, const nb_output_check *check)
{
    size_t element_bytes = nb_type_bytes(type), outlier_count = 0;
    double sum_of_squares = 0; /* in units of max_norm, so as not to overflow */
    for (size_t i = 0; i < check->count; i++) {
        double error = compute_error(type, data + check->indices[i] * element_bytes,
                                     (const char *)check->expected + i * element_bytes);
        outlier_count += error > check->bounds[i];
        if (error > 0 && check->max_norm < __builtin_inf())
            sum_of_squares += (error / check->max_norm) * (error / check->max_norm);
    }
    return outlier_count <= check->max_outliers && sum_of_squares <= 1;
}

/* The CRC-32 of zlib. */
static uint32_t compute_crc32(const unsigned char *data, size_t bytes)
{
    uint32_t table[256], crc = UINT32_MAX;
    for (uint32_t i = 0; i < 256; i++) {
        table[i] = i;
        for (int bit = 0; bit < 8; bit++)
            table[i] = table[i] >> 1 ^ (table[i] & 1 ? 0xEDB88320 : 0);
    }
    for (size_t i = 0; i < bytes; i++)
        crc = crc >> 8 ^ table[(crc ^ data[i]) & 0xFF];
    return ~crc;
}

/* Writes the sub-tensor at `axis` from the tile's sub-tensor at `tile_index`. Returns its end. */
static char *repeat_tile(char *destination, const nb_tensor *tensor, const nb_input_tile *tile,
                         size_t axis, size_t tile_index)
{
    if (axis == tensor->rank) {
        size_t element_bytes = nb_type_bytes(tensor->type);
        for (size_t i = 0; i < element_bytes; i++)
            *destination++ = ((const char *)tile->data)[tile_index * element_bytes + i];
        return destination;
    }
    for (size_t i = 0; i < tile->input_shape[axis]; i++)
        destination = repeat_tile(destination, tensor, tile, axis + 1,
                                  tile_index * tile->shape[axis] + i % tile->shape[axis]);
    return destination;
}

nb_status nb_fill_selftest_inputs(nb_session *session, void *const *inputs)
{
    const nb_model *model = nb_this_bundle.model;
    nb_status status = NB_OK;
    for (size_t i = 0; i < model->input_count && status == NB_OK; i++) {
        const nb_input_tile *tile = &nb_this_bundle.selftest->inputs[i];
        repeat_tile(inputs[i], &model->inputs[i], tile, 0, 0);
        status = nb_set_input_shape(session, i, tile->input_shape);
    }
    return status;
}

static bool are_shapes_equal(size_t rank, const size_t *a, const size_t *b)
{
    while (rank && a[rank - 1] == b[rank - 1])
        rank--;
    return !rank;
}

bool nb_check_selftest(const nb_session *session, void *const *outputs,
                       void (*print)(const char *text))
{
    const nb_model *model = nb_this_bundle.model;
    const nb_selftest *test = nb_this_bundle.selftest;
    bool passed = true;
    for (size_t i = 0; i < model->output_count; i++) {
        const nb_tensor *output = &model->outputs[i];
        bool has_shape =
            are_shapes_equal(output->rank, nb_get_output_shape(session, i), test->outputs[i].shape);
        if (!has_shape || !check_output(output->type, outputs[i], &test->outputs[i])) {
            print("output ");
            print(output->name);
            print(has_shape ? " differs from the expected values\n"
                            : " differs from the expected shape\n");
            passed = false;
        }
    }
    if (compute_crc32(test->weights, test->weight_bytes) != test->weights_crc32) {
        print("the weights differ from their checksum\n");
        passed = false;
    }
    return passed;
}
