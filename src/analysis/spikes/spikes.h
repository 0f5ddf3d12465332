/* `firstdiff show --spikes`: one run against its own past. search.c finds the steps in which the
 * loss or the gradients jump, and origin.c follows each back. */
#ifndef FD_ANALYSIS_SPIKES_SPIKES_H
#define FD_ANALYSIS_SPIKES_SPIKES_H

#include "analysis/analysis.h"
#include "model/details.h"

/* The norm of all of a step's gradients, as they were before clipping; NaN if it has none. `graph`
 * may be NULL. */
double fd_gradient_norm(const fd_step_graph *graph);

typedef struct fd_spike {
    fd_spike_summary summary;
    fd_rank_trace *trace;
    uint64_t serial; /* of the mark of the loss that spikes, or of the step's last gradient */
    int64_t onset;   /* the step in which the rise began */
    double excess;
} fd_spike;

/* Adds its finding to the report, and returns the details; NULL if the step cannot be read again.
 * It frees every loaded step. `earlier` is the spike before it, or NULL. */
fd_spike_details *fd_explain_spike(fd_analysis *analysis, const fd_spike *spike,
                                   const fd_spike_summary *earlier);

#endif
