/* A mapping is closed to all access at first, and a fault opens the window of 2 MB around its
 * address. When the open windows exceed the limit, all are closed and their pages handed back.
 * Those still in use open again with their next access.
 *
 * Work that keeps going round more windows than the limit holds would do little but fault. So the
 * limit doubles whenever all that the files have held has passed through it MOST_PASSES times. */
#include "base/paging.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    WINDOW = 2 << 20, /* a huge page */
    SMALLEST_LIMIT = 16 * WINDOW,
    /* So many passes take about as long as comparing what the files hold. */
    MOST_PASSES = 256
};

typedef struct mapping {
    char *start;
    size_t size;
    bool has_open_window;
} mapping;

/* Nothing faults while it holds the lock, so the handler may take it. */
static struct {
    pthread_mutex_t lock;
    bool is_allowed;
    bool is_installed;
    struct sigaction earlier;
    mapping *mappings; /* by address */
    size_t count;
    size_t limit;
    size_t open_bytes;
    /* Since there was last no mapping. */
    size_t filled_bytes;
    size_t closed_bytes;
    unsigned doublings;
} paging = {.lock = PTHREAD_MUTEX_INITIALIZER};

void fd_allow_paging(void) { paging.is_allowed = true; }

/* How many mappings start at the address or before it. */
static size_t count_up_to(const void *address) {
    size_t low = 0;
    for (size_t high = paging.count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if ((uintptr_t)paging.mappings[middle].start <= (uintptr_t)address) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

static void close_windows(void) {
    for (mapping *each = paging.mappings; each < paging.mappings + paging.count; each++) {
        if (each->has_open_window) {
            mprotect(each->start, each->size, PROT_NONE);
            madvise(each->start, each->size, MADV_DONTNEED);
            each->has_open_window = false;
        }
    }
    paging.closed_bytes += paging.open_bytes;
    paging.open_bytes = 0;
    if (paging.closed_bytes / MOST_PASSES > paging.filled_bytes) {
        paging.closed_bytes = 0;
        paging.doublings++;
    }
}

/* Returns false if the address is in no mapping. */
static bool open_window(const void *address) {
    const size_t place = count_up_to(address);
    mapping *own = place ? &paging.mappings[place - 1] : NULL;
    const size_t offset = own ? (uintptr_t)address - (uintptr_t)own->start : 0;
    if (!own || offset >= own->size) {
        return false;
    }
    const size_t first = offset / WINDOW * WINDOW;
    const size_t size = own->size - first < WINDOW ? own->size - first : WINDOW;
    if ((paging.open_bytes + size) >> paging.doublings > paging.limit) {
        close_windows();
    }
    paging.open_bytes += size;
    own->has_open_window = true;
    /* The first fails if the process has too many parts with protections of their own. */
    return mprotect(own->start + first, size, PROT_READ | PROT_WRITE) == 0 ||
           mprotect(own->start, own->size, PROT_READ | PROT_WRITE) == 0;
}

static void handle_fault(int signal_number, siginfo_t *fault, void *context) {
    (void)context;
    const int error = errno;
    pthread_mutex_lock(&paging.lock);
    const bool is_ours = fault->si_code == SEGV_ACCERR && open_window(fault->si_addr);
    pthread_mutex_unlock(&paging.lock);
    if (!is_ours) {
        sigaction(signal_number, &paging.earlier, NULL);
        /* A fault comes again by itself, and a signal that was sent does not. */
        if (fault->si_code <= 0) {
            raise(signal_number);
        }
    }
    errno = error;
}

/* A thread that blocks the signal would be killed by it. Helper threads inherit the mask. */
static bool install_handler(void) {
    sigset_t blocked;
    if (!paging.is_installed && pthread_sigmask(SIG_BLOCK, NULL, &blocked) == 0 &&
        !sigismember(&blocked, SIGSEGV)) {
        const struct sigaction action = {.sa_sigaction = handle_fault, .sa_flags = SA_SIGINFO};
        paging.is_installed = sigaction(SIGSEGV, &action, &paging.earlier) == 0;
    }
    return paging.is_installed;
}

void fd_start_paging(void *bytes, size_t size) {
    pthread_mutex_lock(&paging.lock);
    mapping *mappings = paging.is_allowed && install_handler()
                            ? realloc(paging.mappings, (paging.count + 1) * sizeof *mappings)
                            : NULL;
    if (mappings) {
        paging.mappings = mappings;
        const size_t place = count_up_to(bytes);
        memmove(mappings + place + 1, mappings + place,
                (paging.count++ - place) * sizeof *mappings);
        mappings[place] = (mapping){bytes, size, false};

        mprotect(bytes, size, PROT_NONE);
    }
    pthread_mutex_unlock(&paging.lock);
}

void fd_note_paged_use(size_t size, size_t limit) {
    pthread_mutex_lock(&paging.lock);
    paging.filled_bytes += size;
    paging.limit = limit > SMALLEST_LIMIT ? limit : SMALLEST_LIMIT;
    pthread_mutex_unlock(&paging.lock);
}

void fd_stop_paging(void *bytes) {
    pthread_mutex_lock(&paging.lock);
    const size_t end = count_up_to(bytes);
    if (end && paging.mappings[end - 1].start == bytes) {
        memmove(paging.mappings + end - 1, paging.mappings + end,
                (paging.count-- - end) * sizeof *paging.mappings);
    }
    if (!paging.count) {
        paging.open_bytes = paging.filled_bytes = paging.closed_bytes = paging.doublings = 0;
    }
    pthread_mutex_unlock(&paging.lock);
}
