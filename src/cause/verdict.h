/* Compares one step's training state, which alone decides the verdict. */
#ifndef FD_CAUSE_VERDICT_H
#define FD_CAUSE_VERDICT_H

#include "cause/study.h"

typedef struct fd_tally {
    bool has_compared; /* some state */
    bool differs;      /* beyond the tolerance */
    int64_t first_differing_step;
    bool exceeds_rounding;
    double rounding; /* the limit of the shortest dtype that differs */
} fd_tally;

/* Returns the state of one rank that differs, losses first. */
fd_pairs fd_compare_state(fd_study *study, fd_track *track, int64_t step, fd_tally *tally);

#endif
