#include "record/backlog.h"

#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>

#include "record/recorder.h"

/* The thread looks at intervals, since waking it would cost the job a system call for each op. */
enum { MOST_BYTES = 64 << 20, PAUSES_IN_SECOND = 200 };

/* An op or the end of a step, with its arrays behind it in one allocation. */
typedef struct fd_waiting {
    struct fd_waiting *next;
    fd_recorder *recorder;
    size_t bytes;
    bool is_step;
    fd_new_op op;
    fd_gpu_batches batches; /* those not yet collected */
    fd_new_access *next_access;
} waiting;

static void pause_briefly(void) {
    nanosleep(&(struct timespec){.tv_nsec = 1000000000 / PAUSES_IN_SECOND}, NULL);
}

static void *keep_draining(void *context) {
    fd_recorder *recorder = context;
    while (!__atomic_load_n(&recorder->backlog.is_ending, __ATOMIC_ACQUIRE)) {
        fd_backlog_drain(recorder);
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
    const int failure = pthread_create(&recorder->backlog.thread, NULL, keep_draining, recorder);
    pthread_sigmask(SIG_SETMASK, &earlier, NULL);
    recorder->backlog.has_thread = !failure;
    return failure ? FD_FAIL(error, FD_NO_MEMORY,
                             "no thread could be started to collect the GPU's fingerprints (%s); "
                             "raise the limit on threads",
                             strerror(failure))
                   : FD_OK;
}

/* NULL if memory has run out. */
static waiting *append(fd_recorder *recorder, size_t array_bytes) {
    fd_backlog *backlog = &recorder->backlog;
    waiting *entry = malloc(sizeof *entry + array_bytes);
    if (entry) {
        *entry = (waiting){.recorder = recorder, .bytes = sizeof *entry + array_bytes};
        *(backlog->first ? &backlog->last->next : &backlog->first) = entry;
        backlog->last = entry;
        __atomic_add_fetch(&backlog->bytes, entry->bytes, __ATOMIC_RELAXED);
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

static fd_status write_op(fd_recorder *recorder, const fd_new_op *op, fd_error *error) {
    if (op->place.kind == FD_WAIT && op->link) {
        fd_position_land(&recorder->position, op->link);
    }
    return fd_writer_op(&recorder->writer, op, error);
}

fd_status fd_backlog_op(fd_call *call, fd_error *error) {
    fd_recorder *recorder = call->recorder;
    const fd_new_op *op = &call->op;
    fd_gpu_batches *batches = &call->late.batches;
    fd_position_end(call);
    if (!recorder->backlog.first && !batches->count) {
        return write_op(recorder, op, error);
    }
    if (!recorder->backlog.has_thread) {
        FD_TRY(start_thread(recorder, error));
    }
    waiting *entry = append(recorder, BYTES_OF(op->arguments) + BYTES_OF(op->accesses) +
                                          BYTES_OF(op->order.after) + BYTES_OF(*batches));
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
    entry->next_access = entry->op.accesses.items;
    batches->count = 0;
    return FD_OK;
}

void fd_backlog_note_lost(fd_recorder *recorder) {
    const fd_backlog *backlog = &recorder->backlog;
    if (backlog->lost) {
        fd_tables *tables = &recorder->writer.tables;
        fd_tables_fact(tables, "record.lost",
                       fd_format(&recorder->scratch, "%" PRIu64, backlog->lost),
                       recorder->writer.step);
        fd_tables_fact(tables, "record.lost_because", backlog->first_loss.message,
                       recorder->writer.step);
    }
}

static fd_status write_step(fd_recorder *recorder, fd_error *error) {
    fd_backlog_note_lost(recorder);
    fd_position_expire(&recorder->position, recorder->writer.step);
    return fd_writer_step(&recorder->writer, error);
}

fd_status fd_backlog_step(fd_recorder *recorder, fd_error *error) {
    if (!recorder->backlog.first) {
        return write_step(recorder, error);
    }
    waiting *entry = append(recorder, 0);
    if (!entry) {
        return FD_OUT_OF_MEMORY(error);
    }
    entry->is_step = true;
    return FD_OK;
}

void fd_backlog_count_lost(fd_recorder *recorder, size_t tensors, const char *reason) {
    pthread_mutex_lock(&recorder->lock);
    if (!recorder->backlog.lost) {
        fd_set_message(&recorder->backlog.first_loss, "%s", reason);
    }
    recorder->backlog.lost += tensors;
    pthread_mutex_unlock(&recorder->lock);
}

uint64_t fd_recorder_lost(fd_recorder *recorder, fd_error *why) {
    pthread_mutex_lock(&recorder->lock);
    const uint64_t lost = recorder->backlog.lost;
    if (lost && why) {
        *why = recorder->backlog.first_loss;
    }
    pthread_mutex_unlock(&recorder->lock);
    return lost;
}

static void take_results(waiting *entry, const fd_gpu_batch *batch, bool has_results) {
    for (uint32_t i = 0; i < batch->count; entry->next_access++) {
        fd_new_access *access = entry->next_access;
        if (access->is_late && has_results) {
            fd_gpu_collect(batch, i, &access->fingerprint);
            access->evidence = fd_evidence_of(&access->fingerprint, access->is_shard);
        }
        i += access->is_late;
    }
}

/* Returns false if it has more to wait for. With a reason to give up, it waits for nothing. */
static bool collect(waiting *entry, const char *reason_to_give_up) {
    for (fd_gpu_batches *batches = &entry->batches; batches->count; batches->count--) {
        fd_gpu_batch *batch = *batches->items;
        fd_error error;
        const bool has_failed = fd_gpu_poll(batch, &error) != FD_OK;
        if (!batch->is_over && !reason_to_give_up) {
            return false;
        }
        if (has_failed || !batch->is_over) {
            fd_backlog_count_lost(entry->recorder, batch->count,
                                  has_failed ? error.message : reason_to_give_up);
        }
        take_results(entry, batch, batch->is_over && !has_failed);
        fd_gpu_release(batch);
        batches->items++;
    }
    return true;
}

static fd_status write_entry(void *context, fd_error *error) {
    const waiting *entry = context;
    return entry->is_step ? write_step(entry->recorder, error)
                          : write_op(entry->recorder, &entry->op, error);
}

/* The entry stays in the list until it is written, so that no later op is written before it. */
static bool write_first(fd_recorder *recorder, const char *reason_to_give_up) {
    fd_backlog *backlog = &recorder->backlog;
    pthread_mutex_lock(&backlog->draining);
    pthread_mutex_lock(&recorder->lock);
    waiting *entry = backlog->first;
    pthread_mutex_unlock(&recorder->lock);
    const bool is_ready = entry && collect(entry, reason_to_give_up);
    if (is_ready) {
        fd_locked(recorder, write_entry, entry);
        pthread_mutex_lock(&recorder->lock);
        backlog->first = entry->next;
        __atomic_sub_fetch(&backlog->bytes, entry->bytes, __ATOMIC_RELAXED);
        pthread_mutex_unlock(&recorder->lock);
        free(entry);
    }
    pthread_mutex_unlock(&backlog->draining);
    return is_ready;
}

bool fd_backlog_drain(fd_recorder *recorder) {
    bool has_written = false;
    while (write_first(recorder, NULL)) {
        has_written = true;
    }
    return has_written;
}

static size_t bytes_waiting(const fd_recorder *recorder) {
    return __atomic_load_n(&recorder->backlog.bytes, __ATOMIC_RELAXED);
}

void fd_backlog_trim(fd_recorder *recorder) {
    while (bytes_waiting(recorder) > MOST_BYTES) {
        write_first(recorder, "64 MB of later ops were waiting for a GPU that had not got to them");
    }
}

void fd_backlog_finish(fd_recorder *recorder, int patience_seconds) {
    fd_backlog *backlog = &recorder->backlog;
    if (!backlog->has_thread) {
        return;
    }
    __atomic_store_n(&backlog->is_ending, true, __ATOMIC_RELEASE);
    pthread_join(backlog->thread, NULL);
    backlog->has_thread = false;
    for (int idle = 0; bytes_waiting(recorder) && idle < patience_seconds * PAUSES_IN_SECOND &&
                       fd_recorder_status(recorder, NULL) == FD_OK;) {
        if (fd_backlog_drain(recorder)) {
            idle = 0;
        } else {
            pause_briefly();
            idle++;
        }
    }
    while (write_first(recorder, "the GPU had not got to them when the recording ended")) {
    }
}
