/* Makes a GPU ready, once. Loading a module and allocating may wait for the GPU; nothing later
 * does.
 */
#include <stdlib.h>
#include <string.h>

#include "gpu/compile.h"
#include "gpu/gpu.h"

typedef struct outcome {
    fd_status status;
    fd_error error;
    fd_gpu gpu;
} outcome;

typedef struct start {
    fd_gpu *gpu;
    fd_arena arena;
    int device;
    fd_cu_stream stream; /* our own, which no other stream waits for */
} start;

static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
static outcome *outcomes[FD_MOST_GPUS];

static fd_status load_kernel(start *job, fd_error *error) {
    fd_gpu *gpu = job->gpu;
    const fd_driver *driver = &gpu->driver;
    int major = 0;
    int minor = 0;
    int processors = 0;
    int blocks_in_each = 0;
    FD_CU(driver, cuDeviceGetAttribute, &major, FD_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
          job->device);
    FD_CU(driver, cuDeviceGetAttribute, &minor, FD_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
          job->device);
    FD_CU(driver, cuDeviceGetAttribute, &processors, FD_CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
          job->device);
    const char *image = NULL;
    fd_cu_module module = NULL;
    FD_TRY(fd_gpu_compile(&job->arena, 10 * major + minor, &image, error));
    FD_CU(driver, cuModuleLoadData, &module, image);
    FD_CU(driver, cuModuleGetFunction, &gpu->kernel, module, FD_GPU_KERNEL_NAME);
    FD_CU(driver, cuOccupancyMaxActiveBlocksPerMultiprocessor, &blocks_in_each, gpu->kernel,
          FD_GPU_THREADS, 0);
    gpu->most_blocks = (uint32_t)(processors * (blocks_in_each ? blocks_in_each : 1));
    return FD_OK;
}

/* Not from PyTorch's allocator, so that the job's tensors lie where they would without us. */
static fd_status allocate(start *job, fd_error *error) {
    fd_gpu *gpu = job->gpu;
    const fd_driver *driver = &gpu->driver;
    const size_t sum_bytes = FD_GPU_SLOTS * sizeof(fd_gpu_sums);
    const size_t list_bytes = FD_GPU_SLOTS * sizeof(uint64_t) * FD_GPU_SLOT_WORDS;
    const size_t result_bytes = FD_GPU_SLOTS * sizeof(fd_gpu_result);
    FD_CU(driver, cuMemAlloc_v2, &gpu->sums, sum_bytes + list_bytes + sizeof(fd_gpu_constants));
    gpu->lists = gpu->sums + sum_bytes;
    gpu->constants = gpu->lists + list_bytes;
    void *pinned = NULL;
    FD_CU(driver, cuMemHostAlloc, &pinned, result_bytes + list_bytes, FD_CU_MEMHOSTALLOC_DEVICEMAP);
    FD_CU(driver, cuMemHostGetDevicePointer_v2, &gpu->mapped_results, pinned, 0);
    gpu->results = memset(pinned, 0, result_bytes);
    gpu->staged_lists = (uint64_t *)((char *)pinned + result_bytes);

    fd_gpu_constants *constants = FD_NEW(&job->arena, fd_gpu_constants, 1);
    fd_gpu_fill_constants(constants);
    FD_CU(driver, cuMemcpyHtoDAsync_v2, gpu->constants, constants, sizeof *constants, job->stream);
    FD_CU(driver, cuMemsetD8Async, gpu->sums, 0, sum_bytes, job->stream);
    FD_CU(driver, cuEventCreate, &gpu->probe, FD_CU_EVENT_DISABLE_TIMING);
    FD_CU(driver, cuEventRecord, gpu->probe, job->stream);
    return FD_OK;
}

static fd_status prepare(void *context, fd_error *error) {
    start *job = context;
    FD_TRY(load_kernel(job, error));
    FD_TRY(allocate(job, error));
    /* The test needs few slots, so the last slots' lists can hold its tensors. */
    const fd_cu_pointer scratch = job->gpu->constants - FD_GPU_TEST_BYTES;
    return fd_gpu_self_test(job->gpu, &job->arena, job->stream, scratch, error);
}

static fd_status prepare_on_own_stream(void *context, fd_error *error) {
    start *job = context;
    const fd_driver *driver = &job->gpu->driver;
    FD_CU(driver, cuStreamCreate, &job->stream, FD_CU_STREAM_NON_BLOCKING);
    const fd_status status = fd_catch_oom(prepare, job, error);
    driver->cuStreamSynchronize(job->stream);
    driver->cuStreamDestroy_v2(job->stream);
    fd_arena_free(&job->arena);
    return status;
}

static fd_status start_gpu(fd_gpu *gpu, uint32_t index, fd_error *error) {
    start job = {.gpu = gpu};
    pthread_mutex_init(&gpu->lock, NULL);
    FD_TRY(fd_load_driver(&gpu->driver, error));
    FD_CU(&gpu->driver, cuDeviceGet, &job.device, (int)index);
    FD_CU(&gpu->driver, cuDevicePrimaryCtxRetain, &gpu->context, job.device);
    return fd_gpu_within(gpu, prepare_on_own_stream, &job, error);
}

static outcome *start_once(uint32_t index) {
    pthread_mutex_lock(&starting);
    outcome *known = outcomes[index];
    if (!known) {
        known = calloc(1, sizeof *known);
        if (known) {
            known->status = start_gpu(&known->gpu, index, &known->error);
            __atomic_store_n(&outcomes[index], known, __ATOMIC_RELEASE);
        }
    }
    pthread_mutex_unlock(&starting);
    return known;
}

fd_status fd_gpu_open(uint32_t index, fd_gpu **out, fd_error *error) {
    if (index >= FD_MOST_GPUS) {
        return FD_FAIL(error, FD_INVALID, "there is no GPU %u; the most is %d", index,
                       FD_MOST_GPUS - 1);
    }
    outcome *known = __atomic_load_n(&outcomes[index], __ATOMIC_ACQUIRE);
    known = known ? known : start_once(index);
    if (!known) {
        return FD_OUT_OF_MEMORY(error);
    }
    if (known->status != FD_OK) {
        return FD_FAIL(error, known->status, "tensors on GPU %u cannot be fingerprinted: %.900s",
                       index, known->error.message);
    }
    *out = &known->gpu;
    return FD_OK;
}
