/* A process that resumes from a checkpoint counts its steps from 0 again. */
#ifndef FD_ALIGN_OFFSET_H
#define FD_ALIGN_OFFSET_H

#include "graph/graph.h"

/* The step of `whole` that starts from the parameters that `resumed` starts from, less the first
 * step of `resumed`; 0 if there is none. Neither run view may be shifted yet. */
int64_t fd_find_offset(fd_arena *scratch, fd_rank_trace *whole, fd_rank_trace *resumed);

/* The names of the optimizer state, or the buffers, that its partner had before `step` and that
 * `resumed` did not start with. */
fd_strings fd_unrestored_state(fd_arena *arena, fd_rank_trace *resumed, int64_t step, fd_role role);

#endif
