/* How much of the runs' work the traces hold. */
#ifndef FD_CAUSE_COVERAGE_H
#define FD_CAUSE_COVERAGE_H

#include "cause/diagnosis.h"
#include "trace/model.h"

/* Adds all of the run's steps to the report's coverage. */
void fd_measure_coverage(fd_report *report, const fd_run *run);

#endif
