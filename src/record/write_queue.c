#include "record/write_queue.h"

#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>

#include "base/assert.h"
#include "record/recorder.h"

/* The thread looks at intervals, since waking it would cost the job a system call for each op. */
enum { MOST_BYTES = 64 << 20, PAUSES_IN_SECOND = 200 };

/* An op or the end of a step, with its arrays behind it in one allocation. */
typedef struct fd_queue_entry {
    struct fd_queue_entry *next;
    fd_recorder *recorder;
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

/* NULL if memory has run out. */
static fd_queue_entry *append(fd_recorder *recorder, size_t array_bytes) {
    fd_write_queue *queue = &recorder->write_queue;
    fd_queue_entry *entry = malloc(sizeof *entry + array_bytes);
    if (entry) {
        *entry = (fd_queue_entry){.recorder = recorder, .bytes = sizeof *entry + array_bytes};
        *(queue->first ? &queue->last->next : &queue->first) = entry;
        queue->last = entry;
        __atomic_add_fetch(&queue->bytes, entry->bytes, __ATOMIC_RELAXED);
    }
    return entry;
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
    FD_ASSERT(room == (char *)entry + entry->bytes);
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
static bool collect(fd_queue_entry *entry, const char *reason_to_give_up) {
    for (fd_gpu_batches *batches = &entry->batches; batches->count; batches->count--) {
        fd_gpu_batch *batch = *batches->items;
        fd_error error;
        const bool has_failed = fd_gpu_poll(batch, &error) != FD_OK;
        if (!batch->is_over && !reason_to_give_up) {
            return false;
        }
        if (has_failed || !batch->is_over) {
            fd_queue_count_lost(entry->recorder, batch->count,
                                has_failed ? error.message : reason_to_give_up);
        }
        take_results(entry, batch, batch->is_over && !has_failed);
        fd_gpu_release(batch);
        batches->items++;
    }
    return true;
}

static fd_status write_entry(void *context, fd_error *error) {
    fd_queue_entry *entry = context;
    return entry->is_step ? write_step(entry->recorder, error)
                          : write_op(entry->recorder, &entry->op, error);
}

/* The entry stays in the list until it is written, so that no later op is written before it. */
static bool write_first(fd_recorder *recorder, const char *reason_to_give_up) {
    fd_write_queue *queue = &recorder->write_queue;
    pthread_mutex_lock(&queue->draining);
    pthread_mutex_lock(&recorder->lock);
    fd_queue_entry *entry = queue->first;
    pthread_mutex_unlock(&recorder->lock);
    const bool is_ready = entry && collect(entry, reason_to_give_up);
    if (is_ready) {
        fd_locked(recorder, write_entry, entry);
        pthread_mutex_lock(&recorder->lock);
        FD_ASSERT(queue->first == entry); /* only the holder of `draining` takes entries off */
        queue->first = entry->next;
        __atomic_add_fetch(&queue->written, 1, __ATOMIC_RELEASE);
        __atomic_sub_fetch(&queue->bytes, entry->bytes, __ATOMIC_RELAXED);
        pthread_mutex_unlock(&recorder->lock);
        free(entry);
    }
    pthread_mutex_unlock(&queue->draining);
    return is_ready;
}

bool fd_queue_drain(fd_recorder *recorder) {
    bool has_written = false;
    while (write_first(recorder, NULL)) {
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
        write_first(recorder, "64 MB of later ops were waiting for a GPU that had not got to them");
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
    while (write_first(recorder, "the GPU had not got to them when the recording ended")) {
    }
}
