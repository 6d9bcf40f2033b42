/* String operations on a buffer of NB_MESSAGE_BYTES. Longer text is truncated. */
#ifndef NBUILD_MESSAGES_H
#define NBUILD_MESSAGES_H

#include "nbuild_backend.h"

NB_HIDDEN void nb_set_text(char *buffer, const char *text);
NB_HIDDEN void nb_append_text(char *buffer, const char *text);
NB_HIDDEN void nb_append_number(char *buffer, size_t number);

#endif
