#include "record/late.h"

#include "record/recorder.h"
#include "trace/extent.h"

bool fd_late_wants(const fd_call *call, const fd_operand *operand) {
    const bool is_copied = call->is_queued && operand->storage && operand->storage->is_pinned;
    const fd_span hull = fd_tensor_hull(&operand->tensor, 0);
    return (operand->device == FD_CUDA || is_copied) && hull.start < hull.end;
}

const void *fd_late_prepare(fd_call *call, const fd_operand *operand) {
    fd_late *late = &call->late;
    const uint32_t device =
        operand->device == FD_CUDA ? operand->device_index : call->stream.device_index;
    fd_gpu *gpu = NULL;
    fd_error error;
    if (!operand->tensor.data) {
        return NULL;
    }
    if (fd_gpu_open(device, &gpu, &error) != FD_OK) {
        fd_recorder_fail(call->recorder, error.message);
        return NULL;
    }
    if (gpu != late->gpu || fd_gpu_list_is_full(&late->list)) {
        fd_late_launch(call);
    }
    if (!late->list.starts.count) {
        const bool is_own = call->has_stream && call->stream.device_index == device;
        late->gpu = gpu;
        late->stream = is_own ? call->stream.handle : call->recorder->streams->current(device);
        late->first_access = call->op.accesses.count;
    }
    return operand->device == FD_CUDA ? operand->tensor.data
                                      : fd_gpu_map(gpu, operand->tensor.data);
}

void fd_late_add(fd_call *call, const fd_tensor *tensor, fd_detail detail, fd_new_access *access) {
    fd_late *late = &call->late;
    FD_RESERVE(&call->arena, late->batches, late->batches.count + 1);
    access->is_shard = tensor->global_shape != NULL;
    access->is_late = fd_gpu_list_add(&call->arena, &late->list, tensor, detail,
                                      late->gpu->most_blocks, NULL) == FD_OK;
}

void fd_late_launch(fd_call *call) {
    fd_late *late = &call->late;
    if (!late->list.starts.count) {
        return;
    }
    fd_gpu_batch *batch = NULL;
    fd_error error;
    /* The ring may be full only because the draining thread is behind. */
    if (fd_gpu_launch(late->gpu, late->stream, &late->list, &batch, &error) == FD_NO_MEMORY) {
        fd_backlog_drain(call->recorder);
        fd_gpu_launch(late->gpu, late->stream, &late->list, &batch, &error);
    }
    if (batch) {
        late->batches.items[late->batches.count++] = batch;
    } else {
        fd_backlog_count_lost(call->recorder, late->list.starts.count, error.message);
        for (size_t i = late->first_access; i < call->op.accesses.count; i++) {
            call->op.accesses.items[i].is_late = false;
        }
    }
    fd_gpu_list_clear(&late->list);
}

void fd_late_forget(fd_late *late) {
    fd_gpu_list_clear(&late->list);
    while (late->batches.count) {
        fd_gpu_release(late->batches.items[--late->batches.count]);
    }
}
