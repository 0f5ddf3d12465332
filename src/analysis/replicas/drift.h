/* Compares the holdings of each family, step by step. */
#ifndef FD_ANALYSIS_REPLICAS_DRIFT_H
#define FD_ANALYSIS_REPLICAS_DRIFT_H

#include "analysis/replicas/roster.h"

/* The families from `first` on are new: compares them as they were before this step's update. */
void fd_compare_starts(fd_roster *roster, size_t first, int64_t step);
/* Compares what the members that stepped have marked in this step. */
void fd_compare_step(fd_roster *roster, int64_t step);
/* Compares the parameters as the job left them, however many steps each rank made. */
void fd_compare_ends(fd_roster *roster);

#endif
