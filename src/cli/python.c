#include "cli/python.h"

#include <string.h>

#include "cli/job.h"

enum { HAS_TORCH = 40, LACKS_TORCH = 41, TOO_OLD = 42 };

/* Any Python can parse it. Its statuses are ones that no other program would give by chance. */
static const char probe_source[] = "import sys\n"
                                   "if sys.version_info < (3, 10): sys.exit(42)\n"
                                   "from importlib.util import find_spec\n"
                                   "sys.exit(40 if find_spec('torch') else 41)\n";

static fd_status probe(fd_cli *cli, fd_python *python, fd_error *error) {
    const char *const command[] = {python->program, "-c", probe_source, NULL};
    fd_outcome outcome;
    FD_TRY(fd_run_job(cli, &(fd_job){.command = command, .output = FD_NOWHERE}, &outcome, error));
    FD_TRY(fd_check_not_stopped(cli, &outcome, error));
    python->lacks_only_torch = outcome.status == LACKS_TORCH;
    if (outcome.status == HAS_TORCH) {
        return FD_OK;
    }
    const char *trouble = "is not a working Python";
    if (outcome.start_errno) {
        trouble = fd_format(&cli->arena, "cannot be run (%s)", strerror(outcome.start_errno));
    } else if (outcome.status == TOO_OLD) {
        trouble = "is older than Python 3.10";
    } else if (outcome.status == LACKS_TORCH) {
        trouble = fd_format(&cli->arena, "has no torch, which `%s -m pip install torch` would add",
                            python->program);
    }
    python->problem = fd_format(&cli->arena,
                                "%s %s; name the Python that you train with, as in "
                                "--python .venv/bin/python",
                                python->program, trouble);
    return FD_OK;
}

fd_status fd_choose_python(fd_cli *cli, const char *given, fd_python *python, fd_error *error) {
    if (given) {
        *python = (fd_python){.program = given, .reason = "given with --python"};
        return probe(cli, python, error);
    }
    if (cli->home_python) {
        *python =
            (fd_python){.program = cli->home_python, .reason = "firstdiff is installed in it"};
        FD_TRY(probe(cli, python, error));
        if (!python->problem) {
            return FD_OK;
        }
    }
    fd_python active = {.program = "python3", .reason = "the first on PATH"};
    FD_TRY(probe(cli, &active, error));
    if (!cli->home_python || !active.problem) {
        *python = active;
    }
    return FD_OK;
}
