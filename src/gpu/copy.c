/* Brings a GPU's bytes to the host, for a caller that may wait for its stream. */
#include "gpu/gpu.h"

typedef struct copy_request {
    const fd_driver *driver;
    fd_cu_stream stream;
    void *to;
    const void *from;
    size_t size;
} copy_request;

static fd_status copy(void *context, fd_error *error) {
    const copy_request *request = context;
    unsigned capture = FD_CU_STREAM_CAPTURE_STATUS_NONE;
    FD_CU(request->driver, cuStreamIsCapturing, request->stream, &capture);
    if (capture != FD_CU_STREAM_CAPTURE_STATUS_NONE) {
        return FD_FAIL(error, FD_INVALID, "the stream is capturing a graph");
    }
    FD_CU(request->driver, cuMemcpyDtoHAsync_v2, request->to, (uintptr_t)request->from,
          request->size, request->stream);
    FD_CU(request->driver, cuStreamSynchronize, request->stream);
    return FD_OK;
}

fd_status fd_gpu_copy_to_host(fd_gpu *gpu, fd_cu_stream stream, void *to, const void *from,
                              size_t size, fd_error *error) {
    return fd_gpu_within(gpu, copy, &(copy_request){&gpu->driver, stream, to, from, size}, error);
}
