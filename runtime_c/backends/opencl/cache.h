/* A cache of program binaries. I/O errors are ignored, since it only saves time. */
#ifndef NB_OPENCL_CACHE_H
#define NB_OPENCL_CACHE_H

#include "device.h"

/* Returns the binary of `source` for this device and driver, or NULL. The caller frees it. */
NB_HIDDEN unsigned char *nb_cl_cache_read(const char *directory, const nb_cl_device *device,
                                          const char *source, size_t *bytes);

NB_HIDDEN void nb_cl_cache_write(const char *directory, const nb_cl_device *device,
                                 const char *source, const unsigned char *binary, size_t bytes);

#endif
