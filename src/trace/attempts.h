/* Works out which processes of a run were started together, and in which order. */
#ifndef FD_TRACE_ATTEMPTS_H
#define FD_TRACE_ATTEMPTS_H

#include "trace/model.h"

/* Sets each process's `attempt`, and sorts them by that and then by rank. */
void fd_number_attempts(fd_run *run);

#endif
