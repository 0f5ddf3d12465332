/* Compares the results that are not training state: what two runs save, read out and watch, and
 * their models as they last left them. */
#ifndef FD_ANALYSIS_OPS_RESULTS_H
#define FD_ANALYSIS_OPS_RESULTS_H

#include "analysis/ops/state.h"

/* Whether the summaries of a step leave none of its results to be compared. */
bool fd_results_are_known_to_agree(const fd_summary *a, const fd_summary *b);
/* Adds the results of one rank's step that differ to `differing`. */
void fd_compare_results(fd_analysis *analysis, fd_step_graph *const graphs[2],
                        fd_state_diff *state_diff, fd_pairs *differing);
/* Says what cannot be known of the results of a step that --last has dropped. */
void fd_note_dropped_results(fd_report *report, const fd_summary *a, const fd_summary *b);
/* Returns the tensors of one rank's final models that differ. It unloads steps first. */
fd_pairs fd_compare_final_state(fd_analysis *analysis, fd_rank_trace *trace,
                                fd_state_diff *state_diff);

/* A comparison at boundaries within a number covers training state alone. This has its report say
 * so. */
void fd_note_omitted_results(fd_analysis *analysis);

/* Whether two read-outs differ only in numbers, such as clock readings, that lie beside what was
 * computed from weights. */
bool fd_differs_only_by_packed_numbers(fd_flow *flow, const fd_pair *read_out);

/* For the walk's `stops_at`, with the walk as its context: whether two reads take such numbers into
 * a short list of figures. */
bool fd_stops_at_packed_numbers(void *context, fd_value *const reads[2], const fd_query *query);
/* Whether what two ops read is such a list, and one of those numbers differs. */
bool fd_holds_packed_number(fd_walk *walk, const fd_pair *read_out);

#endif
