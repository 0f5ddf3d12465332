/* What the report says of the loss. A step's loss is the sum of the numbers on which it called
 * backward, so it does not depend on how the batch is split into microbatches. */
#ifndef FD_ANALYSIS_LOSS_H
#define FD_ANALYSIS_LOSS_H

#include "analysis/analysis.h"

/* False if the step has no loss that is a single number. `graph` may be NULL. */
bool fd_step_loss(const fd_step_graph *graph, double *loss);

/* Notes in the report whether one rank's loss differs from its partner's. */
void fd_compare_rank_loss(fd_analysis *analysis, fd_rank_trace *trace, int64_t step);
/* Notes a difference in training state other than the loss. */
void fd_note_state_error(fd_report *report, double error, fd_dtype dtype);

/* The loss of each run as a whole, for runs whose ranks have no partners. NaN where it has none. */
void fd_run_losses(const fd_run_view run_views[2], int64_t step, double losses[2]);
void fd_compare_run_losses(fd_analysis *analysis, int64_t step, double tolerance);

#endif
