#include "record/write_queue.h"

#include <inttypes.h>
#include <signal.h>
#include <stdalign.h>
#include <stdlib.h>
#include <time.h>

#include "base/assert.h"
#include "record/recorder.h"

/* The thread looks at intervals, since waking it would cost the job a system call for each op. */
enum { MOST_BYTES = 64 << 20, PAUSES_IN_SECOND = 200 };

/* Entries are written in the order in which they were made, so they share blocks. An allocation for
 * each, freed by another thread, would also slow the job's own. */
enum { BLOCK_BYTES = 64 << 10, MOST_SPARE_BLOCKS = 16 };
/* They share one turn with the recorder's lock, which is short enough for an op to wait for. */
enum { ENTRIES_AT_ONCE = 32 };

typedef struct fd_queue_block {
    struct fd_queue_block *next; /* among the spares */
    size_t entry_count;
    size_t used;
    size_t size;
    alignas(max_align_t) char room[];
} fd_queue_block;

/* An op or the end of a step, with its arrays behind it. */
typedef struct fd_queue_entry {
    struct fd_queue_entry *next;
    fd_queue_block *block;
    size_t bytes;
    bool is_step;
    fd_new_op op;
    fd_gpu_batches batches; /* those not yet collected */
    fd_new_access *next_access;
} fd_queue_entry;

static void pause_briefly(void) {
    nanosleep(&(struct timespec){.tv_nsec = 1000000000 / PAUSES_IN_SECOND}, NULL);
}

static void *keep_draining(void *context) {
    fd_recorder *recorder = context;
    while (!__atomic_load_n(&recorder->write_queue.is_ending, __ATOMIC_ACQUIRE)) {
        fd_queue_drain(recorder);
        pause_briefly();
    }
    return NULL;
}

/* Signals are for the job's own threads, but for the one that the position file may raise. */
static fd_status start_thread(fd_recorder *recorder, fd_error *error) {
    sigset_t all;
    sigset_t earlier;
    sigfillset(&all);
    sigdelset(&all, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &all, &earlier);
    const int failure =
        pthread_create(&recorder->write_queue.thread, NULL, keep_draining, recorder);
    pthread_sigmask(SIG_SETMASK, &earlier, NULL);
    recorder->write_queue.has_thread = !failure;
    return failure ? FD_FAIL(error, FD_NO_MEMORY,
                             "no thread could be started to collect the GPU's fingerprints (%s); "
                             "raise the limit on threads",
                             strerror(failure))
                   : FD_OK;
}

static void release_block(fd_write_queue *queue, fd_queue_block *block) {
    if (block->size == BLOCK_BYTES && queue->spare_count < MOST_SPARE_BLOCKS) {
        block->next = queue->spares;
        queue->spares = block;
        queue->spare_count++;
    } else {
        free(block);
    }
}

/* NULL if memory has run out. */
static fd_queue_block *block_with_room(fd_write_queue *queue, size_t bytes) {
    if (queue->block && queue->block->used + bytes <= queue->block->size) {
        return queue->block;
    }
    const size_t size = bytes > BLOCK_BYTES ? bytes : BLOCK_BYTES;
    if (size == BLOCK_BYTES && queue->spares) {
        queue->block = queue->spares;
        queue->spares = queue->block->next;
        queue->spare_count--;
    } else {
        queue->block = malloc(sizeof *queue->block + size);
    }
    if (queue->block) {
        *queue->block = (fd_queue_block){.size = size};
    }
    return queue->block;
}

/* NULL if memory has run out. */
static fd_queue_entry *append(fd_recorder *recorder, size_t array_bytes) {
    enum { ALIGNMENT = alignof(fd_queue_entry) };
    fd_write_queue *queue = &recorder->write_queue;
    const size_t bytes =
        (sizeof(fd_queue_entry) + array_bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    fd_queue_block *block = block_with_room(queue, bytes);
    if (!block) {
        return NULL;
    }
    fd_queue_entry *entry = (void *)(block->room + block->used);
    block->used += bytes;
    block->entry_count++;
    entry->next = NULL;
    entry->block = block;
    entry->bytes = bytes;
    entry->is_step = false;
    entry->batches.count = 0;
    *(queue->first ? &queue->last->next : &queue->first) = entry;
    queue->last = entry;
    __atomic_store_n(&queue->bytes, queue->bytes + bytes, __ATOMIC_RELAXED);
    return entry;
}

static void remove_first(fd_write_queue *queue) {
    const fd_queue_entry *entry = queue->first;
    fd_queue_block *block = entry->block;
    queue->first = entry->next;
    __atomic_store_n(&queue->written, queue->written + 1, __ATOMIC_RELEASE);
    __atomic_store_n(&queue->bytes, queue->bytes - entry->bytes, __ATOMIC_RELAXED);
    if (!--block->entry_count) {
        queue->block = queue->block == block ? NULL : queue->block;
        release_block(queue, block);
    }
}

static void *move_array(char **room, const void *items, size_t bytes) {
    char *start = *room;
    *room += bytes;
    return bytes ? memcpy(start, items, bytes) : start;
}

#define BYTES_OF(vector) ((vector).count * sizeof(__typeof__(*(vector).items)))
#define MOVE(room, vector) ((vector).items = move_array(room, (vector).items, BYTES_OF(vector)))

static fd_status write_marks(fd_writer *writer, const fd_new_op *list, fd_error *error) {
    fd_new_op op = *list;
    op.ended = op.ended ? op.ended : fd_microseconds();
    op.accesses.count = 1;
    for (size_t i = 0; i < list->accesses.count; i++, op.accesses.items++) {
        op.place.name = op.accesses.items->mark.name;
        op.place.module_class = op.accesses.items->mark.module_class;
        op.place.traits = op.accesses.items->mark.traits;
        FD_TRY(fd_writer_op(writer, &op, error));
    }
    return FD_OK;
}

static fd_status write_op(fd_recorder *recorder, fd_new_op *op, fd_error *error) {
    if (recorder->streams) {
        fd_reuse_settle(&recorder->reuse, op);
    }
    if (op->place.kind == FD_WAIT && op->link) {
        fd_position_complete(&recorder->position, op->link);
    }
    return (op->is_mark_list ? write_marks : fd_writer_op)(&recorder->writer, op, error);
}

fd_status fd_queue_op(fd_call *call, fd_error *error) {
    fd_recorder *recorder = call->recorder;
    fd_new_op *op = &call->op;
    fd_gpu_batches *batches = &call->gpu_pending.batches;
    fd_position_end(call);
    if (!recorder->write_queue.first && !batches->count) {
        return write_op(recorder, op, error);
    }
    if (!recorder->write_queue.has_thread) {
        FD_TRY(start_thread(recorder, error));
    }
    fd_queue_entry *entry =
        append(recorder, BYTES_OF(op->arguments) + BYTES_OF(op->accesses) +
                             BYTES_OF(op->order.after) + BYTES_OF(*batches) + BYTES_OF(op->rows));
    if (!entry) {
        return FD_OUT_OF_MEMORY(error);
    }
    char *room = (char *)(entry + 1);
    entry->op = *op;
    entry->op.ended = fd_microseconds();
    entry->batches = *batches;
    MOVE(&room, entry->op.arguments);
    MOVE(&room, entry->op.accesses);
    MOVE(&room, entry->op.order.after);
    MOVE(&room, entry->batches);
    MOVE(&room, entry->op.rows);
    FD_ASSERT(room <= (char *)entry + entry->bytes);
    entry->next_access = entry->op.accesses.items;
    batches->count = 0;
    return FD_OK;
}

void fd_queue_note_lost(fd_recorder *recorder) {
    const fd_write_queue *queue = &recorder->write_queue;
    if (queue->lost) {
        fd_tables *tables = &recorder->writer.tables;
        fd_tables_fact(tables, "record.lost",
                       fd_format(&recorder->scratch, "%" PRIu64, queue->lost),
                       recorder->writer.step);
        fd_tables_fact(tables, "record.lost_because", queue->first_loss.message,
                       recorder->writer.step);
    }
}

static fd_status write_step(fd_recorder *recorder, fd_error *error) {
    fd_queue_note_lost(recorder);
    fd_position_expire(&recorder->position, recorder->writer.step);
    return fd_writer_step(&recorder->writer, error);
}

fd_status fd_queue_step(fd_recorder *recorder, fd_error *error) {
    if (!recorder->write_queue.first) {
        return write_step(recorder, error);
    }
    fd_queue_entry *entry = append(recorder, 0);
    if (!entry) {
        return FD_OUT_OF_MEMORY(error);
    }
    entry->is_step = true;
    return FD_OK;
}

void fd_queue_count_lost(fd_recorder *recorder, size_t tensors, const char *reason) {
    pthread_mutex_lock(&recorder->lock);
    if (!recorder->write_queue.lost) {
        fd_set_message(&recorder->write_queue.first_loss, "%s", reason);
    }
    recorder->write_queue.lost += tensors;
    pthread_mutex_unlock(&recorder->lock);
}

uint64_t fd_recorder_lost(fd_recorder *recorder, fd_error *why) {
    pthread_mutex_lock(&recorder->lock);
    const uint64_t lost = recorder->write_queue.lost;
    if (lost && why) {
        *why = recorder->write_queue.first_loss;
    }
    pthread_mutex_unlock(&recorder->lock);
    return lost;
}

static void take_results(fd_queue_entry *entry, const fd_gpu_batch *batch, bool has_results) {
    for (uint32_t i = 0; i < batch->count; entry->next_access++) {
        FD_ASSERT(entry->next_access < entry->op.accesses.items + entry->op.accesses.count);
        fd_new_access *access = entry->next_access;
        if (access->is_pending && has_results) {
            fd_gpu_collect(batch, i, &access->fingerprint);
            access->evidence = fd_evidence_of(&access->fingerprint, access->is_shard);
        }
        i += access->is_pending;
    }
}

/* Returns false if it has more to wait for. With a reason to give up, it waits for nothing. */
static bool collect(fd_recorder *recorder, fd_queue_entry *entry, const char *reason_to_give_up) {
    for (fd_gpu_batches *batches = &entry->batches; batches->count; batches->count--) {
        fd_gpu_batch *batch = *batches->items;
        fd_error error;
        const bool has_failed = fd_gpu_poll(batch, &error) != FD_OK;
        if (!batch->is_over && !reason_to_give_up) {
            return false;
        }
        if (has_failed || !batch->is_over) {
            fd_queue_count_lost(recorder, batch->count,
                                has_failed ? error.message : reason_to_give_up);
        }
        take_results(entry, batch, batch->is_over && !has_failed);
        fd_gpu_release(batch);
        batches->items++;
    }
    return true;
}

typedef struct ready_entries {
    fd_recorder *recorder;
    size_t count;
} ready_entries;

static fd_status write_entries(void *context, fd_error *error) {
    const ready_entries *ready = context;
    fd_queue_entry *entry = ready->recorder->write_queue.first;
    for (size_t i = 0; i < ready->count; i++, entry = entry->next) {
        FD_TRY(entry->is_step ? write_step(ready->recorder, error)
                              : write_op(ready->recorder, &entry->op, error));
    }
    return FD_OK;
}

/* Writes up to `most` entries, and returns whether there was any. They stay in the list until they
 * are written, so that no later op is written before them. */
static bool write_first(fd_recorder *recorder, size_t most, const char *reason_to_give_up) {
    fd_write_queue *queue = &recorder->write_queue;
    /* Only its holder takes entries off, and only the last one's link can change. */
    pthread_mutex_lock(&queue->draining);
    pthread_mutex_lock(&recorder->lock);
    fd_queue_entry *entry = queue->first;
    const fd_queue_entry *last = queue->last;
    pthread_mutex_unlock(&recorder->lock);
    ready_entries ready = {recorder, 0};
    while (entry && ready.count < most && collect(recorder, entry, reason_to_give_up)) {
        ready.count++;
        entry = entry == last ? NULL : entry->next;
    }
    if (ready.count) {
        fd_locked(recorder, write_entries, &ready);
        pthread_mutex_lock(&recorder->lock);
        for (size_t i = 0; i < ready.count; i++) {
            remove_first(queue);
        }
        pthread_mutex_unlock(&recorder->lock);
    }
    pthread_mutex_unlock(&queue->draining);
    return ready.count;
}

bool fd_queue_drain(fd_recorder *recorder) {
    bool has_written = false;
    while (write_first(recorder, ENTRIES_AT_ONCE, NULL)) {
        has_written = true;
    }
    return has_written;
}

static size_t bytes_waiting(const fd_recorder *recorder) {
    return __atomic_load_n(&recorder->write_queue.bytes, __ATOMIC_RELAXED);
}

uint64_t fd_queue_progress(const fd_recorder *recorder) {
    return __atomic_load_n(&recorder->write_queue.written, __ATOMIC_ACQUIRE);
}

bool fd_queue_await_progress(fd_recorder *recorder, uint64_t since) {
    uint64_t *stalled_at = &recorder->write_queue.stalled_at;
    for (int pauses = 0; !fd_queue_drain(recorder) && fd_queue_progress(recorder) == since;
         pauses++) {
        if (pauses == PAUSES_IN_SECOND || !bytes_waiting(recorder) ||
            __atomic_load_n(stalled_at, __ATOMIC_RELAXED) == since + 1) {
            __atomic_store_n(stalled_at, since + 1, __ATOMIC_RELAXED);
            return fd_queue_progress(recorder) != since;
        }
        pause_briefly();
    }
    return true;
}

void fd_queue_trim(fd_recorder *recorder) {
    while (bytes_waiting(recorder) > MOST_BYTES) {
        write_first(recorder, 1,
                    "64 MB of later ops were waiting for a GPU that had not got to them");
    }
}

void fd_queue_finish(fd_recorder *recorder, int patience_seconds) {
    fd_write_queue *queue = &recorder->write_queue;
    if (!queue->has_thread) {
        return;
    }
    __atomic_store_n(&queue->is_ending, true, __ATOMIC_RELEASE);
    pthread_join(queue->thread, NULL);
    queue->has_thread = false;
    for (int idle = 0; bytes_waiting(recorder) && idle < patience_seconds * PAUSES_IN_SECOND &&
                       fd_recorder_status(recorder, NULL) == FD_OK;) {
        if (fd_queue_drain(recorder)) {
            idle = 0;
        } else {
            pause_briefly();
            idle++;
        }
    }
    while (write_first(recorder, ENTRIES_AT_ONCE,
                       "the GPU had not got to them when the recording ended")) {
    }
    for (; queue->spares; queue->spare_count--) {
        fd_queue_block *spare = queue->spares;
        queue->spares = spare->next;
        free(spare);
    }
}
