/* Ops whose fingerprints a GPU has yet to give, and all that came after them. A thread writes each
 * to the trace when they have come, so the trace is in the order in which the ops ended.
 */
#ifndef FD_RECORD_WRITE_QUEUE_H
#define FD_RECORD_WRITE_QUEUE_H

#include <pthread.h>

#include "firstdiff/record.h"

typedef struct fd_write_queue {
    pthread_mutex_t draining; /* taken before the recorder's lock, which is over the rest */
    struct fd_queue_entry *first;
    struct fd_queue_entry *last;
    struct fd_queue_block *block; /* which takes the next entry */
    struct fd_queue_block *spares;
    size_t spare_count;
    size_t bytes;
    uint64_t written;    /* entries */
    uint64_t stalled_at; /* `written` plus 1, when a wait for room was last in vain */
    uint64_t lost;       /* tensors */
    fd_error first_loss;
    pthread_t thread;
    bool has_thread;
    bool is_ending;
} fd_write_queue;

/* These need the recorder's lock. The first two write at once if nothing is waiting. */
fd_status fd_queue_op(fd_call *call, fd_error *error);
fd_status fd_queue_step(fd_recorder *recorder, fd_error *error);
void fd_queue_note_lost(fd_recorder *recorder);

/* Writes what is ready, and returns whether there was any. It never waits for a GPU. */
bool fd_queue_drain(fd_recorder *recorder);
/* A count that grows with each entry written. */
uint64_t fd_queue_progress(const fd_recorder *recorder);
/* Waits until that has grown, and returns whether it has. The GPU may itself be waiting for
 * the host, as in a collective, so it gives up after a second. */
bool fd_queue_await_progress(fd_recorder *recorder, uint64_t since);
/* While the queue is over its limit, writes the oldest op without what it is waiting for. */
void fd_queue_trim(fd_recorder *recorder);
void fd_queue_count_lost(fd_recorder *recorder, size_t tensors, const char *reason);
/* Empties it, and ends the thread. It waits for the GPUs until they have done nothing for so long.
 */
void fd_queue_finish(fd_recorder *recorder, int patience_seconds);

#endif
