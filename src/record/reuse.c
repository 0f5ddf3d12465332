#include "record/reuse.h"

#include <stdlib.h>

#include "record/recorder.h"

/* In records. About one transformer layer's forward pass, which a residual must outlast. */
enum { LONGEST_REUSE = 64 };
/* A CPU reads less than this in about the time that it takes to look a fingerprint up. */
enum { FEWEST_BYTES_ON_CPU = 16 << 10 };

void fd_reuse_start(fd_reuse *reuse) {
    const char *rereads = getenv("FIRSTDIFF_REREAD");
    reuse->is_off = rereads && *rereads && strcmp(rereads, "0") != 0;
    reuse->epoch = 1;
}

void fd_recorder_expose(fd_recorder *recorder) {
    __atomic_add_fetch(&recorder->reuse.epoch, 1, __ATOMIC_SEQ_CST);
}

static uint64_t epoch_of(const fd_recorder *recorder) {
    return __atomic_load_n(&recorder->reuse.epoch, __ATOMIC_SEQ_CST);
}

void fd_reuse_begin(fd_call *call) {
    fd_reuse *reuse = &call->recorder->reuse;
    const uint32_t thread = call->op.place.thread;
    /* A GPU never gives the fingerprints of a call that was dropped. */
    if (call->has_kept || __atomic_load_n(&reuse->thread, __ATOMIC_SEQ_CST) != thread) {
        __atomic_store_n(&reuse->thread, thread, __ATOMIC_SEQ_CST);
        fd_recorder_expose(call->recorder);
    }
    call->has_kept = call->has_read = false;
    call->epoch = 0;
}

bool fd_call_trust(fd_call *call) {
    call->epoch = call->recorder->reuse.is_off ? 0 : epoch_of(call->recorder);
    return call->epoch;
}

void fd_reuse_end(fd_call *call) {
    const fd_kind kind = call->op.place.kind;
    call->has_kept = false;
    if (!call->epoch && kind != FD_MARK && kind != FD_FIRST_SEEN) {
        fd_recorder_expose(call->recorder);
    }
}

void fd_reuse_note_stream(fd_recorder *recorder, uint32_t device_index, const void *handle) {
    const uintptr_t stream = fd_mix(device_index, (uintptr_t)handle);
    if (__atomic_load_n(&recorder->reuse.stream, __ATOMIC_SEQ_CST) != stream) {
        __atomic_store_n(&recorder->reuse.stream, stream, __ATOMIC_SEQ_CST);
        fd_recorder_expose(recorder);
    }
}

/* A GPU writes pinned memory long after the copy has returned. */
static bool is_private(const fd_recorder *recorder, const fd_storage *storage) {
    return storage && __atomic_load_n(&storage->epoch, __ATOMIC_RELAXED) == epoch_of(recorder) &&
           !storage->is_pinned;
}

static bool is_worth_keeping(const fd_operand *operand) {
    const fd_tensor *tensor = &operand->tensor;
    uint64_t bytes = fd_dtype_size(tensor->dtype);
    for (int dim = 0; dim < tensor->ndim; dim++) {
        bytes *= (uint64_t)tensor->shape[dim];
    }
    return tensor->data && !tensor->global_shape && !operand->sparse && !operand->signs &&
           bytes >= (operand->device == FD_CPU ? FEWEST_BYTES_ON_CPU : FD_EXACT_BYTES + 1);
}

/* Reshaping changes no fingerprint, so dimensions that continue one another count as one. */
static uint64_t hash_elements(const fd_operand *operand) {
    const fd_tensor *tensor = &operand->tensor;
    uint64_t hash = fd_mix(tensor->dtype, (uintptr_t)tensor->data);
    uint64_t length = 1;
    uint64_t stride = 1;
    for (int dim = tensor->ndim; dim-- > 0;) {
        const uint64_t next = tensor->strides ? (uint64_t)tensor->strides[dim] : length;
        if (tensor->shape[dim] > 1 && next != length * stride) {
            hash = fd_mix(fd_mix(hash, length), stride);
            length = 1;
            stride = next;
        }
        length *= (uint64_t)tensor->shape[dim];
    }
    return fd_mix(fd_mix(hash, length), stride);
}

bool fd_reuse_may_find(const fd_call *call, const fd_operand *operand, fd_use use) {
    const fd_place *place = &call->op.place;
    const bool may_reuse = place->kind == FD_MARK ? place->role == FD_MODULE_OUTPUT
                                                  : place->kind == FD_COMPUTE && call->epoch;
    return use == FD_READS && may_reuse && is_private(call->recorder, operand->storage) &&
           is_worth_keeping(operand);
}

static void copy_value(const fd_kept_value *values, fd_new_access *access) {
    const fd_kept_value *value = &values[access->kept % FD_KEPT_FINGERPRINTS];
    /* On a GPU, another thread's op may have ended first and taken the place. */
    const fd_evidence kept = value->number == access->kept ? value->evidence : FD_UNREADABLE;
    access->evidence = kept < access->evidence ? kept : access->evidence;
    access->fingerprint = value->fingerprint;
    access->is_reused = access->evidence != FD_UNREADABLE;
}

static void store_value(fd_kept_value *values, const fd_new_access *access) {
    values[access->kept % FD_KEPT_FINGERPRINTS] =
        (fd_kept_value){access->kept, access->evidence, access->fingerprint};
}

bool fd_reuse_find(fd_call *call, const fd_operand *operand, fd_detail detail,
                   fd_new_access *access) {
    const fd_reuse *reuse = &call->recorder->reuse;
    const uint64_t elements = hash_elements(operand);
    uint64_t number = operand->storage->last_kept;
    while (number && reuse->count - number < FD_KEPT_FINGERPRINTS) {
        const fd_kept *kept = &reuse->kept[number % FD_KEPT_FINGERPRINTS];
        if (kept->elements == elements && (kept->detail == FD_FULL || detail != FD_FULL) &&
            call->recorder->op_count - kept->op_count <= LONGEST_REUSE) {
            call->has_read = access->is_reused = true;
            access->kept = number;
            access->evidence = detail == FD_FULL ? FD_STATISTICS : FD_DIGEST;
            if (operand->device == FD_CPU) {
                copy_value(reuse->on_cpu, access);
                access->kept = 0;
            }
            return true;
        }
        number = kept->earlier;
    }
    return false;
}

/* An op that reads no tensor makes a buffer, which PyTorch's own code may fill through a pointer.
 * And memory that another stream is still writing may have been freed, and given to this op. */
static bool makes_private(const fd_call *call, const fd_operand *operand) {
    return call->epoch && call->has_read && call->op.place.kind == FD_COMPUTE &&
           operand->slot == FD_RESULT_SLOT &&
           (operand->device == FD_CPU || fd_streams_are_quiet(call));
}

void fd_reuse_keep(fd_call *call, const fd_operand *operand, fd_detail detail, bool is_new,
                   fd_new_access *access) {
    fd_recorder *recorder = call->recorder;
    fd_reuse *reuse = &recorder->reuse;
    fd_storage *storage = operand->storage;
    /* We cannot tell when such a device is done with the op's other tensors. */
    if (operand->device != FD_CPU && !(operand->device == FD_CUDA && recorder->streams)) {
        call->epoch = 0;
        return;
    }
    call->has_read |= access->use == FD_READS;
    if (storage && access->use == FD_WRITES) {
        storage->last_kept = 0;
        if (is_new && makes_private(call, operand)) {
            __atomic_store_n(&storage->epoch, call->epoch, __ATOMIC_RELAXED);
        }
    }
    const bool is_taken = access->is_pending || access->evidence >= FD_DIGEST;
    if (!is_taken || !is_private(recorder, storage) || !is_worth_keeping(operand)) {
        return;
    }
    access->kept = ++reuse->count;
    reuse->kept[access->kept % FD_KEPT_FINGERPRINTS] =
        (fd_kept){hash_elements(operand), recorder->op_count, storage->last_kept, detail};
    storage->last_kept = access->kept;
    call->has_kept = true;
    if (operand->device == FD_CPU) {
        store_value(reuse->on_cpu, access);
        access->kept = 0;
    }
}

void fd_reuse_settle(fd_reuse *reuse, fd_new_op *op) {
    for (size_t i = 0; i < op->accesses.count; i++) {
        fd_new_access *access = &op->accesses.items[i];
        if (access->kept && access->is_reused) {
            copy_value(reuse->on_gpu, access);
        } else if (access->kept) {
            store_value(reuse->on_gpu, access);
        }
    }
}
