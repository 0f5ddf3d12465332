/* Recording a command into a run: what record, check, doctor and demo have in common. */
#ifndef FD_CLI_RECORDING_H
#define FD_CLI_RECORDING_H

#include "cli/job.h"

typedef struct fd_recording {
    const char *folder;
    const char *const *command; /* ends with NULL */
    bool deterministic;
    const char *steps; /* "A:B", or NULL */
    fd_job_output output;
} fd_recording;

/* A job that fails or cannot start is no failure here: `outcome` tells. If it could not start, that
 * has been said, and the folder is free again. */
fd_status fd_record_job(fd_cli *cli, const fd_recording *recording, fd_outcome *outcome,
                        fd_error *error);

/* Says what the run holds, or why it holds nothing. Unless other launches share it, it is then open
 * as `cli->run`. */
fd_status fd_sum_up(fd_cli *cli, const fd_recording *recording, const fd_outcome *outcome,
                    fd_error *error);

/* Both of the above, for a run that is to be compared: it fails unless the job succeeded and
 * something was recorded. */
fd_status fd_record_whole(fd_cli *cli, const fd_recording *recording, fd_error *error);

/* What any command needs that puts the Python package into a job. */
void fd_set_variable(fd_cli *cli, fd_job *job, const char *name, const char *value);
fd_status fd_set_python_path(fd_cli *cli, fd_job *job, fd_error *error);
void fd_explain_no_start(fd_cli *cli, const char *program, int cause);

#endif
