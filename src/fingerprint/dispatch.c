#include "fingerprint/dispatch.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "fingerprint/keys.h"

enum { MAX_PATHS = 3 };

static const fd_kernels *usable[MAX_PATHS]; /* slowest first */
static size_t usable_count;
static _Atomic(const fd_kernels *) active;
static pthread_once_t started = PTHREAD_ONCE_INIT;

static void list_usable(void) { usable[usable_count++] = &fd_portable_kernels; }

static const fd_kernels *find_usable(const char *name) {
    for (size_t i = 0; name != NULL && i < usable_count; i++) {
        if (strcmp(usable[i]->name, name) == 0) {
            return usable[i];
        }
    }
    return NULL;
}

static void start(void) {
    fd_fill_key_tables();
    list_usable();
    /* A ceiling that names no usable path is above them all, or meant for another machine. */
    const fd_kernels *ceiling = find_usable(getenv("FIRSTDIFF_SIMD"));
    atomic_store(&active, ceiling != NULL ? ceiling : usable[usable_count - 1]);
}

const fd_kernels *fd_active_kernels(void) {
    const fd_kernels *kernels = atomic_load_explicit(&active, memory_order_acquire);
    if (kernels == NULL) {
        pthread_once(&started, start);
        kernels = atomic_load(&active);
    }
    return kernels;
}

bool fd_fingerprint_force_path(const char *name) {
    pthread_once(&started, start);
    const fd_kernels *kernels = find_usable(name);
    if (kernels != NULL) {
        atomic_store(&active, kernels);
    }
    return kernels != NULL;
}

const char *fd_fingerprint_path(void) { return fd_active_kernels()->name; }
