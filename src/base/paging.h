/* Bounds how much of some mapped files is in the process at once.
 *
 * It works through a handler of SIGSEGV, which only a program may claim for itself. In any other
 * process the mappings stay whole, and the kernel takes their pages when it needs the memory. */
#ifndef FD_BASE_PAGING_H
#define FD_BASE_PAGING_H

#include <stddef.h>

/* The handler is installed once there is a file. */
void fd_allow_paging(void);

/* For a shared mapping that may be read and written. Until it is removed, its bytes must not be
 * given to a system call. */
void fd_start_paging(void *bytes, size_t size);
void fd_stop_paging(void *bytes);
/* Call it before so many bytes of the mappings get new contents. `limit` is for the windows of all
 * mappings together. */
void fd_note_paged_use(size_t size, size_t limit);

#endif
