/* Runs a recorded command again, until it has saved what `confirm` wants of it. */
#ifndef FD_CLI_CONFIRM_RERUN_H
#define FD_CLI_CONFIRM_RERUN_H

#include "cli/cli.h"
#include "confirm/confirmation.h"

/* Records into `rerun->folder`, and sets `rerun->ending`. No process of the job outlives it. */
fd_status fd_rerun_job(fd_cli *cli, fd_rerun *rerun, fd_error *error);

#endif
