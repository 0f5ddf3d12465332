/* Asking a job to save real tensors: what record and confirm have in common. */
#ifndef FD_CLI_DUMPS_H
#define FD_CLI_DUMPS_H

#include "cli/options.h"

/* --dump-limit in bytes, or the default. */
fd_status fd_dump_limit(const fd_cli *cli, const fd_request *request, uint64_t *limit,
                        fd_error *error);

/* Puts --dump into our own environment, for the job to inherit. */
fd_status fd_ask_for_dumps(fd_cli *cli, const fd_request *request, fd_error *error);
/* Says what --dump has saved in a run, if it was given. */
void fd_sum_up_dumps(fd_cli *cli, const fd_request *request);

#endif
