#define _GNU_SOURCE
#include "device.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_PLATFORMS = 16, MAX_DEVICES = 64 };

void *nb_cl_allocate(nb_session *session, size_t bytes)
{
    void *memory = calloc(1, bytes);
    if (!memory)
        nb_cl_fail(session, NB_ERROR_BACKEND, "there is not enough memory for %zu bytes", bytes);
    return memory;
}

/* The caller frees `*text`, even after a failure. */
static nb_status read_device_string(nb_session *session, cl_device_id id, cl_uint parameter,
                                    char **text)
{
    size_t bytes;
    NB_CL_TRY_CALL(session, GetDeviceInfo, id, parameter, 0, NULL, &bytes);
    if (!(*text = nb_cl_allocate(session, bytes + 1)))
        return NB_ERROR_BACKEND;
    return NB_CL_CALL(session, GetDeviceInfo, id, parameter, bytes, *text, NULL);
}

/* Lists the devices of all platforms, skipping a platform that fails. */
static nb_status list_devices(nb_session *session, cl_device_id *ids, cl_uint *count)
{
    const cl_ulong types =
        NB_CL_DEVICE_TYPE_CPU | NB_CL_DEVICE_TYPE_GPU | NB_CL_DEVICE_TYPE_ACCELERATOR;
    cl_platform_id platforms[MAX_PLATFORMS];
    cl_uint platform_count = 0;
    cl_int error = nb_cl.GetPlatformIDs(MAX_PLATFORMS, platforms, &platform_count);
    if (error == NB_CL_PLATFORM_NOT_FOUND_KHR || (!error && !platform_count))
        return nb_cl_fail(session, NB_ERROR_UNAVAILABLE,
                          "there is no driver: libOpenCL finds no platform");
    NB_CL_TRY(nb_cl_check(session, "clGetPlatformIDs", error));
    *count = 0;
    for (cl_uint i = 0; i < platform_count && i < MAX_PLATFORMS && *count < MAX_DEVICES; i++) {
        cl_uint capacity = MAX_DEVICES - *count, found_count = 0;
        error = nb_cl.GetDeviceIDs(platforms[i], types, capacity, ids + *count, &found_count);
        *count += error ? 0 : found_count < capacity ? found_count : capacity;
    }
    if (*count)
        return NB_OK;
    if (error != NB_CL_DEVICE_NOT_FOUND)
        NB_CL_TRY(nb_cl_check(session, "clGetDeviceIDs", error));
    return nb_cl_fail(session, NB_ERROR_UNAVAILABLE, "the driver has no device");
}

/* Lists the devices of the first library that has any; the whole process then uses that library.
 * Board images often ship Arm's driver without an ICD loader, or without its .icd file. */
static nb_status load_driver_and_list_devices(nb_session *session, cl_device_id *ids,
                                              cl_uint *count)
{
    static const struct {
        char name[16];
        bool is_loader;
    } libraries[] = {
        {"libOpenCL.so.1", true}, {"libOpenCL.so", true}, {"libmali.so.1", false},
        {"libmali.so", false},    {"libMali.so", false},
    };
    static bool is_loaded;
    if (is_loaded)
        return list_devices(session, ids, count);
    nb_status first_status = NB_OK;
    char first_message[NB_MESSAGE_BYTES];
    for (size_t i = 0; i < sizeof libraries / sizeof *libraries; i++) {
        nb_status status = nb_cl_open_library(session, libraries[i].name, libraries[i].is_loader);
        if (status == NB_OK && (status = list_devices(session, ids, count)) == NB_OK) {
            is_loaded = true;
            session->message[0] = '\0';
            return NB_OK;
        }
        if (i == 0) {
            first_status = status;
            strcpy(first_message, session->message);
        }
    }
    return nb_fail(session, first_status, first_message, NULL);
}

/* Scores the device against `selector`: 0 if it is unusable or does not match, and most for a
 * GPU. */
static nb_status score_device(nb_session *session, cl_device_id id, cl_uint index,
                              const char *selector, int *score)
{
    cl_ulong type;
    cl_uint is_available, has_compiler;
    NB_CL_TRY_CALL(session, GetDeviceInfo, id, NB_CL_DEVICE_TYPE, sizeof type, &type, NULL);
    NB_CL_TRY_CALL(session, GetDeviceInfo, id, NB_CL_DEVICE_AVAILABLE, sizeof is_available,
                   &is_available, NULL);
    NB_CL_TRY_CALL(session, GetDeviceInfo, id, NB_CL_DEVICE_COMPILER_AVAILABLE, sizeof has_compiler,
                   &has_compiler, NULL);
    const bool is_gpu = type & NB_CL_DEVICE_TYPE_GPU, is_cpu = type & NB_CL_DEVICE_TYPE_CPU;
    nb_status status = NB_OK;
    bool matches;
    if (!*selector) {
        matches = true;
    } else if (!strcasecmp(selector, "gpu") || !strcasecmp(selector, "cpu")) {
        matches = strcasecmp(selector, "gpu") ? is_cpu : is_gpu;
    } else if (!selector[strspn(selector, "0123456789")]) {
        matches = strtoul(selector, NULL, 10) == index;
    } else {
        char *name = NULL;
        status = read_device_string(session, id, NB_CL_DEVICE_NAME, &name);
        matches = status == NB_OK && strcasestr(name, selector);
        free(name);
    }
    *score = !(matches && is_available && has_compiler) ? 0 : is_gpu ? 3 : is_cpu ? 1 : 2;
    return status;
}

nb_status nb_cl_find_device(nb_binding *binding, uintptr_t *device)
{
    nb_session *session = binding->session;
    const char *selector = binding->options->device ? binding->options->device : "";
    if (!strcasecmp(selector, "none"))
        return nb_cl_fail(session, NB_ERROR_UNAVAILABLE, "the device option is 'none'");
    cl_device_id ids[MAX_DEVICES];
    cl_uint count = 0;
    NB_CL_TRY(load_driver_and_list_devices(session, ids, &count));
    int best_score = 0;
    for (cl_uint i = 0; i < count; i++) {
        int score = 0;
        NB_CL_TRY(score_device(session, ids[i], i, selector, &score));
        if (score > best_score)
            best_score = score, *device = (uintptr_t)ids[i];
    }
    if (best_score)
        return NB_OK;
    if (!*selector)
        return nb_cl_fail(session, NB_ERROR_UNAVAILABLE,
                          "no device is available and has a compiler");
    return nb_cl_fail(session, NB_ERROR_UNAVAILABLE,
                      "no usable device matches '%.64s'. Give gpu, cpu, a part of a name that "
                      "`clinfo -l` lists, or a number below %u", selector, (unsigned)count);
}

static nb_status choose_build_options(nb_session *session, nb_cl_device *device)
{
    cl_ulong float_config;
    NB_CL_TRY_CALL(session, GetDeviceInfo, device->id, NB_CL_DEVICE_SINGLE_FP_CONFIG,
                   sizeof float_config, &float_config, NULL);
    const bool has_exact_division = float_config & NB_CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT;
    char *extensions = NULL;
    nb_status status =
        read_device_string(session, device->id, NB_CL_DEVICE_EXTENSIONS, &extensions);
    snprintf(device->options, sizeof device->options, "-cl-std=CL1.2 -w%s%s",
             has_exact_division ? " -cl-fp32-correctly-rounded-divide-sqrt -DNB_HAS_EXACT_DIVISION"
                                : "",
             status == NB_OK && strstr(extensions, "cl_khr_fp16") ? " -DNB_HAS_HALF" : "");
    free(extensions);
    return status;
}

static nb_status open_device(nb_session *session, nb_cl_device *device)
{
    cl_device_id id = device->id;
    NB_CL_TRY(read_device_string(session, id, NB_CL_DEVICE_NAME, &device->name));
    NB_CL_TRY(read_device_string(session, id, NB_CL_DEVICE_VERSION, &device->version));
    NB_CL_TRY(read_device_string(session, id, NB_CL_DRIVER_VERSION, &device->driver));
    if (strverscmp(device->version, "OpenCL 1.2") < 0)
        return nb_cl_fail(session, NB_ERROR_UNAVAILABLE, "%s has %s, and OpenCL 1.2 is needed",
                          device->name, device->version);
    NB_CL_TRY(choose_build_options(session, device));
    intptr_t properties[3] = {NB_CL_CONTEXT_PLATFORM};
    NB_CL_TRY_CALL(session, GetDeviceInfo, id, NB_CL_DEVICE_PLATFORM, sizeof(cl_platform_id),
                   &properties[1], NULL);
    NB_CL_CREATE(session, device->context, Context, properties, 1, &id, NULL, NULL);
    NB_CL_CREATE(session, device->queue, CommandQueue, device->context, id, 0);
    return NB_OK;
}

nb_status nb_cl_create_context(nb_binding *binding)
{
    nb_cl_device *device = nb_cl_allocate(binding->session, sizeof *device);
    if (!device)
        return NB_ERROR_BACKEND;
    binding->context->state = device;
    device->id = (cl_device_id)binding->context->device;
    nb_status status = open_device(binding->session, device);
    if (status != NB_OK)
        nb_cl_destroy_context(binding->context);
    return status;
}

void nb_cl_destroy_context(nb_context *context)
{
    nb_cl_device *device = context->state;
    if (device->queue)
        nb_cl.ReleaseCommandQueue(device->queue);
    if (device->context)
        nb_cl.ReleaseContext(device->context);
    free(device->name);
    free(device->version);
    free(device->driver);
    free(device);
}
