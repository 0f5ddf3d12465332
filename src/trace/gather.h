/* Finds and scans the files of a run's folder, and of the nodes' folders inside it. */
#ifndef FD_TRACE_GATHER_H
#define FD_TRACE_GATHER_H

#include "trace/model.h"

typedef enum fd_file_kind { FD_LAUNCH_FILE, FD_PROCESS_FILE, FD_PROBLEM_FILE } fd_file_kind;

typedef struct fd_found {
    fd_file_kind kind;
    fd_process *trace;   /* of a problem's file, only the path */
    const char *folder;  /* the same pointer for all of its files; the run's own at the top */
    const char *problem; /* a sentence, or NULL */
    fd_status status;
    bool is_left_out;
} fd_found;

typedef FD_VECTOR(fd_found) fd_found_files;

/* Fails only if the folder is no run, or one that this release cannot read. Of files that are
 * copies of one, all but the best are left out. */
fd_status fd_gather_files(fd_run *run, fd_found_files *files, fd_error *error);

#endif
