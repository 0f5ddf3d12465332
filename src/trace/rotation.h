/* The flight recorder's storage. Ops go to numbered files beside the trace, its segments, and the
 * trace has a pointer in place of each chunk. A segment is written before its pointer and removed
 * after the pointer that says so, so the process may die at any moment. */
#ifndef FD_TRACE_ROTATION_H
#define FD_TRACE_ROTATION_H

#include <limits.h>

#include "trace/output.h"

typedef struct fd_rotation {
    uint64_t kept_steps; /* 0 if all are kept, in the trace itself */
    uint64_t finished_steps;
    uint64_t segment; /* the one being written, from 1 */
    uint64_t first_kept;
    uint64_t first_on_disk;
    fd_output output;
    char *path;
} fd_rotation;

void fd_segment_path(char path[PATH_MAX], const char *trace, uint64_t identity, uint64_t segment);

void fd_rotation_start(fd_rotation *rotation, fd_output *trace, uint64_t kept_steps);
/* Writes an ops chunk, and queues its pointer in `trace`. */
fd_status fd_rotation_add(fd_rotation *rotation, fd_output *trace, fd_chunk chunk,
                          const fd_bytes parts[2], bool ends_step, fd_error *error);
/* Once `trace` has been committed, removes the segments that it says are dropped. */
void fd_rotation_drop(fd_rotation *rotation, const fd_output *trace);
void fd_rotation_drop_all(fd_rotation *rotation, const fd_output *trace);

#endif
