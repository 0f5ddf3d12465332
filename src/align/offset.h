/* A process that resumes from a checkpoint counts its steps from 0 again. */
#ifndef FD_ALIGN_OFFSET_H
#define FD_ALIGN_OFFSET_H

#include "align/track.h"

/* The step of `whole` that starts from the parameters that `resumed` starts from, less the first
 * step of `resumed`; 0 if there is none. Neither cohort may be shifted yet. */
int64_t fd_find_offset(fd_arena *scratch, fd_track *whole, fd_track *resumed);

/* The names of the optimizer state, or the buffers, that its partner had before `step` and that
 * `resumed` did not start with. */
fd_strings fd_unrestored_state(fd_arena *arena, fd_track *resumed, int64_t step, fd_role role);

#endif
