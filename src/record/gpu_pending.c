#include "record/gpu_pending.h"

#include "record/recorder.h"
#include "trace/extent.h"

/* The host's memory comes over a bus, which a few thread blocks fill. More would only keep the
 * job's kernels on other streams off the GPU's processors. An H100 gets about 16. */
enum { BUS_SHARE_OF_BLOCKS = 32 };

bool fd_is_gpu_operand(const fd_call *call, const fd_operand *operand) {
    const bool is_copied = call->is_queued && operand->storage && operand->storage->is_pinned;
    const fd_span hull = fd_tensor_hull(&operand->tensor, 0);
    return (operand->device == FD_CUDA || is_copied) && hull.start < hull.end;
}

const void *fd_pending_prepare(fd_call *call, const fd_operand *operand) {
    fd_gpu_pending *gpu_pending = &call->gpu_pending;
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
    if (gpu != gpu_pending->gpu || fd_gpu_list_is_full(&gpu_pending->list)) {
        fd_pending_launch(call);
    }
    if (!gpu_pending->list.starts.count) {
        const bool is_own = call->has_stream && call->stream.device_index == device;
        gpu_pending->gpu = gpu;
        gpu_pending->stream =
            is_own ? call->stream.handle : call->recorder->streams->current(device);
        gpu_pending->first_access = call->op.accesses.count;
        fd_reuse_note_stream(call->recorder, device, gpu_pending->stream);
    }
    return operand->device == FD_CUDA ? operand->tensor.data
                                      : fd_gpu_map(gpu, operand->tensor.data);
}

void fd_pending_add(fd_call *call, const fd_tensor *tensor, fd_device device, fd_detail detail,
                    fd_new_access *access) {
    fd_gpu_pending *gpu_pending = &call->gpu_pending;
    FD_RESERVE(&call->arena, gpu_pending->batches, gpu_pending->batches.count + 1);
    const uint32_t share = device == FD_CUDA ? 1 : BUS_SHARE_OF_BLOCKS;
    access->is_shard = tensor->global_shape != NULL;
    access->is_pending =
        fd_gpu_list_add(&call->arena, &gpu_pending->list, tensor, detail,
                        (gpu_pending->gpu->most_blocks + share - 1) / share, NULL) == FD_OK;
}

void fd_pending_launch(fd_call *call) {
    fd_gpu_pending *gpu_pending = &call->gpu_pending;
    if (!gpu_pending->list.starts.count) {
        return;
    }
    fd_gpu_batch *batch = NULL;
    fd_error error;
    /* With a full ring the GPU has work for long, so waiting for room does not leave it idle. */
    uint64_t progress = fd_queue_progress(call->recorder);
    while (fd_gpu_launch(gpu_pending->gpu, gpu_pending->stream, &gpu_pending->list, &batch,
                         &error) == FD_NO_MEMORY &&
           fd_queue_await_progress(call->recorder, progress)) {
        progress = fd_queue_progress(call->recorder);
    }
    if (batch) {
        gpu_pending->batches.items[gpu_pending->batches.count++] = batch;
    } else {
        fd_queue_count_lost(call->recorder, gpu_pending->list.starts.count, error.message);
        for (size_t i = gpu_pending->first_access; i < call->op.accesses.count; i++) {
            call->op.accesses.items[i].is_pending = false;
        }
    }
    fd_gpu_list_clear(&gpu_pending->list);
}

void fd_pending_forget(fd_gpu_pending *gpu_pending) {
    fd_gpu_list_clear(&gpu_pending->list);
    while (gpu_pending->batches.count) {
        fd_gpu_release(gpu_pending->batches.items[--gpu_pending->batches.count]);
    }
}
