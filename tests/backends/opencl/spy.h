/* Intercepts the backend's OpenCL calls, to count calls and objects and to inject one failure.
 * The program exports these functions, so they take precedence over the library's. */
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "opencl/api.h"

#define CALL_ID(result, name, ...) CALL_##name,
enum { NB_CL_FUNCTIONS(CALL_ID) CALL_COUNT };

static atomic_long call_counts[CALL_COUNT], live_objects, live_blocks, wait_count;
static long calls_until_failure;
static const char *failed_call;

/* All their arguments are integers or pointers, so one signature forwards them all. */
#define NINE_ARGUMENTS(type) type a, type b, type c, type d, type e, type f, type g, type h, type i
typedef intptr_t forwarded_function(NINE_ARGUMENTS(intptr_t));

static intptr_t intercept(int id, const char *name, int count, NINE_ARGUMENTS(intptr_t))
{
    const intptr_t arguments[] = {a, b, c, d, e, f, g, h, i};
    const bool creates = !strncmp(name, "clCreate", 8), releases = !strncmp(name, "clRelease", 9);
    const bool fails = calls_until_failure && !--calls_until_failure;
    if (fails)
        failed_call = name;
    if (fails && creates && arguments[count - 1])
        *(cl_int *)arguments[count - 1] = NB_CL_OUT_OF_RESOURCES;
    if (fails && !releases)
        return creates ? 0 : NB_CL_OUT_OF_RESOURCES;

    const intptr_t result = ((forwarded_function *)dlsym(RTLD_NEXT, name))(NINE_ARGUMENTS());
    const bool is_transfer = id == CALL_EnqueueReadBuffer || id == CALL_EnqueueWriteBuffer;
    call_counts[id]++;
    wait_count += id == CALL_Finish || (is_transfer && (cl_uint)c);
    live_objects += (creates && result) + (id == CALL_EnqueueNDRangeKernel && i) - releases;
    if (id == CALL_GetDeviceInfo && (cl_uint)b == NB_CL_DRIVER_VERSION && d && getenv("SPY_UPDATE"))
        ++*(char *)d;
    return fails ? NB_CL_OUT_OF_RESOURCES : result;
}

#define GET_TENTH_ARGUMENT(a, b, c, d, e, f, g, h, i, count, ...) count
#define WRAPPER(result, name, ...)                                                                 \
    intptr_t cl##name(NINE_ARGUMENTS(intptr_t))                                                    \
    {                                                                                              \
        const int count = GET_TENTH_ARGUMENT(__VA_ARGS__, 9, 8, 7, 6, 5, 4, 3, 2, 1);              \
        return intercept(CALL_##name, "cl" #name, count, NINE_ARGUMENTS());                        \
    }
NB_CL_FUNCTIONS(WRAPPER)

/* The linker's --wrap sends the backend's own allocations here, and not the driver's. */
void *__real_malloc(size_t), *__real_calloc(size_t, size_t), __real_free(void *);

void *__wrap_malloc(size_t bytes)
{
    live_blocks++;
    return __real_malloc(bytes);
}

void *__wrap_calloc(size_t count, size_t bytes)
{
    live_blocks++;
    return __real_calloc(count, bytes);
}

void __wrap_free(void *block)
{
    live_blocks -= block != NULL;
    __real_free(block);
}
