/* The ring of result slots. Batches take slots in order, and may give them back in any. */
#include "base/assert.h"
#include "gpu/gpu.h"

typedef struct launch {
    fd_gpu *gpu;
    fd_cu_stream stream;
    const fd_gpu_list *list;
    fd_gpu_batch *batch;
} launch;

typedef struct mapping {
    fd_gpu *gpu;
    const void *pinned;
    fd_cu_pointer mapped;
} mapping;

fd_status fd_gpu_within(fd_gpu *gpu, fd_status (*body)(void *context, fd_error *error),
                        void *context, fd_error *error) {
    const fd_driver *driver = &gpu->driver;
    unsigned mode = FD_CU_STREAM_CAPTURE_MODE_RELAXED;
    fd_cu_context popped = NULL;
    FD_CU(driver, cuCtxPushCurrent_v2, gpu->context);
    const bool is_relaxed = driver->cuThreadExchangeStreamCaptureMode(&mode) == FD_CU_SUCCESS;
    const fd_status status = body(context, error);
    if (is_relaxed) {
        driver->cuThreadExchangeStreamCaptureMode(&mode);
    }
    driver->cuCtxPopCurrent_v2(&popped);
    return status;
}

static size_t first_slot(const fd_gpu_batch *batch) {
    return (size_t)(batch - batch->gpu->batches);
}

/* The kernel is then done with the batch's slots, too. */
static bool has_arrived(fd_gpu_batch *batch) {
    const fd_gpu_result *results = &batch->gpu->results[first_slot(batch)];
    while (batch->arrived < batch->count &&
           __atomic_load_n(&results[batch->arrived].launch, __ATOMIC_ACQUIRE) == batch->number) {
        batch->arrived++;
    }
    return batch->arrived == batch->count;
}

static void reclaim(fd_gpu *gpu) {
    while (gpu->used) {
        fd_gpu_batch *batch = &gpu->batches[gpu->oldest];
        if (!__atomic_load_n(&batch->is_released, __ATOMIC_ACQUIRE) ||
            !(batch->is_over || has_arrived(batch))) {
            return;
        }
        gpu->oldest = (gpu->oldest + batch->slots) % FD_GPU_SLOTS;
        FD_ASSERT(batch->slots <= gpu->used);
        gpu->used -= batch->slots;
    }
    gpu->oldest = 0;
}

static fd_gpu_batch *append(fd_gpu *gpu, fd_gpu_batch batch) {
    fd_gpu_batch *place = &gpu->batches[(gpu->oldest + gpu->used) % FD_GPU_SLOTS];
    /* A batch never wraps, since the kernel takes its slots to be adjacent. */
    FD_ASSERT((size_t)(place - gpu->batches) + batch.slots <= FD_GPU_SLOTS);
    FD_ASSERT(gpu->used + batch.slots <= FD_GPU_SLOTS);
    *place = batch;
    gpu->used += batch.slots;
    return place;
}

/* NULL if there is no room. */
static fd_gpu_batch *reserve(fd_gpu *gpu, const fd_gpu_list *list) {
    const uint32_t slots = (uint32_t)fd_gpu_list_slots(list);
    fd_gpu_batch *batch = NULL;
    pthread_mutex_lock(&gpu->lock);
    reclaim(gpu);
    const uint32_t before_end = FD_GPU_SLOTS - (gpu->oldest + gpu->used) % FD_GPU_SLOTS;
    const uint32_t skipped = slots > before_end ? before_end : 0;
    if (gpu->used + skipped + slots <= FD_GPU_SLOTS) {
        if (skipped) {
            append(gpu, (fd_gpu_batch){.slots = skipped, .is_over = true, .is_released = true});
        }
        batch = append(gpu, (fd_gpu_batch){.gpu = gpu, .slots = slots});
        batch->count = (uint32_t)list->starts.count;
        batch->number = ++gpu->launches;
    }
    pthread_mutex_unlock(&gpu->lock);
    return batch;
}

static fd_status enqueue(const launch *request, fd_error *error) {
    const fd_gpu *gpu = request->gpu;
    const fd_driver *driver = &gpu->driver;
    fd_gpu_batch *batch = request->batch;
    const size_t slot = first_slot(batch);
    batch->stream = request->stream;
    fd_gpu_launch_args args = {.constants = gpu->constants,
                               .sums = gpu->sums + slot * sizeof(fd_gpu_sums),
                               .results = gpu->mapped_results + slot * sizeof(fd_gpu_result),
                               .count = batch->count,
                               .number = batch->number};
    const size_t words = fd_gpu_list_words(request->list);
    if (words <= FD_GPU_SHORT_LIST) {
        fd_gpu_list_write(request->list, args.short_list);
    } else {
        uint64_t *staged = gpu->staged_lists + slot * FD_GPU_SLOT_WORDS;
        args.long_list = gpu->lists + slot * FD_GPU_SLOT_WORDS * sizeof *staged;
        fd_gpu_list_write(request->list, staged);
        FD_CU(driver, cuMemcpyHtoDAsync_v2, args.long_list, staged, words * sizeof *staged,
              request->stream);
    }
    FD_CU(driver, cuLaunchKernel, gpu->kernel, request->list->blocks, 1, 1, FD_GPU_THREADS, 1, 1, 0,
          request->stream, (void *[]){&args}, NULL);
    return FD_OK;
}

static fd_status try_launch(void *context, fd_error *error) {
    launch *request = context;
    unsigned capture = FD_CU_STREAM_CAPTURE_STATUS_NONE;
    FD_CU(&request->gpu->driver, cuStreamIsCapturing, request->stream, &capture);
    if (capture != FD_CU_STREAM_CAPTURE_STATUS_NONE) {
        return FD_FAIL(error, FD_INVALID,
                       "the stream is capturing a CUDA graph, and its tensors have no values yet");
    }
    request->batch = reserve(request->gpu, request->list);
    if (!request->batch) {
        return FD_FAIL(
            error, FD_NO_MEMORY,
            "the ring of %d results was full, since the GPU was that far behind the host",
            FD_GPU_SLOTS);
    }
    const fd_status status = enqueue(request, error);
    if (status != FD_OK) {
        request->batch->is_over = true;
        fd_gpu_release(request->batch);
    }
    return status;
}

fd_status fd_gpu_launch(fd_gpu *gpu, fd_cu_stream stream, const fd_gpu_list *list,
                        fd_gpu_batch **out, fd_error *error) {
    launch request = {gpu, stream, list, NULL};
    const fd_status status = fd_gpu_within(gpu, try_launch, &request, error);
    *out = status == FD_OK ? request.batch : NULL;
    return status;
}

static fd_status probe(void *context, fd_error *error) {
    const fd_gpu *gpu = context;
    const fd_cu_result result = gpu->driver.cuEventQuery(gpu->probe);
    return result == FD_CU_SUCCESS || result == FD_CU_ERROR_NOT_READY
               ? FD_OK
               : fd_driver_failure(&gpu->driver, "cuEventQuery", result, error);
}

fd_status fd_gpu_poll(fd_gpu_batch *batch, fd_error *error) {
    const fd_status status =
        has_arrived(batch) ? FD_OK : fd_gpu_within(batch->gpu, probe, batch->gpu, error);
    batch->is_over = status != FD_OK || has_arrived(batch);
    return status;
}

static fd_status synchronize(void *context, fd_error *error) {
    fd_gpu_batch *batch = context;
    FD_CU(&batch->gpu->driver, cuStreamSynchronize, batch->stream);
    return has_arrived(batch)
               ? FD_OK
               : FD_FAIL(error, FD_INVALID, "the kernel ended without giving all its results");
}

fd_status fd_gpu_await(fd_gpu_batch *batch, fd_error *error) {
    batch->is_over = true;
    return fd_gpu_within(batch->gpu, synchronize, batch, error);
}

void fd_gpu_collect(const fd_gpu_batch *batch, uint32_t index, fd_fingerprint *out) {
    FD_ASSERT(batch->is_over && index < batch->count);
    fd_gpu_read_result(&batch->gpu->results[first_slot(batch) + index], out);
}

void fd_gpu_release(fd_gpu_batch *batch) {
    __atomic_store_n(&batch->is_released, true, __ATOMIC_RELEASE);
}

static fd_status map(void *context, fd_error *error) {
    mapping *request = context;
    FD_CU(&request->gpu->driver, cuMemHostGetDevicePointer_v2, &request->mapped,
          (void *)request->pinned, 0);
    return FD_OK;
}

const void *fd_gpu_map(fd_gpu *gpu, const void *pinned) {
    mapping request = {gpu, pinned, 0};
    return fd_gpu_within(gpu, map, &request, NULL) == FD_OK ? fd_cu_address(request.mapped) : NULL;
}
