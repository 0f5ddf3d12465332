/* What lies behind a value that only one run computes: the ops that ran on that side alone, back to
 * the values that both runs have. */
#ifndef FD_ANALYSIS_OPS_ANCESTRY_H
#define FD_ANALYSIS_OPS_ANCESTRY_H

#include "analysis/ops/walk.h"

/* How well an op stands for a stretch of one-sided ops, the best first. */
typedef enum fd_merit { FD_COMMUNICATES, FD_FORKS, FD_COMPUTES, FD_ONLY_MOVES, FD_NO_OP } fd_merit;

typedef struct fd_ancestry {
    bool is_tainted;       /* a value that differs between the runs flows in */
    double error;          /* the largest such difference */
    bool is_cut_off;       /* one flows in from a step that a run has lost, and may differ */
    bool is_shared;        /* the other run has this very value */
    bool is_accounted_for; /* a candidate has been filed for it, and the value has its error */
    fd_value *first;       /* the write that stands for the one-sided ops, or NULL */
    fd_merit merit;
    fd_node *draw; /* one of them that draws, or NULL */
} fd_ancestry;

/* Also sends the walk on to the differing values that flow in. With `as_one_sided`, the op that
 * made `write` counts as one-sided even if it has a partner. */
fd_ancestry fd_ancestry_of(fd_walk *walk, fd_value *write, bool as_one_sided, const fd_query *why);
/* The same for a read that has no counterpart. */
bool fd_is_fed_a_difference(fd_walk *walk, fd_value *read, const fd_query *why);
void fd_merge_ancestry(fd_ancestry *into, const fd_ancestry *other);

#endif
