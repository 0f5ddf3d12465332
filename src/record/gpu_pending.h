/* The fingerprints that a call asks of GPUs. Its tensors gather in a list, which is launched after
 * the op, and also before it if the host says so. */
#ifndef FD_RECORD_GPU_PENDING_H
#define FD_RECORD_GPU_PENDING_H

#include "gpu/gpu.h"
#include "trace/writer.h"

typedef FD_VECTOR(fd_gpu_batch *) fd_gpu_batches;

typedef struct fd_gpu_pending {
    fd_gpu *gpu; /* these three are the list's */
    fd_cu_stream stream;
    size_t first_access;
    fd_gpu_list list;
    fd_gpu_batches batches; /* their results belong to the op's pending accesses, in order */
} fd_gpu_pending;

/* Whether the operand is one for a GPU to read. */
bool fd_is_gpu_operand(const fd_call *call, const fd_operand *operand);
/* Makes the list one that can take the operand. Returns where the GPU sees its data, or NULL. */
const void *fd_pending_prepare(fd_call *call, const fd_operand *operand);
/* Then adds it, as the access that the op is given next. It needs the recorder's lock. */
void fd_pending_add(fd_call *call, const fd_tensor *tensor, fd_device device, fd_detail detail,
                    fd_new_access *access);
void fd_pending_launch(fd_call *call);
/* Gives up what a call that never ended has asked for. */
void fd_pending_forget(fd_gpu_pending *gpu_pending);

#endif
