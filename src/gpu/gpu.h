/* Fingerprints on a GPU. A launch goes on its caller's stream, and the host sees in its own memory
 * when the results have come. So nothing here holds up the host, or orders one stream after
 * another. */
#ifndef FD_GPU_GPU_H
#define FD_GPU_GPU_H

#include <pthread.h>

#include "gpu/driver.h"
#include "gpu/list.h"

enum { FD_MOST_GPUS = 128 };

/* One launch, from fd_gpu_launch to fd_gpu_release. It owns some adjacent slots of the ring. */
typedef struct fd_gpu_batch {
    struct fd_gpu *gpu;
    fd_cu_stream stream;
    uint64_t number;
    uint32_t slots;
    uint32_t count;   /* of its results */
    uint32_t arrived; /* the first so many */
    bool is_over;
    bool is_released; /* set without the lock */
} fd_gpu_batch;

/* It lasts as long as the process, and threads may share it. */
typedef struct fd_gpu {
    fd_driver driver;
    fd_cu_context context;
    fd_cu_function kernel;
    fd_cu_event probe; /* never waited for: asking about it shows whether the GPU has failed */
    uint32_t most_blocks;
    /* All but the first have a part for each slot. */
    fd_cu_pointer constants;
    fd_cu_pointer sums;
    fd_cu_pointer lists;
    fd_cu_pointer mapped_results;
    const fd_gpu_result *results;
    uint64_t *staged_lists;

    pthread_mutex_t lock; /* over the rest */
    uint32_t oldest;
    uint32_t used;
    uint64_t launches;
    fd_gpu_batch batches[FD_GPU_SLOTS]; /* each at its first slot */
} fd_gpu;

/* The first call for a GPU compiles the kernel, and tests it against the CPU's. Later ones give the
 * same answer at once. */
fd_status fd_gpu_open(uint32_t index, fd_gpu **out, fd_error *error);

/* FD_NO_MEMORY if the ring has no room, and FD_INVALID if the stream is capturing a graph. */
fd_status fd_gpu_launch(fd_gpu *gpu, fd_cu_stream stream, const fd_gpu_list *list,
                        fd_gpu_batch **out, fd_error *error);
/* Sets `is_over` if the results are there, or if they never will be, which is a failure. */
fd_status fd_gpu_poll(fd_gpu_batch *batch, fd_error *error);
/* The same, but waits until then. */
fd_status fd_gpu_await(fd_gpu_batch *batch, fd_error *error);
void fd_gpu_collect(const fd_gpu_batch *batch, uint32_t index, fd_fingerprint *out);
/* If it is not over, its slots stay taken until it is. */
void fd_gpu_release(fd_gpu_batch *batch);

/* Where the GPU sees page-locked memory of the host's; NULL if it does not. */
const void *fd_gpu_map(fd_gpu *gpu, const void *pinned);

/* Runs `body` in the GPU's context, and in a mode in which it spoils no other stream's capture. */
fd_status fd_gpu_within(fd_gpu *gpu, fd_status (*body)(void *context, fd_error *error),
                        void *context, fd_error *error);

/* Launches, waits and collects, on a stream that the caller may wait for. Call it under
 * fd_catch_oom.
 */
fd_status fd_gpu_fingerprint(fd_gpu *gpu, fd_arena *arena, fd_cu_stream stream,
                             const fd_tensor *tensors, size_t count, fd_detail detail,
                             fd_fingerprint *out, fd_error *error);

/* copy.c: waits for the stream. FD_INVALID if that is capturing a graph. */
fd_status fd_gpu_copy_to_host(fd_gpu *gpu, fd_cu_stream stream, void *to, const void *from,
                              size_t size, fd_error *error);

/* self_test.c: `scratch` is FD_GPU_TEST_BYTES of the GPU's memory. Call it under fd_catch_oom. */
enum { FD_GPU_TEST_BYTES = 1 << 18 };
fd_status fd_gpu_self_test(fd_gpu *gpu, fd_arena *arena, fd_cu_stream stream, fd_cu_pointer scratch,
                           fd_error *error);

#endif
