#define _GNU_SOURCE
#include "api.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>

#ifndef RTLD_DEEPBIND
#define RTLD_DEEPBIND 8 /* the value in glibc, for an archive built with musl; musl ignores it */
#endif

struct nb_cl_api nb_cl;

/* The library is never closed, since drivers leave threads and exit handlers. RTLD_DEEPBIND
 * keeps a driver's calls of its own API from binding to an ICD loader that was opened earlier. */
nb_status nb_cl_open_library(nb_session *session, const char *name, bool is_global)
{
    void *library = dlopen(name, RTLD_NOW | (is_global ? RTLD_GLOBAL : RTLD_DEEPBIND));
    if (!library)
        return nb_cl_fail(session, NB_ERROR_UNAVAILABLE, "there is no driver: %s", dlerror());
    void *scope = is_global ? RTLD_DEFAULT : library;
#define LOAD_FUNCTION(result, function, ...)                                                       \
    if (!(nb_cl.function = (result (*)(__VA_ARGS__))dlsym(scope, "cl" #function)))                 \
        return nb_cl_fail(session, NB_ERROR_UNAVAILABLE, "%s lacks cl%s", name, #function);
    NB_CL_FUNCTIONS(LOAD_FUNCTION)
    return NB_OK;
}

nb_status nb_cl_fail(nb_session *session, nb_status status, const char *format, ...)
{
    char text[NB_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    for (char *character = text; *character; character++)
        *character = *character == '\n' ? ' ' : *character;
    return nb_fail(session, status, "opencl", text);
}

nb_status nb_cl_check(nb_session *session, const char *function_name, cl_int error)
{
    switch (error) {
    case NB_CL_SUCCESS:
        return NB_OK;
#define ERROR_CASE(name, value)                                                                    \
    case value:                                                                                    \
        return nb_cl_fail(session, NB_ERROR_BACKEND, "%s failed with CL_%s", function_name, #name);
        NB_CL_ERRORS(ERROR_CASE)
    }
    return nb_cl_fail(session, NB_ERROR_BACKEND, "%s failed with error %d", function_name,
                      (int)error);
}
