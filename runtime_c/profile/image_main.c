/* The entry point of a traced bare-metal image. It runs the model once, on the inputs in the host's
 * file inputs.bin. NB_MODEL, NB_THREADS and NB_MEMORY_BYTES are defined on the command line, as is
 * NB_HAS_DIMS for a bundle with run-time shapes: a released runtime has no API for those. */
#include "baremetal/console.h"
#include "baremetal/host.h"
#include "observer.h"
#ifdef NB_HAS_DIMS
#include "stream.h"
#endif

enum { ALIGNMENT = 64 };

extern const nb_model NB_MODEL;

/* In a library built for Linux, the compiler replaces string loops with calls to strlen. */
size_t strlen(const char *text)
{
    size_t length = 0;
    while (text[length])
        length++;
    return length;
}

static void require_condition(bool condition, const char *message)
{
    if (!condition) {
        nb_print(message);
        nb_exit(1);
    }
}

static void *allocate_bytes(size_t bytes)
{
    static _Alignas(ALIGNMENT) unsigned char memory[NB_MEMORY_BYTES];
    static size_t used_bytes;
    void *block = memory + used_bytes;
    used_bytes += (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    require_condition(used_bytes <= sizeof memory, "the model's buffers exceed NB_MEMORY_BYTES");
    return block;
}

static void **allocate_tensors(const nb_tensor *tensors, size_t count)
{
    void **buffers = allocate_bytes(count * sizeof *buffers);
    for (size_t i = 0; i < count; i++)
        buffers[i] = allocate_bytes(tensors[i].bytes);
    return buffers;
}

static bool read_input_bytes(void *data, size_t bytes)
{
    static long file = -1;
    if (file < 0)
        file = nb_host_open("inputs.bin", false);
    require_condition(nb_host_read(file, data, bytes), "cannot read inputs.bin");
    return true;
}

static void check_status(const nb_session *session, nb_status status)
{
    require_condition(status == NB_OK, nb_message(session));
}

_Noreturn void nb_main(void)
{
    static nb_session session;
    static const nb_options options = {.threads = NB_THREADS};
    const nb_model *model = &NB_MODEL;
    nb_open_console();
    void *arena = allocate_bytes(model->arena_bytes);
    void **inputs = allocate_tensors(model->inputs, model->input_count);
    void **outputs = allocate_tensors(model->outputs, model->output_count);
    check_status(&session, nb_observed_open(&session, model, arena, model->arena_bytes, &options));
#ifdef NB_HAS_DIMS
    require_condition(nb_read_inputs(&session, inputs, read_input_bytes), nb_message(&session));
#else
    for (size_t i = 0; i < model->input_count; i++)
        read_input_bytes(inputs[i], model->inputs[i].bytes);
#endif
    check_status(&session, nb_observed_run(&session, (const void *const *)inputs, outputs));
#ifdef NB_HAS_DIMS
    nb_observed_close(&session);
#endif
    nb_exit(0);
}
