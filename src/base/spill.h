/* Keeps arenas within a budget of memory, by putting what is beyond it in temporary files.
 *
 * The files are mapped, so their contents are used like any other memory, and no result depends on
 * the budget. paging.h keeps only some windows of them in the process. So nothing that lies in such
 * an arena may be given to a system call. */
#ifndef FD_BASE_SPILL_H
#define FD_BASE_SPILL_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

/* Threads may share it. */
typedef struct fd_spill {
    size_t budget;
    atomic_size_t heap_bytes; /* what its arenas hold in ordinary memory */
    atomic_size_t file_bytes;
    atomic_bool has_failed; /* a file could not be made, so the heap has to do */
} fd_spill;

/* What the heap may hold once there are files: half of the budget is for their windows. */
size_t fd_shared_heap_bytes(const fd_spill *spill);
/* Whether the budget allows for so much more ordinary memory. */
bool fd_fits_in_heap(const fd_spill *spill, size_t size);

/* Maps a new file, which has no name. NULL if no disk has room for it. */
void *fd_spill_map(fd_spill *spill, size_t size);
void fd_spill_unmap(fd_spill *spill, void *bytes, size_t size);

#endif
