#include "fingerprint/dispatch.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "fingerprint/keys.h"

enum { MAX_PATHS = 4 };

static const fd_kernels *usable[MAX_PATHS]; /* slowest first */
static size_t usable_count;
static _Atomic(const fd_kernels *) active;
static pthread_once_t started = PTHREAD_ONCE_INIT;

static void list_usable(void) {
    usable[usable_count++] = &fd_portable_kernels;
#if defined(FD_X86_KERNELS)
    /* These also check that the operating system saves the wider registers. Every CPU with AVX2
     * and FMA has F16C, which older compilers cannot ask about. */
    __builtin_cpu_init();
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) {
        return;
    }
    usable[usable_count++] = fd_start_avx2_kernels();
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
        usable[usable_count++] = &fd_avx512_kernels;
#if defined(FD_AVX512_DOT_KERNELS)
        if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bf16")) {
            usable[usable_count++] = fd_start_avx512_dot_kernels();
        }
#endif
    }
#elif defined(FD_NEON_KERNELS)
    usable[usable_count++] = &fd_neon_kernels;
#endif
}

/* The fastest path that users know by this name. */
static const fd_kernels *find_usable(const char *name) {
    for (size_t i = usable_count; name != NULL && i-- > 0;) {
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

bool fd_fingerprint_force_path(size_t number) {
    pthread_once(&started, start);
    if (number < usable_count) {
        atomic_store(&active, usable[number]);
    }
    return number < usable_count;
}

const char *fd_fingerprint_path(void) { return fd_active_kernels()->name; }
