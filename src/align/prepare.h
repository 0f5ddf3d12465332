/* Loads and aligns the steps of several ranks at once, on threads. */
#ifndef FD_ALIGN_PREPARE_H
#define FD_ALIGN_PREPARE_H

#include "graph/graph.h"

/* Does, for the steps from `first` to `last` of these traces of run A and of their partners, what
 * would otherwise be done on demand. So it changes no result. */
void fd_prepare_steps(const fd_rank_traces *traces, int64_t first, int64_t last);

#endif
