#include "messages.h"

void nb_append_text(char *buffer, const char *text)
{
    size_t length = 0;
    while (buffer[length])
        length++;
    while (*text && length < NB_MESSAGE_BYTES - 1)
        buffer[length++] = *text++;
    buffer[length] = '\0';
}

void nb_append_number(char *buffer, size_t number)
{
    if (number >= 10)
        nb_append_number(buffer, number / 10);
    nb_append_text(buffer, (const char[]){(char)('0' + number % 10), '\0'});
}

void nb_set_text(char *buffer, const char *text)
{
    buffer[0] = '\0';
    nb_append_text(buffer, text);
}

nb_status nb_fail(nb_session *session, nb_status status, const char *subject,
                  const char *detail)
{
    nb_set_text(session->message, subject);
    if (detail) {
        nb_append_text(session->message, ": ");
        nb_append_text(session->message, detail);
    }
    return status;
}

const char *nb_message(const nb_session *session)
{
    return session ? session->message : "there is no session";
}

const char *nb_status_text(nb_status status)
{
    switch (status) {
    case NB_OK:
        return "success";
    case NB_ERROR_ABI:
        return "the model and the runtime come from different versions of nbuild";
    case NB_ERROR_ARGUMENT:
        return "an argument is not valid";
    case NB_ERROR_ARENA:
        return "the arena is too small or misaligned";
    case NB_ERROR_CPU:
        return "this CPU lacks instructions that the model uses";
    case NB_ERROR_UNAVAILABLE:
        return "the backend has no driver or device here";
    case NB_ERROR_BACKEND:
        return "the backend failed";
    case NB_ERROR_INDEX:
        return "an index is out of range";
    case NB_ERROR_OVERFLOW:
        return "fp16 overflow: a value exceeds 65504. Build with a --sample as large as this "
               "input, or without --precision fp16";
    case NB_ERROR_SHAPE:
        return "a run-time extent is out of its bounds, or contradicts another";
    }
    return "unknown status";
}
