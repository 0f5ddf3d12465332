/* Compares runs that have no ops in common.
 *
 * Either their ops cannot be paired, as when their ranks split the work differently, and what both
 * have are boundaries: the inputs and outputs of modules, and training state. Or the ops were not
 * recorded, as in a light run and in the steps that --last has dropped. */
#ifndef FD_ANALYSIS_BOUNDARIES_BOUNDARIES_H
#define FD_ANALYSIS_BOUNDARIES_BOUNDARIES_H

#include "align/align.h"
#include "analysis/analysis.h"
#include "model/scope.h"

/* Why the runs must be compared at boundaries, to follow "because"; NULL if they need not be. */
const char *fd_reason_for_boundaries(fd_analysis *analysis);

/* Before any analysis. Gives the report its `levels` if a run lacks ops. */
void fd_note_levels(fd_analysis *analysis);
/* Whether this rank lacks its ops in either run. */
bool fd_is_light_rank(const fd_report *report, const fd_rank_trace *trace);
/* After it. Adds what dropped steps show, and withdraws what would have needed their ops. */
void fd_qualify_by_level(fd_analysis *analysis);
/* For light runs, in place of the search for origins in a step whose state differs. */
void fd_outline_step(fd_analysis *analysis, const fd_pairs *differing);
/* Makes it the finding's advice, and the report's, to record the finding's step in full. */
void fd_advise_recording(fd_report *report, fd_finding *finding);

#endif
