#include "record/reuse.h"

#include <stdlib.h>

#include "record/recorder.h"

/* In records. About one transformer layer's forward pass, which a residual must outlast. */
enum { LONGEST_REUSE = 64 };
/* A CPU reads less than this in about the time that it takes to look a fingerprint up. */
enum { FEWEST_BYTES_ON_CPU = 16 << 10 };
/* An update that is left by an exception is never ended. */
enum { MOST_STATE_WRITES = 1 << 16 };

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

static fd_status begin_update(void *context, fd_error *error) {
    (void)error;
    fd_recorder *recorder = context;
    fd_map_clear(&recorder->reuse.state_places);
    __atomic_store_n(&recorder->reuse.update_epoch, epoch_of(recorder), __ATOMIC_RELAXED);
    return FD_OK;
}

void fd_recorder_begin_update(fd_recorder *recorder) {
    fd_locked(recorder, begin_update, recorder);
}

static bool is_in_update(const fd_call *call) {
    return call->epoch == epoch_of(call->recorder) &&
           call->epoch == __atomic_load_n(&call->recorder->reuse.update_epoch, __ATOMIC_RELAXED);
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

static bool marks_state(const fd_place *place) {
    return place->kind == FD_MARK &&
           (place->role == FD_PARAMETER || place->role == FD_OPTIMIZER_STATE);
}

bool fd_reuse_may_find(const fd_call *call, const fd_operand *operand, fd_use use) {
    const fd_place *place = &call->op.place;
    const bool may_reuse = place->kind == FD_MARK ? place->role == FD_MODULE_OUTPUT
                                                  : place->kind == FD_COMPUTE && call->epoch;
    return use == FD_READS &&
           (marks_state(place) ? is_in_update(call) && operand->storage
                               : may_reuse && is_private(call->recorder, operand->storage)) &&
           is_worth_keeping(operand);
}

static fd_kept_value *value_of(fd_reuse *reuse, const fd_new_access *access, bool is_on_gpu) {
    if (access->state_place) {
        fd_state_write *write = &reuse->state_writes.items[access->state_place - 1];
        return is_on_gpu ? &write->on_gpu : &write->on_cpu;
    }
    return &(is_on_gpu ? reuse->on_gpu : reuse->on_cpu)[access->kept % FD_KEPT_FINGERPRINTS];
}

/* Gives the access the kept fingerprint that it reuses, or keeps its own. */
static void settle(fd_reuse *reuse, fd_new_access *access, bool is_on_gpu) {
    fd_kept_value *value = value_of(reuse, access, is_on_gpu);
    if (access->is_reused) {
        /* On a GPU, another thread's op may have ended first and taken the place. */
        const fd_evidence kept = value->number == access->kept ? value->evidence : FD_UNREADABLE;
        access->evidence = kept < access->evidence ? kept : access->evidence;
        access->fingerprint = value->fingerprint;
        access->is_reused = access->evidence != FD_UNREADABLE;
    } else {
        *value = (fd_kept_value){access->kept, access->evidence, access->fingerprint};
    }
    access->kept = 0;
}

static uint64_t find_recent(const fd_recorder *recorder, const fd_operand *operand,
                            fd_detail detail) {
    const fd_reuse *reuse = &recorder->reuse;
    const uint64_t elements = hash_elements(operand);
    uint64_t number = operand->storage->last_kept;
    while (number && reuse->count - number < FD_KEPT_FINGERPRINTS) {
        const fd_kept *kept = &reuse->kept[number % FD_KEPT_FINGERPRINTS];
        if (kept->elements == elements && (kept->detail == FD_FULL || detail != FD_FULL) &&
            recorder->op_count - kept->op_count <= LONGEST_REUSE) {
            return number;
        }
        number = kept->earlier;
    }
    return 0;
}

static uint64_t find_state_write(const fd_reuse *reuse, const fd_operand *operand,
                                 uint32_t *place) {
    const uint32_t found = (uint32_t)fd_map_get(&reuse->state_places, operand->storage->serial);
    const fd_state_write *write = found ? &reuse->state_writes.items[found - 1] : NULL;
    if (!write || !write->number || write->elements != hash_elements(operand)) {
        return 0;
    }
    *place = found;
    return write->number;
}

bool fd_reuse_find(fd_call *call, const fd_operand *operand, fd_detail detail,
                   fd_new_access *access) {
    fd_reuse *reuse = &call->recorder->reuse;
    access->kept = marks_state(&call->op.place)
                       ? find_state_write(reuse, operand, &access->state_place)
                       : find_recent(call->recorder, operand, detail);
    if (!access->kept) {
        return false;
    }
    call->has_read = access->is_reused = true;
    access->evidence = detail == FD_FULL ? FD_STATISTICS : FD_DIGEST;
    if (operand->device == FD_CPU) {
        settle(reuse, access, false);
    }
    return true;
}

/* An op that reads no tensor makes a buffer, which PyTorch's own code may fill through a pointer.
 * And memory that another stream is still writing may have been freed, and given to this op. */
static bool makes_private(const fd_call *call, const fd_operand *operand) {
    return call->epoch && call->has_read && call->op.place.kind == FD_COMPUTE &&
           operand->slot == FD_RESULT_SLOT &&
           (operand->device == FD_CPU || fd_streams_are_quiet(call));
}

static void keep_recent(fd_recorder *recorder, const fd_operand *operand, fd_detail detail,
                        fd_new_access *access) {
    fd_reuse *reuse = &recorder->reuse;
    access->kept = ++reuse->count;
    reuse->kept[access->kept % FD_KEPT_FINGERPRINTS] =
        (fd_kept){hash_elements(operand), recorder->op_count, operand->storage->last_kept, detail};
    operand->storage->last_kept = access->kept;
}

/* It takes the place of the storage's earlier write, also if it has no fingerprint itself. */
static void keep_state_write(fd_recorder *recorder, const fd_operand *operand, bool is_keepable,
                             fd_new_access *access) {
    fd_reuse *reuse = &recorder->reuse;
    fd_arena *arena = &recorder->writer.arena;
    uint32_t place = (uint32_t)fd_map_get(&reuse->state_places, operand->storage->serial);
    if (!place && is_keepable && reuse->state_places.count < MOST_STATE_WRITES) {
        place = (uint32_t)reuse->state_places.count + 1;
        if (place > reuse->state_writes.count) {
            FD_PUSH(arena, reuse->state_writes, (fd_state_write){0});
        }
        fd_map_put(arena, &reuse->state_places, operand->storage->serial, place);
    }
    if (place) {
        fd_state_write *write = &reuse->state_writes.items[place - 1];
        write->elements = hash_elements(operand);
        write->number = access->kept = is_keepable ? ++reuse->state_write_count : 0;
        access->state_place = place;
    }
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
    if (is_private(recorder, storage)) {
        if (is_taken && is_worth_keeping(operand)) {
            keep_recent(recorder, operand, detail, access);
        }
    } else if (storage && access->use == FD_WRITES && is_in_update(call)) {
        keep_state_write(recorder, operand,
                         is_taken && !storage->is_pinned && is_worth_keeping(operand), access);
    }
    call->has_kept |= access->kept != 0;
    if (access->kept && operand->device == FD_CPU) {
        settle(reuse, access, false);
    }
}

void fd_reuse_settle(fd_reuse *reuse, fd_new_op *op) {
    for (size_t i = 0; i < op->accesses.count; i++) {
        if (op->accesses.items[i].kept) {
            settle(reuse, &op->accesses.items[i], true);
        }
    }
}
