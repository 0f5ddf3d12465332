#include "base/workers.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>

enum { MOST_THREADS = 64 };

typedef struct work {
    void (*task)(void *context, size_t index);
    void *context;
    size_t count;
    fd_spares *spares;
    atomic_size_t next;
    atomic_bool has_failed;
} work;

size_t fd_core_count(void) {
    cpu_set_t allowed;
    /* It fails where there are more cores than the set can hold. */
    return sched_getaffinity(0, sizeof allowed, &allowed) ? MOST_THREADS
                                                          : (size_t)CPU_COUNT(&allowed);
}

static fd_status take_tasks(void *context, fd_error *error) {
    (void)error;
    work *shared = context;
    for (size_t index = shared->next++; index < shared->count && !shared->has_failed;
         index = shared->next++) {
        shared->task(shared->context, index);
    }
    return FD_OK;
}

static void *run_worker(void *context) {
    work *shared = context;
    if (fd_catch_oom_sharing(shared->spares, take_tasks, shared) != FD_OK) {
        shared->has_failed = true;
    }
    return NULL;
}

void fd_share_work(size_t count, size_t threads, void (*task)(void *context, size_t index),
                   void *context) {
    work shared = {.task = task, .context = context, .count = count, .spares = fd_own_spares()};
    pthread_t others[MOST_THREADS - 1];
    size_t started = 0;
    /* A thread that cannot be started leaves its share to the rest. */
    while (started + 1 < threads && started + 1 < count && started < FD_COUNT(others) &&
           pthread_create(&others[started], NULL, run_worker, &shared) == 0) {
        started++;
    }
    run_worker(&shared);
    while (started) {
        pthread_join(others[--started], NULL);
    }
    if (shared.has_failed) {
        fd_throw_oom();
    }
}

typedef struct locked_call {
    void (*body)(void *context);
    void *context;
} locked_call;

static fd_status run_locked_call(void *context, fd_error *error) {
    (void)error;
    const locked_call *call = context;
    call->body(call->context);
    return FD_OK;
}

void fd_with_lock(pthread_mutex_t *lock, void (*body)(void *context), void *context) {
    if (!lock) {
        body(context);
        return;
    }
    pthread_mutex_lock(lock);
    const fd_status status = fd_catch_oom(run_locked_call, &(locked_call){body, context}, NULL);
    pthread_mutex_unlock(lock);
    if (status != FD_OK) {
        fd_throw_oom();
    }
}
