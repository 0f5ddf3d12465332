/* Collectives whose members are too many to hold at once. The walk notes what it would ask of them,
 * and each answers in its turn. */
#ifndef FD_ANALYSIS_OPS_DEFERRED_COLLECTIVES_H
#define FD_ANALYSIS_OPS_DEFERRED_COLLECTIVES_H

#include "analysis/ops/collectives.h"

typedef struct fd_postponed {
    fd_arena arena;
    size_t most_members; /* of a collective that is crossed at once */
    fd_map known;
    FD_VECTOR(struct fd_open_crossing *) crossings;
} fd_postponed;

bool fd_is_too_wide(const fd_walk *walk, const fd_crossing *cross);
void fd_postpone(fd_walk *walk, const fd_crossing *cross);

/* Whether a trace of run A may be a member of any crossing from number `first` on. */
bool fd_is_asked(const fd_postponed *postponed, size_t first, const fd_rank_trace *trace);
/* Walks on into what that trace gave to them, and to any that this raises. */
void fd_answer_crossings(fd_walk *walk, size_t first, fd_rank_trace *trace);
/* Once every trace has answered, files what the collectives themselves are to blame for. */
void fd_settle_crossings(fd_walk *walk);

#endif
