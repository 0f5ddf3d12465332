/* A run's folder, and the file in it that says how the job was launched and how it ended. */
#ifndef FD_TRACE_LAUNCH_H
#define FD_TRACE_LAUNCH_H

#include "firstdiff/record.h"

/* Adds the job's exit status, as a shell gives it, to a run that fd_run_create made. */
fd_status fd_run_finish(const char *folder, int exit_status, fd_error *error);

/* Undoes fd_run_create for a job that never started, so that the folder can be used again. */
void fd_run_abandon(const char *folder);

#endif
