/* --level and --last, which make a recording cheap enough to leave on. */
#ifndef FD_CLI_LEVEL_H
#define FD_CLI_LEVEL_H

#include "cli/options.h"

#define FD_LEVEL_OPTIONS " level= last="
#define FD_HELP_LEVEL                                                                          \
    "  --level light     record only training state, module boundaries and collectives; the\n" \
    "                    report then says which steps to record in full (default: full)\n"     \
    "  --last N          keep only the last N steps, and a digest of each earlier one\n"

/* Checks the options, and puts them in the environment that the job inherits. */
fd_status fd_ask_for_level(fd_cli *cli, const fd_request *request, fd_error *error);

#endif
