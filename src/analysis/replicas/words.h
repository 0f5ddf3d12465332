/* Putting ranks, groups and findings into the words of one run. */
#ifndef FD_ANALYSIS_REPLICAS_WORDS_H
#define FD_ANALYSIS_REPLICAS_WORDS_H

#include "analysis/replicas/roster.h"

/* "a, b and c"; a long list ends in "and 12 more". */
const char *fd_names_text(fd_arena *arena, const fd_strings *names);
/* "ranks 0 and 1 (mesh dimension tp)": the smallest known group that has both sides. */
const char *fd_group_text(fd_arena *arena, const fd_birth *birth);
/* Rewrites a finding of the engine, which speaks of two runs, for two ranks. */
void fd_speak_of_ranks(fd_report *report, fd_finding *finding);

#endif
