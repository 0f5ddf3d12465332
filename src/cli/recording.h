/* Recording a command into a run: what record, check, doctor and demo have in common. */
#ifndef FD_CLI_RECORDING_H
#define FD_CLI_RECORDING_H

#include "cli/cli.h"
#include "cli/job.h"
#include "cli/options.h"
#include "confirm/confirmation.h"
#include "report/printer.h"
#include "trace/model.h"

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
fd_status fd_summarize_run(fd_cli *cli, const fd_recording *recording, const fd_outcome *outcome,
                           fd_error *error);

/* Both of the above, for a run that is to be compared: it fails unless the job succeeded and
 * something was recorded. */
fd_status fd_record_checked(fd_cli *cli, const fd_recording *recording, fd_error *error);

/* What any command needs that puts the Python package into a job. */
void fd_set_variable(fd_cli *cli, fd_job *job, const char *name, const char *value);
fd_status fd_set_python_path(fd_cli *cli, fd_job *job, fd_error *error);
void fd_print_start_failure(fd_cli *cli, const char *program, int cause);

/* --level, --ranks and --last, which make a recording cheap enough to leave on. */

#define FD_HELP_LEVEL                                                                          \
    "  --level light     record only training state, module boundaries and collectives; the\n" \
    "                    report then says which steps to record in full (default: full)\n"     \
    "  --ranks LIST      record these ranks in full, such as 0,8-15, and the others light\n"   \
    "  --last N          keep only the last N steps, and a digest of each earlier one\n"

/* Checks the options, and puts them in the environment that the job inherits. */
fd_status fd_export_level(fd_cli *cli, const fd_request *request, fd_error *error);

/* Asking a job to save real tensors: what record and confirm have in common. */

/* --dump-limit in bytes, or the default. */
fd_status fd_dump_limit(const fd_cli *cli, const fd_request *request, uint64_t *limit,
                        fd_error *error);

/* Puts --dump into our own environment, for the job to inherit. */
fd_status fd_export_dumps(fd_cli *cli, const fd_request *request, fd_error *error);
/* Says what --dump has saved in a run, if it was given. */
void fd_summarize_dumps(fd_cli *cli, const fd_request *request);

/* How much a run holds, from its steps' summaries alone. */

typedef struct fd_totals {
    uint64_t steps; /* that an optimizer ended; for a run, the most in one process */
    uint64_t ops;
    uint64_t unfingerprinted;
    uint64_t bytes;
} fd_totals;

/* Without views, allocations and marks, except in a step that was cut before its summary. */
uint64_t fd_step_total(const fd_step_entry *entry);
fd_totals fd_process_totals(const fd_process *process);
fd_totals fd_run_totals(const fd_run *run);

/* "6 steps, 5,318 ops, 1.2 MB" */
void fd_write_totals(fd_printer *printer, const fd_totals *totals);

/* Runs a recorded command again, until it has saved what `confirm` wants of it. */

/* Records into `rerun->folder`, and sets `rerun->ending`. No process of the job outlives it. */
fd_status fd_rerun_job(fd_cli *cli, fd_rerun *rerun, fd_error *error);

#endif
