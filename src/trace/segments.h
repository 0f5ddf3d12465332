/* Segments: the numbered files beside a trace in which `--last` keeps the ops of recent steps. */
#ifndef FD_TRACE_SEGMENTS_H
#define FD_TRACE_SEGMENTS_H

#include "trace/chunk.h"
#include "trace/model.h"
#include <limits.h>

/* Writing. The trace has a pointer in place of each chunk. A segment is written before its pointer
 * and removed after the pointer that says so, so the process may die at any moment. */

typedef struct fd_rotation {
    uint64_t kept_steps; /* 0 if all are kept, in the trace itself */
    uint64_t finished_steps;
    uint64_t segment; /* the one being written, from 1 */
    uint64_t first_kept;
    uint64_t first_on_disk;
    fd_output output;
    char *path;
} fd_rotation;

void fd_rotation_start(fd_rotation *rotation, fd_output *trace, uint64_t kept_steps);
/* Writes an ops chunk, and queues its pointer in `trace`. */
fd_status fd_rotation_add(fd_rotation *rotation, fd_output *trace, fd_chunk chunk,
                          const fd_bytes parts[2], bool ends_step, fd_error *error);
/* Once `trace` has been committed, removes the segments that it says are dropped. */
void fd_rotation_drop(fd_rotation *rotation, const fd_output *trace);
void fd_rotation_drop_all(fd_rotation *rotation, const fd_output *trace);

/* Reading. */

/* Where one ops chunk is. */
typedef struct fd_pointer {
    uint64_t first_serial;
    uint64_t op_count;
    uint64_t segment; /* 0 for the trace itself */
    uint64_t start;
    uint64_t end;
    uint64_t first_kept; /* the segments before this one are dropped */
} fd_pointer;

/* False if the payload is no sound pointer. */
bool fd_read_pointer(fd_cursor *payload, fd_pointer *pointer);
/* After a scan, says which steps are dropped. FD_DAMAGED if a segment is missing or cut short. */
fd_status fd_settle_segments(fd_process *process, uint64_t first_kept, fd_error *error);

/* Unlike `is_dropped`, it also knows of a step that a running job has dropped since the scan. */
bool fd_is_dropped_now(const fd_process *process, const fd_step_entry *entry);
/* Opens the file that has a step's ops, or gives FD_MISSING if they are dropped. Close the input
 * even after a failure. `path` has room for PATH_MAX bytes, and must last as long as the input. */
fd_status fd_open_ops(const fd_process *process, const fd_step_entry *entry, char *path,
                      fd_input *input, fd_error *error);

#endif
