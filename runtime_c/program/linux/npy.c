#include "npy.h"

#include <errno.h>
#include <stdbool.h>
#include <string.h>

#include "stream.h"

enum { MAX_HEADER_BYTES = 10000 /* as in NumPy */, MAX_STRING_BYTES = 16, ALIGNMENT = 64 };

static const char magic[6] = {'\x93', 'N', 'U', 'M', 'P', 'Y'};

/* NumPy has no bfloat16, and saves that of ml_dtypes as a 2-byte void type. */
static const char *const type_codes[] = {
    [NB_BOOL] = "b1",    [NB_INT8] = "i1",    [NB_INT16] = "i2",    [NB_INT32] = "i4",
    [NB_INT64] = "i8",   [NB_UINT8] = "u1",   [NB_UINT16] = "u2",   [NB_UINT32] = "u4",
    [NB_UINT64] = "u8",  [NB_FLOAT16] = "f2", [NB_BFLOAT16] = "V2", [NB_FLOAT32] = "f4",
    [NB_FLOAT64] = "f8",
};

typedef struct header {
    char descr[MAX_STRING_BYTES];
    bool fortran_order;
    size_t rank, shape[NB_NPY_MAX_RANK];
} header;

/* The parsers advance `*cursor` through a NUL-terminated string. */
static bool accept_token(const char **cursor, const char *token)
{
    *cursor += strspn(*cursor, " \t\r\n");
    bool found = strncmp(*cursor, token, strlen(token)) == 0;
    *cursor += found ? strlen(token) : 0;
    return found;
}

static bool parse_string(const char **cursor, char string[MAX_STRING_BYTES])
{
    const char *quote = accept_token(cursor, "'") ? "'" : accept_token(cursor, "\"") ? "\"" : NULL;
    size_t length = quote ? strcspn(*cursor, quote) : MAX_STRING_BYTES;
    if (length >= MAX_STRING_BYTES)
        return false;
    memcpy(string, *cursor, length);
    string[length] = '\0';
    *cursor += length;
    return accept_token(cursor, quote);
}

static bool parse_number(const char **cursor, size_t *number)
{
    accept_token(cursor, "");
    size_t digits = strspn(*cursor, "0123456789");
    if (digits == 0 || digits > 18)
        return false;
    for (*number = 0; digits--; ++*cursor)
        *number = *number * 10 + (size_t)(**cursor - '0');
    accept_token(cursor, "L"); /* as Python 2 wrote it */
    return true;
}

static bool parse_shape(const char **cursor, header *header)
{
    if (!accept_token(cursor, "("))
        return false;
    for (header->rank = 0; !accept_token(cursor, ")");) {
        if (header->rank == NB_NPY_MAX_RANK ||
            !parse_number(cursor, &header->shape[header->rank++]))
            return false;
        if (!accept_token(cursor, ","))
            return accept_token(cursor, ")");
    }
    return true;
}

/* Returns a distinct bit for each key, or 0 on a syntax error. */
static unsigned parse_entry(const char **cursor, header *header)
{
    char key[MAX_STRING_BYTES];
    if (!parse_string(cursor, key) || !accept_token(cursor, ":"))
        return 0;
    if (!strcmp(key, "descr"))
        return parse_string(cursor, header->descr) ? 1 : 0;
    if (!strcmp(key, "shape"))
        return parse_shape(cursor, header) ? 2 : 0;
    header->fortran_order = accept_token(cursor, "True");
    return !strcmp(key, "fortran_order") && (header->fortran_order || accept_token(cursor, "False"))
               ? 4
               : 0;
}

static bool parse_header(const char *text, size_t length, header *header)
{
    const char *cursor = text;
    unsigned seen_keys = 0;
    if (!accept_token(&cursor, "{"))
        return false;
    for (int i = 0; i < 3; i++) {
        unsigned key_bit = parse_entry(&cursor, header);
        if (!key_bit || (!accept_token(&cursor, ",") && i < 2))
            return false;
        seen_keys |= key_bit;
    }
    return seen_keys == 7 && accept_token(&cursor, "}") && accept_token(&cursor, "") &&
           cursor == text + length;
}

static const char *get_read_error(FILE *file)
{
    return ferror(file) ? strerror(errno) : "the file is truncated";
}

static const char *read_header(FILE *file, header *header)
{
    unsigned char prefix[8], size[4] = {0};
    if (fread(prefix, sizeof prefix, 1, file) != 1 || memcmp(prefix, magic, sizeof magic))
        return ferror(file) ? strerror(errno) : "it is not a .npy file";
    if (prefix[6] < 1 || prefix[6] > 3)
        return "its version of the .npy format is unknown";
    if (fread(size, prefix[6] == 1 ? 2 : 4, 1, file) != 1)
        return get_read_error(file);
    char text[MAX_HEADER_BYTES + 1];
    size_t length = size[0] | (size_t)size[1] << 8;
    if (size[2] || size[3] || length > MAX_HEADER_BYTES)
        return "its header is too long";
    if (fread(text, 1, length, file) != length)
        return get_read_error(file);
    text[length] = '\0';
    return parse_header(text, length, header)
               ? NULL
               : "its header is malformed, or its dtype is structured";
}

static bool read_fortran_order(FILE *file, const nb_tensor *tensor, const size_t *shape,
                               unsigned char *data)
{
    size_t element_bytes = nb_type_bytes(tensor->type);
    for (size_t i = 0, count = nb_count_bytes(tensor, shape) / element_bytes; i < count; i++) {
        size_t index = 0, quotient = i;
        for (size_t axis = 0; axis < tensor->rank; axis++) {
            index = index * shape[axis] + quotient % shape[axis];
            quotient /= shape[axis];
        }
        if (fread(data + index * element_bytes, element_bytes, 1, file) != 1)
            return false;
    }
    return true;
}

static void swap_bytes(unsigned char *data, size_t bytes, size_t element_bytes)
{
    for (unsigned char *element = data; element < data + bytes; element += element_bytes) {
        for (size_t low = 0, high = element_bytes - 1; low < high; low++, high--) {
            unsigned char byte = element[low];
            element[low] = element[high];
            element[high] = byte;
        }
    }
}

static const char *check_shape(const header *header, const nb_tensor *tensor)
{
    static char error[NB_NPY_TEXT_BYTES + 32];
    bool fits = header->rank == tensor->rank;
    for (size_t axis = 0; fits && axis < header->rank; axis++)
        fits = tensor->min_shape[axis] <= header->shape[axis] &&
               header->shape[axis] <= tensor->shape[axis];
    if (fits)
        return NULL;
    char text[NB_NPY_TEXT_BYTES];
    sprintf(error, "its shape %s does not match",
            nb_npy_format_shape(text, header->rank, header->shape, header->shape));
    return error;
}

const char *nb_npy_read(FILE *file, const nb_tensor *tensor, size_t *shape, void *data)
{
    header header = {0};
    const char *error = read_header(file, &header);
    if (error)
        return error;
    char byte_order = header.descr[0];
    if (!byte_order || !strchr("<>|=", byte_order) ||
        strcmp(header.descr + 1, type_codes[tensor->type]))
        return "its dtype does not match";
    if ((error = check_shape(&header, tensor)))
        return error;

    memcpy(shape, header.shape, header.rank * sizeof *shape);
    size_t bytes = nb_count_bytes(tensor, shape);
    if (header.fortran_order ? !read_fortran_order(file, tensor, shape, data)
                             : fread(data, 1, bytes, file) != bytes)
        return get_read_error(file);
    if (fgetc(file) != EOF)
        return "there are extra bytes after the array";
    if (byte_order == '>')
        swap_bytes(data, bytes, nb_type_bytes(tensor->type));
    for (size_t i = 0; tensor->type == NB_BOOL && i < bytes; i++)
        ((unsigned char *)data)[i] = ((unsigned char *)data)[i] != 0;
    return NULL;
}

char *nb_npy_format_shape(char *text, size_t rank, const size_t *low, const size_t *high)
{
    char *end = text + sprintf(text, "(");
    for (size_t axis = 0; axis < rank && axis < NB_NPY_MAX_RANK; axis++) {
        end += sprintf(end, axis ? ", %zu" : "%zu", low[axis]);
        if (low[axis] != high[axis])
            end += sprintf(end, "..%zu", high[axis]);
    }
    strcpy(end, rank == 1 ? ",)" : ")");
    return text;
}

const char *nb_npy_write(FILE *file, const nb_tensor *tensor, const size_t *shape, const void *data)
{
    char tuple[NB_NPY_TEXT_BYTES], text[NB_NPY_TEXT_BYTES + 64];
    bool has_byte_order = nb_type_bytes(tensor->type) > 1 && tensor->type != NB_BFLOAT16;
    int length = sprintf(text, "{'descr': '%c%s', 'fortran_order': False, 'shape': %s}",
                         has_byte_order ? '<' : '|', type_codes[tensor->type],
                         nb_npy_format_shape(tuple, tensor->rank, shape, shape));
    int prefix = sizeof magic + 4, padded = (prefix + length) / ALIGNMENT * ALIGNMENT + ALIGNMENT;
    int size = padded - prefix;
    fwrite(magic, sizeof magic, 1, file);
    fprintf(file, "%c%c%c%c%-*s\n", 1, 0, size & 0xFF, size >> 8, size - 1, text);
    fwrite(data, 1, nb_count_bytes(tensor, shape), file);
    return fflush(file) || ferror(file) ? strerror(errno) : NULL;
}
