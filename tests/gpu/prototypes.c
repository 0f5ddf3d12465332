/* This compiles only if what gpu/driver.h declares agrees with NVIDIA's headers. */
#include "gpu/driver.h"

#include <cuda.h>
#if __has_include(<nvrtc.h>)
#include <nvrtc.h>
#endif

/* A name that the header turns into another is an old version of the function. */
#define TEXT(name) #name
#define CHECK_FUNCTION(name, ...)                                                               \
    _Static_assert(__builtin_types_compatible_p(__typeof__(name), fd_cu_result(__VA_ARGS__)) && \
                       sizeof(#name) == sizeof(TEXT(name)),                                     \
                   #name);
#define CHECK_CONSTANT(ours, theirs) _Static_assert((long)(ours) == (long)(theirs), #theirs);
#define CHECK_NAMESAKE(name) _Static_assert((long)FD_##name == (long)(name), #name);

FD_DRIVER_FUNCTIONS(CHECK_FUNCTION)
#if __has_include(<nvrtc.h>)
FD_NVRTC_FUNCTIONS(CHECK_FUNCTION)
#endif

CHECK_CONSTANT(FD_CU_SUCCESS, CUDA_SUCCESS)
CHECK_CONSTANT(FD_CU_ERROR_NOT_READY, CUDA_ERROR_NOT_READY)
CHECK_NAMESAKE(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
CHECK_NAMESAKE(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
CHECK_NAMESAKE(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
CHECK_NAMESAKE(CU_MEMHOSTALLOC_DEVICEMAP)
CHECK_NAMESAKE(CU_EVENT_DISABLE_TIMING)
CHECK_NAMESAKE(CU_STREAM_NON_BLOCKING)
CHECK_NAMESAKE(CU_STREAM_CAPTURE_STATUS_NONE)
CHECK_NAMESAKE(CU_STREAM_CAPTURE_MODE_RELAXED)
