/* One look behind a collective's result, at what its members gave. */
#ifndef FD_ANALYSIS_OPS_COLLECTIVES_H
#define FD_ANALYSIS_OPS_COLLECTIVES_H

#include "analysis/ops/walk.h"

typedef struct fd_crossing {
    fd_value *const *results;
    fd_value *const *parts;
    fd_node *launches[2];
    const fd_query *why;
} fd_crossing;

/* What the members have said. */
typedef struct fd_answers {
    size_t counts[2];
    bool any_differs;
    bool has_other_members;
    bool has_race;
} fd_answers;

/* Equal for crossings that ask the same of the members. */
uint64_t fd_question_key(const fd_crossing *cross);
/* Returns whether what this member gave differs between the runs. */
bool fd_explain_member(fd_walk *walk, const fd_crossing *cross, fd_node *const member[2]);
/* Files a candidate if the collective itself is to blame. */
void fd_judge_collective(fd_walk *walk, const fd_crossing *cross, const fd_answers *said);

#endif
