/* The CUDA driver and NVRTC, which are loaded when a tensor on a GPU is first met. These few
 * declarations stand in for NVIDIA's headers, and tests/gpu/prototypes.c checks them against those.
 */
#ifndef FD_GPU_DRIVER_H
#define FD_GPU_DRIVER_H

#include <stddef.h>

#include "base/error.h"

typedef unsigned fd_cu_result;
typedef unsigned long long fd_cu_pointer;
typedef struct CUctx_st *fd_cu_context;
typedef struct CUmod_st *fd_cu_module;
typedef struct CUfunc_st *fd_cu_function;
typedef struct CUstream_st *fd_cu_stream;
typedef struct CUevent_st *fd_cu_event;
typedef struct _nvrtcProgram *fd_nvrtc_program; /* NOLINT(bugprone-reserved-identifier,cert-*) */

enum {
    FD_CU_SUCCESS = 0,
    FD_CU_ERROR_NOT_READY = 600,
    FD_CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
    FD_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
    FD_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
    FD_CU_MEMHOSTALLOC_DEVICEMAP = 2,
    FD_CU_EVENT_DISABLE_TIMING = 2,
    FD_CU_STREAM_NON_BLOCKING = 1,
    FD_CU_STREAM_CAPTURE_STATUS_NONE = 0,
    FD_CU_STREAM_CAPTURE_MODE_RELAXED = 2
};

/* Each is the exported symbol, then the types of its parameters. */
#define FD_DRIVER_FUNCTIONS(X)                                                                    \
    X(cuInit, unsigned)                                                                           \
    X(cuGetErrorString, fd_cu_result, const char **)                                              \
    X(cuDeviceGet, int *, int)                                                                    \
    X(cuDeviceGetAttribute, int *, unsigned, int)                                                 \
    X(cuDevicePrimaryCtxRetain, fd_cu_context *, int)                                             \
    X(cuCtxPushCurrent_v2, fd_cu_context)                                                         \
    X(cuCtxPopCurrent_v2, fd_cu_context *)                                                        \
    X(cuThreadExchangeStreamCaptureMode, unsigned *)                                              \
    X(cuModuleLoadData, fd_cu_module *, const void *)                                             \
    X(cuModuleGetFunction, fd_cu_function *, fd_cu_module, const char *)                          \
    X(cuOccupancyMaxActiveBlocksPerMultiprocessor, int *, fd_cu_function, int, size_t)            \
    X(cuMemAlloc_v2, fd_cu_pointer *, size_t)                                                     \
    X(cuMemHostAlloc, void **, size_t, unsigned)                                                  \
    X(cuMemHostGetDevicePointer_v2, fd_cu_pointer *, void *, unsigned)                            \
    X(cuMemsetD8Async, fd_cu_pointer, unsigned char, size_t, fd_cu_stream)                        \
    X(cuMemcpyHtoDAsync_v2, fd_cu_pointer, const void *, size_t, fd_cu_stream)                    \
    X(cuMemcpyDtoHAsync_v2, void *, fd_cu_pointer, size_t, fd_cu_stream)                          \
    X(cuStreamCreate, fd_cu_stream *, unsigned)                                                   \
    X(cuStreamIsCapturing, fd_cu_stream, unsigned *)                                              \
    X(cuStreamSynchronize, fd_cu_stream)                                                          \
    X(cuStreamDestroy_v2, fd_cu_stream)                                                           \
    X(cuEventCreate, fd_cu_event *, unsigned)                                                     \
    X(cuEventRecord, fd_cu_event, fd_cu_stream)                                                   \
    X(cuEventQuery, fd_cu_event)                                                                  \
    X(cuLaunchKernel, fd_cu_function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
      unsigned, fd_cu_stream, void **, void **)

#define FD_NVRTC_FUNCTIONS(X)                                                  \
    X(nvrtcVersion, int *, int *)                                              \
    X(nvrtcCreateProgram, fd_nvrtc_program *, const char *, const char *, int, \
      const char *const *, const char *const *)                                \
    X(nvrtcCompileProgram, fd_nvrtc_program, int, const char *const *)         \
    X(nvrtcGetProgramLogSize, fd_nvrtc_program, size_t *)                      \
    X(nvrtcGetProgramLog, fd_nvrtc_program, char *)                            \
    X(nvrtcGetCUBINSize, fd_nvrtc_program, size_t *)                           \
    X(nvrtcGetCUBIN, fd_nvrtc_program, char *)                                 \
    X(nvrtcGetPTXSize, fd_nvrtc_program, size_t *)                             \
    X(nvrtcGetPTX, fd_nvrtc_program, char *)                                   \
    X(nvrtcDestroyProgram, fd_nvrtc_program *)

#define FD_DECLARE_POINTER(name, ...) fd_cu_result (*(name))(__VA_ARGS__);

typedef struct fd_driver {
    FD_DRIVER_FUNCTIONS(FD_DECLARE_POINTER)
} fd_driver;

typedef struct fd_nvrtc {
    FD_NVRTC_FUNCTIONS(FD_DECLARE_POINTER)
} fd_nvrtc;

/* A GPU's address, as an fd_tensor holds it. */
static inline const void *fd_cu_address(fd_cu_pointer pointer) {
    return (const void *)pointer; /* NOLINT(performance-no-int-to-ptr) */
}

/* FD_MISSING if the library is not there. One that has been loaded stays so. */
fd_status fd_load_driver(fd_driver *functions, fd_error *error);
fd_status fd_load_nvrtc(fd_nvrtc *functions, fd_error *error);

fd_status fd_driver_failure(const fd_driver *driver, const char *function, fd_cu_result result,
                            fd_error *error);

/* Calls the driver, and returns from the caller if that fails. `error` must be in scope. */
#define FD_CU(driver, function, ...)                                       \
    do {                                                                   \
        const fd_cu_result cu_result = (driver)->function(__VA_ARGS__);    \
        if (cu_result != FD_CU_SUCCESS) {                                  \
            return fd_driver_failure(driver, #function, cu_result, error); \
        }                                                                  \
    } while (0)

#endif
