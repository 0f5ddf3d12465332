/* Finds the ops that a flight recorder put in files beside its trace. rotation.h writes them. */
#ifndef FD_TRACE_SEGMENTS_H
#define FD_TRACE_SEGMENTS_H

#include "trace/input.h"
#include "trace/model.h"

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
 * even after a failure. */
fd_status fd_open_ops(const fd_process *process, const fd_step_entry *entry, fd_arena *arena,
                      fd_input *input, fd_error *error);

#endif
