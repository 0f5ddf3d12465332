/* Choosing the Python that doctor and demo run. */
#ifndef FD_CLI_PYTHON_H
#define FD_CLI_PYTHON_H

#include "cli/cli.h"

#define FD_HELP_PYTHON                                                                       \
    "  --python PATH     the Python to use, from any environment; by default the one that\n" \
    "                    firstdiff is installed in, or python3 if only that has torch\n"

typedef struct fd_python {
    const char *program;
    const char *reason;  /* why this one: "given with --python" */
    const char *problem; /* why it cannot train, with the remedy; or NULL */
    bool lacks_only_torch;
} fd_python;

/* `given` is the value of --python, or NULL. */
fd_status fd_choose_python(fd_cli *cli, const char *given, fd_python *python, fd_error *error);

#endif
