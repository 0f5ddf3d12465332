/* Runs that do not hold every op: light ones, and those that keep only their last steps. They show
 * when a difference begins and not why, so a report on them says which steps to record in full. */
#ifndef FD_ANALYSIS_BOUNDARIES_LEVELS_H
#define FD_ANALYSIS_BOUNDARIES_LEVELS_H

#include "align/state.h"
#include "analysis/analysis.h"
#include "model/level_scope.h"

/* Before the analysis. Gives the report its `levels` if a run lacks ops. */
void fd_note_levels(fd_analysis *analysis);
/* After it. Adds what dropped steps show, and takes back what would have needed their ops. */
void fd_qualify_by_level(fd_analysis *analysis);

/* light.c: stands in for the search for origins, in a step whose state differs. */
void fd_outline_step(fd_analysis *analysis, const fd_pairs *differing);

/* dropped.c: compares the digests of the steps that a run has dropped. */
void fd_compare_dropped_steps(fd_analysis *analysis);

/* Makes the finding's advice, and the report's, to record its step in full. */
void fd_advise_recording(fd_report *report, fd_finding *finding);

#endif
