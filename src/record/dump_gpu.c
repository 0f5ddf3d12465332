/* Brings a GPU's tensor to the host. Unlike a fingerprint this waits for the op's stream, which can
 * hide a race; but only an op that is to be saved comes here. */
#include "record/dumper.h"
#include "trace/extent.h"

typedef struct download {
    fd_gpu *gpu;
    fd_cu_stream stream;
    const char *from;
    char *to; /* NULL for pinned memory of the host's, which only has to be waited for */
    size_t bytes;
    bool is_capturing;
} download;

static fd_status copy_and_wait(void *context, fd_error *error) {
    download *job = context;
    const fd_driver *driver = &job->gpu->driver;
    unsigned capture = FD_CU_STREAM_CAPTURE_STATUS_NONE;
    FD_CU(driver, cuStreamIsCapturing, job->stream, &capture);
    job->is_capturing = capture != FD_CU_STREAM_CAPTURE_STATUS_NONE;
    if (job->is_capturing) {
        return FD_OK;
    }
    if (job->to) {
        FD_CU(driver, cuMemcpyDtoHAsync_v2, job->to, (fd_cu_pointer)job->from, job->bytes,
              job->stream);
    }
    FD_CU(driver, cuStreamSynchronize, job->stream);
    return FD_OK;
}

fd_status fd_fetch_from_gpu(const fd_call *call, const fd_operand *operand, fd_arena *arena,
                            const void **data, fd_error *error) {
    const bool is_on_host = operand->device == FD_CPU;
    const uint32_t device = is_on_host ? call->stream.device_index : operand->device_index;
    const bool has_own_stream = call->has_stream && call->stream.device_index == device;
    const fd_span hull = fd_tensor_hull(&operand->tensor, 0);
    download job = {.stream = has_own_stream ? call->stream.handle
                                             : call->recorder->streams->current(device),
                    .from = (const char *)operand->tensor.data + hull.start,
                    .bytes = (size_t)(hull.end - hull.start)};
    job.to = is_on_host ? NULL : FD_NEW(arena, char, job.bytes);
    FD_TRY(fd_gpu_open(device, &job.gpu, error));
    FD_TRY(fd_gpu_within(job.gpu, copy_and_wait, &job, error));
    const void *fetched = is_on_host ? operand->tensor.data : job.to - hull.start;
    *data = job.is_capturing ? NULL : fetched;
    return FD_OK;
}
