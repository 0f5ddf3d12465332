/* The stages of opening a run: find its files, leave out those of other runs, number its attempts.
 */
#ifndef FD_TRACE_RUN_FILES_H
#define FD_TRACE_RUN_FILES_H

#include "trace/model.h"

/* Finds and scans the files of a run's folder, and of the nodes' folders inside it. */

typedef enum fd_file_kind { FD_LAUNCH_FILE, FD_PROCESS_FILE, FD_PROBLEM_FILE } fd_file_kind;

typedef struct fd_run_file {
    fd_file_kind kind;
    fd_process *trace;   /* of a problem's file, only the path */
    const char *folder;  /* the same pointer for all of its files; the run's own at the top */
    const char *problem; /* a sentence, or NULL */
    fd_status status;
    bool is_left_out;
} fd_run_file;

typedef FD_VECTOR(fd_run_file) fd_run_files;

/* Fails only if the folder is no run, or one that this release cannot read. Of files that are
 * copies of one, all but the best are left out. */
fd_status fd_find_run_files(fd_run *run, fd_run_files *files, fd_error *error);

/* Tells the files of one run from those of other runs that were copied in among them. */

/* Leaves out what is not of the folder's run, or all if it has several with an equal claim. That
 * is said in `run->problems`. */
void fd_leave_out_other_runs(fd_run *run, fd_run_files *files);

/* Works out which processes of a run were started together, and in which order. */

/* Sets each process's `attempt`, and sorts them by that and then by rank. */
void fd_number_attempts(fd_run *run);

#endif
