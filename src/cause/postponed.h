/* Collectives whose members are too many to hold at once. The walk notes what it would ask of them,
 * and each answers in its turn. */
#ifndef FD_CAUSE_POSTPONED_H
#define FD_CAUSE_POSTPONED_H

#include "cause/collectives.h"

typedef struct fd_postponed {
    fd_arena arena;
    size_t most_members; /* of a collective that is crossed at once */
    fd_map known;
    FD_VECTOR(struct fd_open_crossing *) crossings;
} fd_postponed;

bool fd_is_too_wide(const fd_walk *walk, const fd_crossing *cross);
void fd_postpone(fd_walk *walk, const fd_crossing *cross);

/* Whether a track of run A may be a member of any crossing from number `first` on. */
bool fd_is_asked(const fd_postponed *postponed, size_t first, const fd_track *track);
/* Walks on into what that track gave to them, and to any that this raises. */
void fd_answer_crossings(fd_walk *walk, size_t first, fd_track *track);
/* Once every track has answered, files what the collectives themselves are to blame for. */
void fd_settle_crossings(fd_walk *walk);

#endif
