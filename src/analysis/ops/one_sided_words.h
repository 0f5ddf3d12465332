/* Puts the candidates of one_sided.c into words. */
#ifndef FD_ANALYSIS_OPS_ONE_SIDED_WORDS_H
#define FD_ANALYSIS_OPS_ONE_SIDED_WORDS_H

#include "analysis/ops/walk.h"

/* Other ops, or an op in one run only. */
void fd_describe_paths(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding);
/* One op, given lists of different lengths. */
void fd_describe_lists(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding);
/* One op, given the results of different ops that both runs have. */
void fd_describe_wiring(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding);
/* Only casts differ. */
void fd_describe_cast(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding);

#endif
