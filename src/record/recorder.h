/* What the recorder's files share. */
#ifndef FD_RECORD_RECORDER_H
#define FD_RECORD_RECORDER_H

#include <pthread.h>

#include "record/gpu_pending.h"
#include "record/position.h"
#include "record/reuse.h"
#include "record/streams.h"
#include "record/tokens.h"
#include "record/write_queue.h"
#include "trace/writer.h"

/* A tensor of a collective in flight. It keeps its own copy of the shape and strides. */
typedef struct fd_buffer {
    fd_operand operand;
    bool is_result;
} fd_buffer;

typedef struct fd_inflight {
    fd_arena arena;
    uint64_t serial;
    uint64_t step;
    uint64_t sequence;
    fd_launch launch;
    fd_place place;
    FD_VECTOR(fd_buffer) buffers;
    bool is_on_gpu;
} fd_inflight;

struct fd_recorder {
    pthread_mutex_t lock; /* over all below and every fd_storage; never held while fingerprinting */
    fd_status status;
    fd_error error;
    fd_host host;
    bool is_light; /* only marks and collectives are reported */
    const char *folder;
    fd_writer writer;
    uint64_t step; /* the writer's step and count are behind these while ops are queued */
    uint64_t op_count;
    fd_write_queue write_queue;
    fd_position position;
    fd_streams *streams; /* NULL unless they are followed */
    fd_token_passes token_passes;
    fd_reuse reuse;
    fd_arena scratch;
    fd_map masked_texts; /* the string of each argument's text, by the hash of that */
    fd_map stored_sources;
    fd_map launch_counts;
    FD_VECTOR(fd_inflight) inflight_ops; /* oldest first */
    struct fd_dumper *dumper;            /* NULL unless tensors are to be saved */
};

struct fd_call {
    fd_arena arena;
    fd_recorder *recorder;
    fd_new_op op;
    fd_inflight inflight; /* of a launch, until the call ends */
    fd_begun begun;
    fd_gpu_pending gpu_pending;
    fd_stream stream;
    size_t first_rows; /* the first size of its first tensor */
    uint64_t epoch;    /* in which it began, if it is trusted; else 0 */
    bool has_read;
    bool has_kept; /* a fingerprint for reuse */
    bool has_stream;
    bool is_queued;       /* the host said so, and named the stream */
    bool orders_stream;   /* a wait that the current stream makes */
    struct fd_dump *dump; /* NULL unless this op's tensors may be saved */
};

static inline fd_evidence fd_evidence_of(const fd_fingerprint *print, bool is_shard) {
    if ((print->flags & FD_HAS_BYTES) && !is_shard) {
        return FD_BYTES;
    }
    return print->flags & FD_HAS_STATISTICS ? FD_STATISTICS : FD_DIGEST;
}

/* Runs `body` under the lock, unless the recording has stopped, and stops it if `body` fails. */
bool fd_locked(fd_recorder *recorder, fd_status (*body)(void *context, fd_error *error),
               void *context);

/* These three need the lock. */
void fd_inflight_add_buffer(fd_inflight *inflight, const fd_operand *operand, bool is_result);
void fd_inflight_launch(fd_recorder *recorder, fd_call *call);
void fd_inflight_release(fd_inflight *inflight);

/* The number of the next launch among its group's, or its channel's. It needs the lock. */
uint64_t fd_inflight_sequence(fd_recorder *recorder, const fd_launch *launch);
/* `operand` is about to be used: ends the launches on it whose waits we cannot see. Returns whether
 * another launch may still be writing to it. */
bool fd_inflight_before_use(fd_recorder *recorder, const fd_operand *operand,
                            const fd_place *place);
/* The GPUs have finished their collectives, so the job need not wait for them. It needs the lock.
 */
void fd_inflight_lose_gpu_waits(fd_recorder *recorder);
/* With no ops there is no next use of a result, so the end of a step stands for it. */
void fd_inflight_infer_waits(fd_recorder *recorder);
/* Forgets launches that nothing has waited for in several steps. It needs the lock. */
void fd_inflight_expire(fd_recorder *recorder);

#endif
