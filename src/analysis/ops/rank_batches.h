/* The search of one step of `diff`, over all ranks. */
#ifndef FD_ANALYSIS_OPS_RANK_BATCHES_H
#define FD_ANALYSIS_OPS_RANK_BATCHES_H

#include "analysis/ops/origins.h"
#include "analysis/ops/state.h"

/* `traces` are those of run A whose summaries do not show their state to agree. */
void fd_search_step(fd_analysis *analysis, const fd_rank_traces *traces, int64_t step,
                    fd_state_diff *state_diff, fd_origins *origins);

/* After the last step: the same for the models as each rank last left them. */
void fd_search_final_state(fd_analysis *analysis, fd_state_diff *state_diff, fd_origins *origins);

#endif
