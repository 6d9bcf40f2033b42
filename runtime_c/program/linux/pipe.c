#define _GNU_SOURCE
#include "pipe.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "stream.h"

static FILE *replies;

bool nb_open_reply_stream(void)
{
    const int descriptor = dup(STDOUT_FILENO);
    return descriptor >= 0 && dup2(STDERR_FILENO, STDOUT_FILENO) >= 0 &&
           (replies = fdopen(descriptor, "wb"));
}

static bool read_request(void *data, size_t bytes)
{
    return fread(data, 1, bytes, stdin) == bytes;
}

static bool write_reply(const void *data, size_t bytes)
{
    return fwrite(data, 1, bytes, replies) == bytes;
}

static void write_status(const nb_session *session, nb_status status)
{
    const char *message = status == NB_OK ? "" : nb_message(session);
    const uint32_t length = (uint32_t)strlen(message);
    write_reply(&length, sizeof length);
    write_reply(message, length);
}

bool nb_serve_requests(nb_session *session, void *const *inputs, void *const *outputs,
                       nb_status (*run)(void))
{
    write_status(session, NB_OK);
    while (fflush(replies) == 0 && !ferror(replies)) {
        const int command = getchar();
        if (command == 'z') {
            write_status(session, nb_reset(session));
            continue;
        }
        if (command != 'r')
            return command == 'q' || feof(stdin);
        if (!nb_read_inputs(session, inputs, read_request))
            return false;
        const nb_status status = run();
        write_status(session, status);
        if (status == NB_OK)
            nb_write_outputs(session, outputs, write_reply);
    }
    return false;
}
