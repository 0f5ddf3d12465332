/* Compares two runs whose ops cannot be paired, as when their ranks split the work differently.
 * What both have are boundaries: the inputs and outputs of modules, and training state. */
#ifndef FD_LAYOUTS_LAYOUTS_H
#define FD_LAYOUTS_LAYOUTS_H

#include "cause/study.h"

/* Why the runs must be compared at boundaries, to follow "because"; NULL if they need not be. */
const char *fd_reason_for_boundaries(fd_study *study);
void fd_compare_at_boundaries(fd_study *study, const char *reason);

#endif
