/* What differs between two runs other than tensors: versions, flags, environment and source. */
#ifndef FD_CAUSE_CONTRASTS_H
#define FD_CAUSE_CONTRASTS_H

#include "align/track.h"
#include "cause/diagnosis.h"

/* Adds those that the report does not have yet. */
void fd_add_contrasts(fd_report *report, const fd_process *a, const fd_process *b);

/* Those that can choose another kernel, as they stood at two ops: "threads 1 against 2"; or "". */
const char *fd_numeric_contrasts(fd_arena *arena, const fd_node *a, const fd_node *b);

#endif
