/* A store into a mapped file raises SIGBUS if the file has been truncated, if it was removed from a
 * network's disk, or if a full disk has no room for a page's new copy. None of these may end the
 * job, so a handler puts plain memory in the file's place. */
#include "record/position.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/files.h"

enum { MOST_MAPPINGS = 16, SMALLEST_PAGE = 4096, SIZE = sizeof(fd_position_file) };

static char *mappings[MOST_MAPPINGS];
static struct sigaction earlier_action;

/* The kernel ORs 0 into a word of each page, and answers where a store would raise the signal. */
static bool is_broken(const char *start) {
    for (const char *page = start; page < start + SIZE; page += SMALLEST_PAGE) {
        if (syscall(SYS_futex, page, FUTEX_WAKE_OP_PRIVATE, 0, NULL, page,
                    FUTEX_OP(FUTEX_OP_OR, 0, FUTEX_OP_CMP_EQ, 0)) < 0 &&
            errno == EFAULT) {
            return true;
        }
    }
    return false;
}

static void on_bus_error(int number, siginfo_t *cause, void *context) {
    (void)context;
    const int earlier_errno = errno;
    /* A later handler, such as Python's faulthandler, raises it again without the address. */
    const bool was_sent = cause->si_code <= 0;
    bool is_mended = false;
    for (size_t i = 0; i < MOST_MAPPINGS; i++) {
        char *start = __atomic_load_n(&mappings[i], __ATOMIC_ACQUIRE);
        if (start &&
            (was_sent ? is_broken(start) : (uintptr_t)cause->si_addr - (uintptr_t)start < SIZE)) {
            is_mended |= mmap(start, SIZE, PROT_READ | PROT_WRITE,
                              MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED;
        }
    }
    /* A fault of the job's own happens again on return, and then goes where it would have. */
    if (!is_mended) {
        sigaction(number, &earlier_action, NULL);
        if (was_sent) {
            raise(number);
        }
    }
    errno = earlier_errno;
}

static void install_handler(void) {
    const struct sigaction action = {.sa_sigaction = on_bus_error,
                                     .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART};
    sigaction(SIGBUS, &action, &earlier_action);
}

/* The library may be unloaded. */
__attribute__((destructor)) static void remove_handler(void) {
    struct sigaction current;
    bool is_needed = false;
    for (size_t i = 0; i < MOST_MAPPINGS; i++) {
        is_needed |= __atomic_load_n(&mappings[i], __ATOMIC_ACQUIRE) != NULL;
    }
    if (!is_needed && sigaction(SIGBUS, NULL, &current) == 0 &&
        current.sa_sigaction == on_bus_error) {
        sigaction(SIGBUS, &earlier_action, NULL);
    }
}

// NOLINTNEXTLINE(readability-non-const-parameter): it is stored, and later written through.
static bool exchange(char *old, char *fresh) {
    for (size_t i = 0; i < MOST_MAPPINGS; i++) {
        char *expected = old;
        if (__atomic_compare_exchange_n(&mappings[i], &expected, fresh, false, __ATOMIC_ACQ_REL,
                                        __ATOMIC_ACQUIRE)) {
            return true;
        }
    }
    return false;
}

static void *map_file(const char *path) {
    const int descriptor = fd_open(path, O_RDWR);
    if (descriptor < 0) {
        return NULL;
    }
    void *start = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    close(descriptor);
    if (start != MAP_FAILED && !exchange(NULL, start)) {
        munmap(start, SIZE);
        return NULL;
    }
    return start == MAP_FAILED ? NULL : start;
}

fd_position_file *fd_mapping_create(fd_arena *scratch, const char *path) {
    /* Only once: on top of a handler that passes the signal on to us, it would go round for ever.
     */
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_handler);
    /* Writing the zeros takes the disk's room now, while a failure is only an error code. */
    const fd_status status =
        fd_write_file(path, O_CREAT | O_EXCL, FD_NEW(scratch, char, SIZE), SIZE, NULL);
    fd_position_file *file = status == FD_OK ? map_file(path) : NULL;
    if (!file && status != FD_EXISTS) {
        unlink(path);
    }
    return file;
}

void fd_mapping_close(fd_position_file *file) {
    exchange((char *)file, NULL);
    munmap(file, SIZE);
}
