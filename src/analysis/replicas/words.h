/* Putting ranks, groups and findings into the words of one run. */
#ifndef FD_ANALYSIS_REPLICAS_WORDS_H
#define FD_ANALYSIS_REPLICAS_WORDS_H

#include "analysis/replicas/roster.h"

/* "ranks 0 and 1 (mesh dimension tp)": the smallest known group that has both sides. */
const char *fd_group_text(fd_arena *arena, const fd_birth *birth);

#endif
