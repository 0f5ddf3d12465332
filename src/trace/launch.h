/* The file in a run that says how a job, or one node's part of it, was launched and how it ended.
 */
#ifndef FD_TRACE_LAUNCH_H
#define FD_TRACE_LAUNCH_H

#include "firstdiff/record.h"
#include "trace/claim.h"
#include "trace/tables.h"

/* Gives the job's processes the launch's identity. */
#define FD_LAUNCH_VARIABLE "FIRSTDIFF_LAUNCH"

typedef struct fd_launch_file {
    fd_arena *arena;
    const char *folder;
    const char *path;
    const char *identity;
    fd_claim claim;
} fd_launch_file;

/* Fills a launch whose `arena` and `folder` are set. Unlike fd_run_create, it joins the job's other
 * launches in the folder, and promises an exit status. */
fd_status fd_launch_begin(fd_launch_file *launch, const char *const *command, fd_error *error);
/* Adds the job's exit status, as a shell gives it. */
fd_status fd_launch_finish(fd_launch_file *launch, int exit_status, fd_error *error);
/* Undoes fd_launch_begin for a job that never started, so that the folder can be used again. */
void fd_launch_abandon(const fd_launch_file *launch);

/* Notes in a process's facts which launch it came from. `folder` is absolute, with no links. */
void fd_note_launch(fd_tables *tables, fd_arena *scratch, const char *folder);

#endif
