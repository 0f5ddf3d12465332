/* Fingerprints for a caller that wants them now, and so waits for its stream. */
#include <time.h>

#include "gpu/gpu.h"

enum { MOST_PAUSES = 10000, PAUSE_NANOSECONDS = 1000000 };

typedef struct fingerprint_request {
    fd_gpu *gpu;
    fd_arena arena;
    fd_cu_stream stream;
    const fd_tensor *tensors;
    size_t count;
    fd_detail detail;
    fd_fingerprint *out;
} fingerprint_request;

static fd_status run_list(fd_gpu *gpu, fd_cu_stream stream, const fd_gpu_list *list,
                          fd_fingerprint *out, fd_error *error) {
    fd_gpu_batch *batch = NULL;
    fd_status status = fd_gpu_launch(gpu, stream, list, &batch, error);
    /* A recorder may have filled the ring, and its thread empties it. */
    for (int pauses = 0; status == FD_NO_MEMORY && pauses < MOST_PAUSES; pauses++) {
        nanosleep(&(struct timespec){.tv_nsec = PAUSE_NANOSECONDS}, NULL);
        status = fd_gpu_launch(gpu, stream, list, &batch, error);
    }
    FD_TRY(status);
    status = fd_gpu_await(batch, error);
    for (uint32_t i = 0; status == FD_OK && i < batch->count; i++) {
        fd_gpu_collect(batch, i, &out[i]);
    }
    fd_gpu_release(batch);
    return status;
}

fd_status fd_gpu_fingerprint(fd_gpu *gpu, fd_arena *arena, fd_cu_stream stream,
                             const fd_tensor *tensors, size_t count, fd_detail detail,
                             fd_fingerprint *out, fd_error *error) {
    fd_gpu_list list = {0};
    for (size_t added = 1; added <= count; added++) {
        FD_TRY(fd_gpu_list_add(arena, &list, &tensors[added - 1], detail, gpu->most_blocks, error));
        if (added == count || fd_gpu_list_is_full(&list)) {
            FD_TRY(run_list(gpu, stream, &list, out + added - list.starts.count, error));
            fd_gpu_list_clear(&list);
        }
    }
    return FD_OK;
}

static fd_status serve(void *context, fd_error *error) {
    fingerprint_request *request = context;
    return fd_gpu_fingerprint(request->gpu, &request->arena, request->stream, request->tensors,
                              request->count, request->detail, request->out, error);
}

fd_status fd_fingerprint_on_gpu(const fd_tensor *tensors, size_t count, fd_detail detail,
                                const fd_stream *stream, fd_fingerprint *out, fd_error *error) {
    if (!stream || (count && (!tensors || !out))) {
        return FD_FAIL(error, FD_INVALID,
                       "the tensors, the stream or the results are NULL; pass all three");
    }
    if (detail != FD_DIGEST_ONLY && detail != FD_FULL) {
        return FD_FAIL(error, FD_INVALID, "detail %d is unknown; pass FD_DIGEST_ONLY or FD_FULL",
                       (int)detail);
    }
    fingerprint_request request = {
        .stream = stream->handle, .tensors = tensors, .count = count, .detail = detail, .out = out};
    FD_TRY(fd_gpu_open(stream->device_index, &request.gpu, error));
    const fd_status status = fd_catch_oom(serve, &request, error);
    fd_arena_free(&request.arena);
    return status;
}
