/* Compares two runs whose ops cannot be paired, as when their ranks split the work differently.
 * What both have are boundaries: the inputs and outputs of modules, and training state. */
#ifndef FD_ANALYSIS_BOUNDARIES_LAYOUTS_H
#define FD_ANALYSIS_BOUNDARIES_LAYOUTS_H

#include "analysis/analysis.h"

/* Why the runs must be compared at boundaries, to follow "because"; NULL if they need not be. */
const char *fd_reason_for_boundaries(fd_analysis *analysis);
void fd_compare_at_boundaries(fd_analysis *analysis, const char *reason);

#endif
