/* Compares the training state of two runs, and keeps count of all results that differ. */
#ifndef FD_ANALYSIS_OPS_STATE_H
#define FD_ANALYSIS_OPS_STATE_H

#include "analysis/analysis.h"
#include "analysis/ops/walk.h"

/* What the steps so far have shown. */
typedef struct fd_state_diff {
    bool has_compared; /* something saved, read out or watched */
    bool has_compared_state;
    bool differs; /* some result does, beyond the tolerance */
    bool state_differs;
    const char *first_result; /* the title of the first to differ that is no training state */
    int64_t first_differing_step;
    bool exceeds_rounding;

} fd_state_diff;

/* From the summaries of one rank's step in both runs, without loading it. */
bool fd_is_known_to_agree(fd_analysis *analysis, fd_rank_trace *trace, int64_t step,
                          fd_state_diff *state_diff);
/* Returns the state and the other results of one rank that differ, losses first. */
fd_pairs fd_compare_state(fd_analysis *analysis, fd_rank_trace *trace, int64_t step,
                          fd_state_diff *state_diff);

/* The sizes of run A's tensors among the pairs. */
fd_scales fd_measure_scales(fd_arena *arena, const fd_pairs *pairs);
/* Counts a pair that differs, unless it is within the tolerance. */
void fd_count_difference(fd_analysis *analysis, const fd_pair *pair, fd_scales *scales,
                         int64_t step, fd_state_diff *state_diff);

/* What a resumed run did not restore. */
typedef struct fd_resume {
    bool offset_is_guess;
    int64_t step;
    fd_remark lost_optimizer_state; /* FD_NO_REMARK if all was restored */
    fd_remark lost_buffers;
} fd_resume;

/* Shifts run B's steps by the offset that was given, if `may_use_option`, or else is found. */
void fd_line_up_steps(fd_analysis *analysis, fd_rank_trace *trace_a, bool may_use_option,
                      fd_resume *resume);
/* Adds what was lost to the findings that it explains, or else to the warnings. */
void fd_report_resume(fd_report *report, const fd_resume *resume);

#endif
