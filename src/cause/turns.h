/* The search of one step of `diff`, over all ranks. */
#ifndef FD_CAUSE_TURNS_H
#define FD_CAUSE_TURNS_H

#include "cause/origins.h"
#include "cause/verdict.h"

/* `tracks` are those of run A whose summaries do not show their state to agree. */
void fd_search_step(fd_study *study, const fd_tracks *tracks, int64_t step, fd_tally *tally,
                    fd_origins *origins);

#endif
