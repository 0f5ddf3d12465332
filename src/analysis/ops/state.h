/* Compares one step's training state, which alone decides the verdict. */
#ifndef FD_ANALYSIS_OPS_STATE_H
#define FD_ANALYSIS_OPS_STATE_H

#include "analysis/analysis.h"

typedef struct fd_tally {
    bool has_compared; /* some state */
    bool differs;      /* beyond the tolerance */
    int64_t first_differing_step;
    bool exceeds_rounding;
    double rounding; /* the limit of the shortest dtype that differs */
} fd_tally;

typedef struct fd_magnitude {
    double squares;
    double elements;
} fd_magnitude;

typedef struct fd_scales {
    fd_map by_kind;
    FD_VECTOR(fd_magnitude) sums;
} fd_scales;

void fd_add_to_scale(fd_arena *arena, fd_scales *known, const fd_site *mark, double norm,
                     double elements);
/* The norm of a typical tensor of the mark's kind with so many elements; NaN if none was added. */
double fd_typical_size(fd_arena *arena, fd_scales *known, const fd_site *mark, double elements);

/* From the summaries of one rank's step in both runs, without loading it. */
bool fd_is_known_to_agree(fd_analysis *analysis, fd_rank_trace *trace, int64_t step,
                          fd_tally *tally);
/* Returns the state of one rank that differs, losses first. */
fd_pairs fd_compare_state(fd_analysis *analysis, fd_rank_trace *trace, int64_t step,
                          fd_tally *tally);

#endif
