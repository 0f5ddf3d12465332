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
    atomic_uint helpers; /* that have begun */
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

static void *run_helper(void *context) {
    work *shared = context;
    if (fd_catch_oom_sharing(shared->spares, ++shared->helpers, take_tasks, shared) != FD_OK) {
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
           pthread_create(&others[started], NULL, run_helper, &shared) == 0) {
        started++;
    }
    if (fd_catch_oom(take_tasks, &shared, NULL) != FD_OK) {
        shared.has_failed = true;
    }
    while (started) {
        pthread_join(others[--started], NULL);
    }
    if (shared.has_failed) {
        fd_throw_oom();
    }
}

typedef struct turns {
    void (*prepare)(void *context, size_t index);
    bool (*take)(void *context, size_t index);
    void *context;
    pthread_mutex_t lock;
    pthread_cond_t has_moved;
    size_t current;
    atomic_bool is_over;
} turns;

typedef struct turn {
    turns *all;
    size_t index;
    bool goes_on;
} turn;

static fd_status run_turn(void *context, fd_error *error) {
    (void)error;
    turn *own = context;
    turns *all = own->all;
    all->prepare(all->context, own->index);
    pthread_mutex_lock(&all->lock);
    while (all->current != own->index && !all->is_over) {
        pthread_cond_wait(&all->has_moved, &all->lock);
    }
    pthread_mutex_unlock(&all->lock);
    own->goes_on = !all->is_over && all->take(all->context, own->index);
    return FD_OK;
}

static void turn_task(void *context, size_t index) {
    turns *all = context;
    turn own = {all, index, false};
    const fd_status status = all->is_over ? FD_OK : fd_catch_oom(run_turn, &own, NULL);
    pthread_mutex_lock(&all->lock);
    if (own.goes_on) {
        all->current++;
    } else {
        all->is_over = true;
    }
    pthread_cond_broadcast(&all->has_moved);
    pthread_mutex_unlock(&all->lock);
    if (status != FD_OK) {
        fd_throw_oom();
    }
}

void fd_share_in_turns(size_t count, size_t threads, void (*prepare)(void *context, size_t index),
                       bool (*take)(void *context, size_t index), void *context) {
    turns all = {.prepare = prepare,
                 .take = take,
                 .context = context,
                 .lock = PTHREAD_MUTEX_INITIALIZER,
                 .has_moved = PTHREAD_COND_INITIALIZER};
    fd_share_work(count, threads, turn_task, &all);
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
    pthread_mutex_lock(lock);
    const fd_status status = fd_catch_oom(run_locked_call, &(locked_call){body, context}, NULL);
    pthread_mutex_unlock(lock);
    if (status != FD_OK) {
        fd_throw_oom();
    }
}
