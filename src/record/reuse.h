/* Gives an input the fingerprint that was only just taken of the same elements, without reading.
 *
 * A second reading is how a write that no op made shows. So it is left out only where nothing
 * unrecorded can have the memory's address. The host vouches for some ops (fd_call_trust), and an
 * epoch is a run of such ops on one thread and one stream. Anything else ends it: another op, which
 * may keep a pointer or write out of bounds; a collective; an op on another thread or stream; the
 * end of a step; and whatever the host reports with fd_recorder_expose. A storage is private while
 * the epoch lasts in which a trusted op computed it. Its address has then been given to trusted ops
 * alone, and they are over. So parameters, optimizer state, batches and whatever was allocated to
 * be filled are never private.
 *
 * That leaves faulty hardware, and a pointer to memory that was freed and has been allocated again.
 * For those there are three more rules:
 * - A fingerprint is reused for a few ops only, so what is kept for backward is read again.
 * - Results are read, so a verdict rests on what the memory held.
 * - The trace says which were reused, so a finding does not claim that they were read.
 *
 * State is marked right after an optimizer has written it. If the host knows that optimizer, and
 * the epoch has lasted, nothing else has run since. The write's fingerprint is then the mark's own
 * reading, taken a little earlier, and the next step reads the state again. */
#ifndef FD_RECORD_REUSE_H
#define FD_RECORD_REUSE_H

#include "trace/writer.h"

enum { FD_KEPT_FINGERPRINTS = 128 };

/* The fingerprints of private storages are numbered from 1. These are the last ones. */
typedef struct fd_kept {
    uint64_t elements; /* a hash of which they are, and of their order */
    uint64_t op_count; /* when it was taken */
    uint64_t earlier;  /* the number of another of that storage, since its last write; or 0 */
    fd_detail detail;
} fd_kept;

typedef struct fd_kept_value {
    uint64_t number;
    fd_evidence evidence;
    fd_fingerprint fingerprint;
} fd_kept_value;

/* The last write to a storage during an update. */
typedef struct fd_state_write {
    uint64_t elements;
    uint64_t number; /* 0 if it has no fingerprint to keep */
    fd_kept_value on_cpu;
    fd_kept_value on_gpu;
} fd_state_write;

typedef struct fd_reuse {
    bool is_off;
    uint64_t epoch;   /* from 1; these three are changed without the lock */
    uint32_t thread;  /* of the last op */
    uintptr_t stream; /* a hash of the last one that a GPU's tensor was used on */
    uint64_t count;
    fd_kept kept[FD_KEPT_FINGERPRINTS];
    /* A GPU's come later, as the ops are written, and so must not share places with the CPU's. */
    fd_kept_value on_cpu[FD_KEPT_FINGERPRINTS];
    fd_kept_value on_gpu[FD_KEPT_FINGERPRINTS];
    uint64_t update_epoch; /* in which the last update began */
    uint64_t state_write_count;
    fd_map state_places; /* among the writes, from 1, by the storage's serial number */
    FD_VECTOR(fd_state_write) state_writes;
} fd_reuse;

void fd_reuse_start(fd_reuse *reuse);
void fd_reuse_begin(fd_call *call);
void fd_reuse_end(fd_call *call);
/* A GPU's tensor is about to be used on this stream. */
void fd_reuse_note_stream(fd_recorder *recorder, uint32_t device_index, const void *handle);
/* Whether fd_reuse_find is worth the lock. */
bool fd_reuse_may_find(const fd_call *call, const fd_operand *operand, fd_use use);

/* These need the recorder's lock. The first fills the access, if it returns true. */
bool fd_reuse_find(fd_call *call, const fd_operand *operand, fd_detail detail,
                   fd_new_access *access);
/* For each access that was not reused. `is_new` says that it is its storage's first. */
void fd_reuse_keep(fd_call *call, const fd_operand *operand, fd_detail detail, bool is_new,
                   fd_new_access *access);
/* The op is the next to be written, and a GPU has given what it will. */
void fd_reuse_settle(fd_reuse *reuse, fd_new_op *op);

#endif
