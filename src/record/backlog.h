/* Ops whose fingerprints a GPU has yet to give, and all that came after them. A thread writes each
 * to the trace when its events have happened, so the trace is in the order in which the ops ended.
 */
#ifndef FD_RECORD_BACKLOG_H
#define FD_RECORD_BACKLOG_H

#include <pthread.h>

#include "firstdiff/record.h"

typedef struct fd_backlog {
    pthread_mutex_t draining; /* taken before the recorder's lock, which is over the rest */
    struct fd_waiting *first;
    struct fd_waiting *last;
    size_t bytes;
    uint64_t lost; /* tensors */
    fd_error first_loss;
    pthread_t thread;
    bool has_thread;
    bool is_ending;
} fd_backlog;

/* These need the recorder's lock. The first two write at once if nothing is waiting. */
fd_status fd_backlog_op(fd_call *call, fd_error *error);
fd_status fd_backlog_step(fd_recorder *recorder, fd_error *error);
void fd_backlog_note_lost(fd_recorder *recorder);

/* Writes what is ready, and returns whether there was any. It never waits for a GPU. */
bool fd_backlog_drain(fd_recorder *recorder);
/* While the backlog is over its limit, writes the oldest op without what it is waiting for. */
void fd_backlog_trim(fd_recorder *recorder);
void fd_backlog_count_lost(fd_recorder *recorder, size_t tensors, const char *reason);
/* Empties it, and ends the thread. It waits for the GPUs until they have done nothing for so long.
 */
void fd_backlog_finish(fd_recorder *recorder, int patience_seconds);

#endif
