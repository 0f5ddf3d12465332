/* Runs another program as if the user had started it. */
#ifndef FD_CLI_JOB_H
#define FD_CLI_JOB_H

#include "cli/cli.h"

typedef struct fd_variable {
    const char *name;
    const char *value; /* NULL removes it */
} fd_variable;

/* Where the job's standard output goes. FD_NOWHERE also silences its standard error. */
typedef enum fd_job_output { FD_TO_STDOUT, FD_TO_STDERR, FD_NOWHERE } fd_job_output;

typedef struct fd_job {
    const char *const *command; /* ends with NULL */
    FD_VECTOR(fd_variable) variables;
    fd_job_output output;
} fd_job;

typedef struct fd_outcome {
    int status;      /* as a shell gives it: 128 + a signal, 127 not found, 126 not runnable */
    int signal;      /* that killed it, or 0 */
    int start_errno; /* why it never started, or 0 */
    int stop_signal; /* the last signal by which the user asked us to stop, or 0 */
} fd_outcome;

fd_status fd_run_job(fd_cli *cli, const fd_job *job, fd_outcome *outcome, fd_error *error);

/* "exited with status 3", "was killed by signal 9 (Killed)" */
const char *fd_outcome_text(fd_arena *arena, const fd_outcome *outcome);

/* Fails if the user stopped the job, and has us die by the same signal in the end. */
fd_status fd_check_not_stopped(fd_cli *cli, const fd_outcome *outcome, fd_error *error);

/* Signals are held, never handled: while there is a job to pass them to, or a folder to remove
 * before we go, they stay pending and are taken up at points of our choosing. */

/* Notes what we inherited, so that a job can inherit the same. */
void fd_prepare_signals(fd_cli *cli);

/* These nest. The last release lets a pending signal take its usual course. */
void fd_hold_signals(fd_cli *cli);
void fd_release_signals(fd_cli *cli);
/* Takes a held signal that is pending; 0 if there is none. */
int fd_take_signal(const fd_cli *cli);

/* Ends this process so that its parent sees that signal. */
_Noreturn void fd_exit_by_signal(int number);

#endif
