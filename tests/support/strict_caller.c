/* Calls the model `net` as strictly as the C API allows:
 *
 *     strict_caller INPUTS OUTPUTS THREADS RUNS SEED
 *
 * All runs share a session. INPUTS holds each run's tensors: the shape as size_t, then the data.
 * OUTPUTS gets each run's status as size_t, then its tensors in that form, or else its message.
 *
 * Each buffer is between guard pages, and the inputs are read-only. In the first session every
 * buffer ends at a guard page. In the second they start at one, the arena and the outputs have
 * another fill byte, and the results must be the same bits.
 *
 * It prints the plan's name. It exits with the status of a failed nb_open or nb_close, or with
 * EXIT_VIOLATION. */
#define _DEFAULT_SOURCE
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "net.h"

enum { EXIT_VIOLATION = 99, GUARD_BYTES = 1 << 16 };

typedef struct {
    const char *name;
    unsigned char *pages, *data;
    size_t mapped_bytes, bytes;
} buffer;

static buffer *buffers; /* the inputs, the outputs, then the arena */
static size_t buffer_count;

static void report_violation(const char *message, const char *name) {
    fprintf(stderr, "%s: %s\n", message, name);
    _exit(EXIT_VIOLATION);
}

static void handle_segfault(int signal, siginfo_t *info, void *context) {
    (void)context;
    const unsigned char *address = info->si_addr;
    for (const buffer *b = buffers; b < buffers + buffer_count; ++b) {
        if (b->pages && address >= b->pages - GUARD_BYTES &&
            address < b->pages + b->mapped_bytes + GUARD_BYTES) {
            fprintf(stderr, "at byte %td of %zu, ", address - b->data, b->bytes);
            report_violation("a forbidden access", b->name);
        }
    }
    report_violation("a fault outside every buffer", strsignal(signal));
}

static buffer map_guarded_buffer(const char *name, size_t bytes, bool at_end, int fill_byte) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE), mapped_bytes = (bytes / page + 1) * page;
    unsigned char *mapping =
        mmap(NULL, mapped_bytes + 2 * GUARD_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED ||
        mprotect(mapping + GUARD_BYTES, mapped_bytes, PROT_READ | PROT_WRITE)) {
        report_violation("no memory", name);
    }
    memset(mapping + GUARD_BYTES, fill_byte, mapped_bytes);
    return (buffer){name, mapping + GUARD_BYTES,
                    mapping + GUARD_BYTES + (at_end ? mapped_bytes - bytes : 0), mapped_bytes,
                    bytes};
}

static void check_margins(const buffer *b, int fill_byte) {
    const unsigned char *byte = b->data == b->pages ? b->data + b->bytes : b->pages;
    for (size_t remaining = b->mapped_bytes - b->bytes; remaining; --remaining) {
        if (*byte++ != fill_byte) report_violation("a write beside the buffer", b->name);
    }
}

static void check_status(nb_status status, nb_session *session) {
    if (status == NB_OK) return;
    fprintf(stderr, "%s\n", nb_message(session));
    nb_close(session);
    exit(status);
}

static size_t count_bytes(const nb_tensor *tensor, const size_t *shape) {
    size_t bytes = nb_type_bytes(tensor->type);
    for (size_t axis = 0; axis < tensor->rank; ++axis) bytes *= shape[axis];
    return bytes;
}

static void read_exactly(void *data, size_t bytes, FILE *file) {
    if (fread(data, 1, bytes, file) != bytes) report_violation("too little data", "INPUTS");
}

static void run_once(nb_session *session, FILE *source, FILE *results, bool at_end, int fill_byte) {
    const size_t input_count = net_model.input_count, tensor_count = buffer_count - 1;
    void *pointers[tensor_count + 1];
    size_t status = NB_OK;
    for (size_t i = 0; i < input_count; ++i) {
        const nb_tensor *tensor = &net_model.inputs[i];
        size_t shape[tensor->rank + 1];
        read_exactly(shape, tensor->rank * sizeof *shape, source);
        buffers[i] = map_guarded_buffer(tensor->name, count_bytes(tensor, shape), at_end, fill_byte);
        read_exactly(buffers[i].data, buffers[i].bytes, source);
        mprotect(buffers[i].pages, buffers[i].mapped_bytes, PROT_READ);
        if (status == NB_OK) status = nb_set_input_shape(session, i, shape);
    }
    for (size_t i = input_count; i < tensor_count; ++i) {
        const nb_tensor *tensor = &net_model.outputs[i - input_count];
        buffers[i] = map_guarded_buffer(tensor->name, tensor->bytes, at_end, fill_byte);
    }
    for (size_t i = 0; i < tensor_count; ++i) pointers[i] = buffers[i].data;
    if (status == NB_OK)
        status = nb_run(session, (const void *const *)pointers, pointers + input_count);

    fwrite(&status, sizeof status, 1, results);
    if (status != NB_OK) fprintf(results, "%s\n", nb_message(session));
    for (size_t i = 0; status == NB_OK && i < net_model.output_count; ++i) {
        const nb_tensor *tensor = &net_model.outputs[i];
        const size_t *shape = nb_get_output_shape(session, i);
        if (tensor->rank) fwrite(shape, sizeof *shape, tensor->rank, results);
        fwrite(pointers[input_count + i], 1, count_bytes(tensor, shape), results);
    }
    for (size_t i = 0; i < tensor_count; ++i) {
        if (i >= input_count) check_margins(&buffers[i], fill_byte);
        munmap(buffers[i].pages - GUARD_BYTES, buffers[i].mapped_bytes + 2 * GUARD_BYTES);
        buffers[i].pages = NULL;
    }
}

typedef struct {
    char *data;
    size_t bytes;
} transcript;

static transcript run_session(const char *input_path, int run_count, nb_options options,
                              bool at_end, int fill_byte) {
    transcript result;
    FILE *source = fopen(input_path, "rb"), *results = open_memstream(&result.data, &result.bytes);
    buffer *arena = &buffers[buffer_count - 1];
    *arena = map_guarded_buffer("the arena", (NET_ARENA_BYTES + 63) / 64 * 64, at_end, fill_byte);

    nb_session session;
    check_status(nb_open(&session, &net_model, arena->data, NET_ARENA_BYTES, &options), &session);
    if (at_end) puts(nb_plan_name(&session));
    for (int run = 0; run < run_count; ++run) run_once(&session, source, results, at_end, fill_byte);
    check_status(nb_close(&session), &session);
    check_margins(arena, fill_byte);
    fclose(source);
    fclose(results);
    return result;
}

int main(int argc, char **argv) {
    if (argc != 6) report_violation("usage", "strict_caller INPUTS OUTPUTS THREADS RUNS SEED");
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = handle_segfault, .sa_flags = SA_SIGINFO},
              NULL);
    buffer_count = net_model.input_count + net_model.output_count + 1;
    buffers = calloc(buffer_count, sizeof *buffers);
    nb_options options = {.threads = (unsigned)atoi(argv[3]), .seed = strtoull(argv[5], NULL, 10)};
    const transcript first = run_session(argv[1], atoi(argv[4]), options, true, 0xff);
    options.threads = 1;
    const transcript second = run_session(argv[1], atoi(argv[4]), options, false, 0x7b);
    for (size_t i = 0; i < first.bytes; ++i) {
        if (i < second.bytes && first.data[i] == second.data[i]) continue;
        fprintf(stderr, "at byte %zu, ", i);
        report_violation("a second session, on one thread with another fill byte, differs",
                         "OUTPUTS");
    }
    FILE *file = fopen(argv[2], "wb");
    fwrite(first.data, 1, first.bytes, file);
    free(first.data);
    free(second.data);
    return fclose(file) ? EXIT_VIOLATION : 0;
}
