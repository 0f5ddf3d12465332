/* Threads for a caller that has none to lend. They end with the call, so a process may fork before
 * it and after it, which a pool such as OpenMP's does not survive. */
#include <pthread.h>
#include <stdatomic.h>

#include "firstdiff/fingerprint.h"

enum {
    MOST_THREADS = 16, /* enough to fill any memory bus */
    TASKS_A_THREAD = 4 /* fewer take less time than starting it does */
};

typedef struct tasks {
    size_t count;
    void (*task)(void *context, size_t index);
    void *context;
    atomic_size_t next;
} tasks;

/* An fd_parallel has no state of its own. */
static _Thread_local size_t allowed_threads;

static void *take_tasks(void *argument) {
    tasks *all = argument;
    for (size_t index = all->next++; index < all->count; index = all->next++) {
        all->task(all->context, index);
    }
    return NULL;
}

static void run_on_new_threads(size_t count, void (*task)(void *, size_t), void *context) {
    const size_t useful = count / TASKS_A_THREAD;
    const size_t wanted = useful < allowed_threads ? useful : allowed_threads;
    tasks all = {count, task, context, 0};
    pthread_t others[MOST_THREADS];
    size_t started = 0;
    /* Those that did start do the share of one that cannot. */
    while (started + 1 < wanted && pthread_create(&others[started], NULL, take_tasks, &all) == 0) {
        started++;
    }
    take_tasks(&all);
    while (started > 0) {
        pthread_join(others[--started], NULL);
    }
}

fd_status fd_fingerprint_on_threads(const fd_tensor *tensor, fd_detail detail, size_t threads,
                                    fd_fingerprint *out, fd_error *error) {
    static const fd_parallel parallel = {run_on_new_threads};
    allowed_threads = threads < MOST_THREADS ? threads : MOST_THREADS;
    return fd_fingerprint_tensor(tensor, detail, threads > 1 ? &parallel : NULL, out, error);
}
