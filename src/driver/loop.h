#ifndef FD_DRIVER_LOOP_H
#define FD_DRIVER_LOOP_H

#include "analysis/analysis.h"

/* Takes the comparer through the open runs. Call it under fd_catch_oom. */
void fd_run_comparer(fd_analysis *analysis, const fd_comparer *comparer);

/* "Run A", "Run B" or "The run". */
const char *fd_run_title(const fd_analysis *analysis, int side);

#endif
