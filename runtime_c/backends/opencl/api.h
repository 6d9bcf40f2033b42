/* The subset of OpenCL 1.2 that the backend calls. It is declared here and loaded at run time,
 * so that a build needs no SDK and a bundle starts on a board without a driver. */
#ifndef NB_OPENCL_API_H
#define NB_OPENCL_API_H

#include "nbuild_backend.h"

typedef int32_t cl_int;
typedef uint32_t cl_uint;
typedef uint64_t cl_ulong;
typedef struct _cl_platform_id *cl_platform_id;
typedef struct _cl_device_id *cl_device_id;
typedef struct _cl_context *cl_context;
typedef struct _cl_command_queue *cl_command_queue;
typedef struct _cl_mem *cl_mem;
typedef struct _cl_program *cl_program;
typedef struct _cl_kernel *cl_kernel;
typedef struct _cl_event *cl_event;

#define NB_CL_CONSTANTS(X)                                                                         \
    X(SUCCESS, 0)                                                                                  \
    X(TRUE, 1)                                                                                     \
    X(DEVICE_TYPE_CPU, 1 << 1)                                                                     \
    X(DEVICE_TYPE_GPU, 1 << 2)                                                                     \
    X(DEVICE_TYPE_ACCELERATOR, 1 << 3)                                                             \
    X(FP_CORRECTLY_ROUNDED_DIVIDE_SQRT, 1 << 7)                                                    \
    X(QUEUE_PROFILING_ENABLE, 1 << 1)                                                              \
    X(MEM_READ_WRITE, 1 << 0)                                                                      \
    X(MEM_READ_ONLY, 1 << 2)                                                                       \
    X(MEM_COPY_HOST_PTR, 1 << 5)                                                                   \
    X(DEVICE_TYPE, 0x1000)                                                                         \
    X(DEVICE_SINGLE_FP_CONFIG, 0x101B)                                                             \
    X(DEVICE_AVAILABLE, 0x1027)                                                                    \
    X(DEVICE_COMPILER_AVAILABLE, 0x1028)                                                           \
    X(DEVICE_NAME, 0x102B)                                                                         \
    X(DRIVER_VERSION, 0x102D)                                                                      \
    X(DEVICE_VERSION, 0x102F)                                                                      \
    X(DEVICE_EXTENSIONS, 0x1030)                                                                   \
    X(DEVICE_PLATFORM, 0x1031)                                                                     \
    X(CONTEXT_PLATFORM, 0x1084)                                                                    \
    X(PROGRAM_BINARY_SIZES, 0x1165)                                                                \
    X(PROGRAM_BINARIES, 0x1166)                                                                    \
    X(PROGRAM_BUILD_LOG, 0x1183)                                                                   \
    X(KERNEL_WORK_GROUP_SIZE, 0x11B0)                                                              \
    X(PROFILING_COMMAND_START, 0x1282)                                                             \
    X(PROFILING_COMMAND_END, 0x1283)

/* The errors that a correct program can get. Messages give any other by its number. */
#define NB_CL_ERRORS(X)                                                                            \
    X(DEVICE_NOT_FOUND, -1)                                                                        \
    X(DEVICE_NOT_AVAILABLE, -2)                                                                    \
    X(COMPILER_NOT_AVAILABLE, -3)                                                                  \
    X(MEM_OBJECT_ALLOCATION_FAILURE, -4)                                                           \
    X(OUT_OF_RESOURCES, -5)                                                                        \
    X(OUT_OF_HOST_MEMORY, -6)                                                                      \
    X(PROFILING_INFO_NOT_AVAILABLE, -7)                                                            \
    X(BUILD_PROGRAM_FAILURE, -11)                                                                  \
    X(EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST, -14)                                              \
    X(INVALID_WORK_GROUP_SIZE, -54)                                                                \
    X(INVALID_BUFFER_SIZE, -61)                                                                    \
    X(PLATFORM_NOT_FOUND_KHR, -1001)

#define NB_CL_EVENT_ARGS cl_uint, const cl_event *, cl_event *
#define NB_CL_QUERY_ARGS cl_uint, size_t, void *, size_t *
#define NB_CL_FUNCTIONS(X)                                                                         \
    X(cl_int, GetPlatformIDs, cl_uint, cl_platform_id *, cl_uint *)                                \
    X(cl_int, GetDeviceIDs, cl_platform_id, cl_ulong, cl_uint, cl_device_id *, cl_uint *)          \
    X(cl_int, GetDeviceInfo, cl_device_id, NB_CL_QUERY_ARGS)                                       \
    X(cl_context, CreateContext, const intptr_t *, cl_uint, const cl_device_id *,                  \
      void (*)(const char *, const void *, size_t, void *), void *, cl_int *)                      \
    X(cl_command_queue, CreateCommandQueue, cl_context, cl_device_id, cl_ulong, cl_int *)          \
    X(cl_mem, CreateBuffer, cl_context, cl_ulong, size_t, void *, cl_int *)                        \
    X(cl_program, CreateProgramWithSource, cl_context, cl_uint, const char **, const size_t *,     \
      cl_int *)                                                                                    \
    X(cl_program, CreateProgramWithBinary, cl_context, cl_uint, const cl_device_id *,              \
      const size_t *, const unsigned char **, cl_int *, cl_int *)                                  \
    X(cl_int, BuildProgram, cl_program, cl_uint, const cl_device_id *, const char *,               \
      void (*)(cl_program, void *), void *)                                                        \
    X(cl_int, GetProgramInfo, cl_program, NB_CL_QUERY_ARGS)                                        \
    X(cl_int, GetProgramBuildInfo, cl_program, cl_device_id, NB_CL_QUERY_ARGS)                     \
    X(cl_kernel, CreateKernel, cl_program, const char *, cl_int *)                                 \
    X(cl_int, SetKernelArg, cl_kernel, cl_uint, size_t, const void *)                              \
    X(cl_int, GetKernelWorkGroupInfo, cl_kernel, cl_device_id, NB_CL_QUERY_ARGS)                   \
    X(cl_int, EnqueueNDRangeKernel, cl_command_queue, cl_kernel, cl_uint, const size_t *,          \
      const size_t *, const size_t *, NB_CL_EVENT_ARGS)                                            \
    X(cl_int, EnqueueWriteBuffer, cl_command_queue, cl_mem, cl_uint, size_t, size_t, const void *, \
      NB_CL_EVENT_ARGS)                                                                            \
    X(cl_int, EnqueueReadBuffer, cl_command_queue, cl_mem, cl_uint, size_t, size_t, void *,        \
      NB_CL_EVENT_ARGS)                                                                            \
    X(cl_int, EnqueueCopyBuffer, cl_command_queue, cl_mem, cl_mem, size_t, size_t, size_t,         \
      NB_CL_EVENT_ARGS)                                                                            \
    X(cl_int, GetEventProfilingInfo, cl_event, NB_CL_QUERY_ARGS)                                   \
    X(cl_int, Flush, cl_command_queue)                                                             \
    X(cl_int, Finish, cl_command_queue)                                                            \
    X(cl_int, ReleaseEvent, cl_event)                                                              \
    X(cl_int, ReleaseKernel, cl_kernel)                                                            \
    X(cl_int, ReleaseProgram, cl_program)                                                          \
    X(cl_int, ReleaseMemObject, cl_mem)                                                            \
    X(cl_int, ReleaseCommandQueue, cl_command_queue)                                               \
    X(cl_int, ReleaseContext, cl_context)

#define NB_CL_ENUMERATOR(name, value) NB_CL_##name = value,
enum { NB_CL_CONSTANTS(NB_CL_ENUMERATOR) NB_CL_ERRORS(NB_CL_ENUMERATOR) };

#define NB_CL_MEMBER(result, name, ...) result (*name)(__VA_ARGS__);
extern NB_HIDDEN struct nb_cl_api {
    NB_CL_FUNCTIONS(NB_CL_MEMBER)
} nb_cl;

/* Fills `nb_cl` from the library `name`. With `is_global`, lookup uses the global scope, so that
 * preloaded tools such as Oclgrind interpose. Call it under the backend's lock. */
NB_HIDDEN nb_status nb_cl_open_library(nb_session *session, const char *name, bool is_global);

/* Sets the session's message from a format, and returns `status`. */
NB_HIDDEN __attribute__((format(printf, 3, 4))) nb_status
nb_cl_fail(nb_session *session, nb_status status, const char *format, ...);

/* Converts the `error` that an OpenCL function returned to a status and a message. */
NB_HIDDEN nb_status nb_cl_check(nb_session *session, const char *function_name, cl_int error);

#define NB_CL_CALL(session, name, ...) nb_cl_check(session, "cl" #name, nb_cl.name(__VA_ARGS__))

#define NB_CL_TRY(expression)                                                                      \
    do {                                                                                           \
        const nb_status try_status = expression;                                                   \
        if (try_status != NB_OK)                                                                   \
            return try_status;                                                                     \
    } while (0)

/* Each of these returns from the calling function if it fails. */
#define NB_CL_TRY_CALL(...) NB_CL_TRY(NB_CL_CALL(__VA_ARGS__))
#define NB_CL_CREATE(session, object, name, ...)                                                   \
    do {                                                                                           \
        cl_int error;                                                                              \
        object = nb_cl.Create##name(__VA_ARGS__, &error);                                          \
        NB_CL_TRY(nb_cl_check(session, "clCreate" #name, error));                                  \
    } while (0)

/* Releases `object` unless it is NULL. `error` keeps the first failure. */
#define NB_CL_RELEASE(error, name, object)                                                         \
    do {                                                                                           \
        const cl_int release_error = object ? nb_cl.Release##name(object) : NB_CL_SUCCESS;         \
        error = error ? error : release_error;                                                     \
    } while (0)

#endif
