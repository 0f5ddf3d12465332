/* Spreads independent tasks over threads. */
#ifndef FD_BASE_WORKERS_H
#define FD_BASE_WORKERS_H

#include <pthread.h>

#include "base/arena.h"

/* How many cores this process may run on. */
size_t fd_core_count(void);

/* Calls `task` with each index below `count`, in rising order of start, on up to `threads` threads
 * of which the caller's is one. Each runs under a guard. If memory runs out in one, this gives up
 * too, once all threads have ended. */
void fd_share_work(size_t count, size_t threads, void (*task)(void *context, size_t index),
                   void *context);

/* The same for tasks in two parts. The second parts run one at a time, in order, each on the thread
 * that ran its first part. Once one returns false, no more run. */
void fd_share_in_turns(size_t count, size_t threads, void (*prepare)(void *context, size_t index),
                       bool (*take)(void *context, size_t index), void *context);

/* Runs `body` with the lock held, and releases it even if memory runs out. */
void fd_with_lock(pthread_mutex_t *lock, void (*body)(void *context), void *context);

#endif
