/* `--pipe`: one session that serves requests on standard input, for Python's `Bundle.session`.
 *
 * A request is one byte: 'r' and then the inputs, to run; 'z' to reset; 'q' to quit. A reply is a
 * uint32 length and an error message of that length. After a successful run, the outputs follow.
 * An empty first reply means that the session is open. stream.h has the format of the tensors. */
#ifndef NBUILD_PIPE_H
#define NBUILD_PIPE_H

#include <stdbool.h>

#include "nbuild.h"

/* Takes over standard output for the replies. What OpenCL drivers print to it then goes to standard
 * error. Returns false on failure. */
bool nb_open_reply_stream(void);

/* Serves until 'q' or the end of the input. Returns false after a malformed request or an I/O
 * error. `run` calls nb_run on `inputs` and `outputs`. */
bool nb_serve_requests(nb_session *session, void *const *inputs, void *const *outputs,
                       nb_status (*run)(void));

#endif
