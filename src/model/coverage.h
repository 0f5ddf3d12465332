/* How much of the runs' work the traces hold. */
#ifndef FD_MODEL_COVERAGE_H
#define FD_MODEL_COVERAGE_H

#include "model/report.h"
#include "trace/model.h"

/* Adds all of the run's steps to the report's coverage. */
void fd_measure_coverage(fd_report *report, const fd_run *run);

#endif
