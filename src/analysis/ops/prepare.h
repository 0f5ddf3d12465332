/* Does on all cores what the walk would otherwise do on demand, and so changes no result. Each
 * function takes traces of run A, and treats their partners too. */
#ifndef FD_ANALYSIS_OPS_PREPARE_H
#define FD_ANALYSIS_OPS_PREPARE_H

#include "graph/graph.h"

void fd_load_steps(fd_arena *scratch, const fd_rank_traces *traces, int64_t step);
/* Loads and aligns the step, and finds its plain ops. With `looks_ahead`, cores that the ranks
 * leave idle do the same for later steps whose state differs. */
void fd_prepare_walk(fd_arena *scratch, const fd_rank_traces *traces, int64_t step,
                     bool looks_ahead);

#endif
