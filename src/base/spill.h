/* Keeps arenas within a budget of memory, by putting what is beyond it in temporary files.
 *
 * The files are mapped, so their contents are used like any other memory, and no result depends on
 * the budget. paging.h keeps only some windows of them in the process. So nothing that lies in such
 * an arena may be given to a system call. */
#ifndef FD_BASE_SPILL_H
#define FD_BASE_SPILL_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

typedef struct fd_extents {
    struct fd_extent *items; /* by address */
    size_t count;
} fd_extents;

/* Threads may share it. */
typedef struct fd_spill {
    size_t budget;
    atomic_size_t heap_bytes;   /* what its arenas hold in ordinary memory */
    atomic_size_t file_bytes;   /* and in files */
    atomic_size_t mapped_bytes; /* the size of all files */
    atomic_bool has_failed;     /* a file could not be made, so the heap has to do */
    pthread_mutex_t lock;       /* over these two */
    fd_extents files;
    fd_extents unused;
} fd_spill;

static inline fd_spill fd_new_spill(size_t budget) {
    return (fd_spill){.budget = budget, .lock = PTHREAD_MUTEX_INITIALIZER};
}

/* Removes the files, once the arenas are freed. */
void fd_spill_close(fd_spill *spill);

/* Whether an arena of this size should go to files from the start, and leave the heap to smaller
 * ones. */
bool fd_belongs_in_files(const fd_spill *spill, size_t size);
/* Whether the budget allows for so much more ordinary memory. */
bool fd_fits_in_heap(const fd_spill *spill, size_t size);

/* A part of a file, or NULL if no disk has room for it. `size` is a multiple of FD_ALIGNMENT. */
void *fd_spill_take(fd_spill *spill, size_t size);
void fd_spill_give_back(fd_spill *spill, void *bytes, size_t size);

#endif
