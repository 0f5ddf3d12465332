/* A timeline's stacks are frames that begin and end on a thread of their own, and may stand
 * anywhere in the file. So they are gathered first, and given to the ops by time. */
#ifndef FD_IMPORT_TIMELINE_STACKS_H
#define FD_IMPORT_TIMELINE_STACKS_H

#include "import/timeline_model.h"

/* All zeros is an empty one. Its memory is the timeline's. */
typedef struct fd_stack_log {
    FD_VECTOR(struct fd_stack_thread *) threads;
    fd_map latest; /* from a thread's key to its place plus 1 */
    fd_map by_lane;
    FD_VECTOR(fd_frame) frames;
    fd_map frame_places;
    FD_VECTOR(const fd_call_stack *) stacks;
    fd_map stack_places;
} fd_stack_log;

/* `thread` is a key of the event's pid and tid. The frame's strings are copied. */
void fd_begin_frame(fd_timeline *timeline, fd_stack_log *log, uint64_t thread, fd_lane *lane,
                    double time, const fd_frame *frame);
void fd_end_frame(fd_timeline *timeline, fd_stack_log *log, uint64_t thread, double time);
/* It leaves the lanes' ops in the order of their times. */
void fd_apply_stacks(fd_timeline *timeline, fd_stack_log *log);

/* Sorts, unless the items are in order already, as they nearly always are. */
void fd_put_in_order(void *items, size_t count, size_t size,
                     int (*compare)(const void *, const void *));

#endif
