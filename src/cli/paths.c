/* What a command finds or makes for itself: the Python package, a work folder, and a Python. */
#include "base/files.h"
#include "base/text.h"
#include "cli/cli.h"
#include "cli/job.h"
#include <errno.h>
#include <ftw.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

fd_status fd_package_path(fd_cli *cli, const char *name, const char **path, fd_error *error) {
    /* The binary is in the package's bin/, or in a prefix that has the package under share/. */
    static const char *const places[] = {"..", FD_PACKAGE_FROM_COMMAND};
    char binary[PATH_MAX];
    if (!realpath("/proc/self/exe", binary)) {
        return FD_FAIL(error, FD_IO,
                       "cannot find firstdiff's own files: /proc/self/exe: %s; "
                       "mount /proc",
                       strerror(errno));
    }
    const int folder_length = (int)(fd_base_name(binary) - binary);
    for (size_t i = 0; i < FD_COUNT(places); i++) {
        char package[PATH_MAX];
        if (realpath(fd_format(&cli->arena, "%.*s%s", folder_length, binary, places[i]), package) &&
            access(fd_format(&cli->arena, "%s/boot/sitecustomize.py", package), R_OK) == 0) {
            *path = fd_format(&cli->arena, "%s/%s", package, name);
            return FD_OK;
        }
    }
    return FD_FAIL(error, FD_MISSING,
                   "%s has been separated from its Python package, which recording needs; link to "
                   "the installed command instead of copying it, or install firstdiff again",
                   binary);
}

static fd_status check_unused(fd_cli *cli, const char *folder, fd_error *error) {
    fd_strings names = {0};
    const int failure = fd_list_folder(&cli->arena, folder, &names);
    if (failure && failure != ENOENT) {
        return FD_FAIL(error, FD_IO, "cannot keep runs in '%s': %s; give --keep a new folder",
                       folder, strerror(failure));
    }
    if (names.count > 0) {
        return FD_FAIL(error, FD_EXISTS,
                       "'%s' is not empty, and nothing is overwritten; give --keep a new folder, "
                       "or remove this one yourself",
                       folder);
    }
    return FD_OK;
}

fd_status fd_work_folder(fd_cli *cli, const char *keep, const char **folder, fd_error *error) {
    if (keep) {
        *folder = keep;
        return check_unused(cli, keep, error);
    }
    const char *parent = getenv("TMPDIR");
    parent = parent && *parent ? parent : "/tmp";
    char *pattern = fd_format(&cli->arena, "%s/firstdiff-XXXXXX", parent);
    fd_hold_signals(cli);
    if (!mkdtemp(pattern)) {
        fd_set_message(error,
                       "cannot make a folder in '%s': %s; set TMPDIR to one you can write in",
                       parent, strerror(errno));
        fd_release_signals(cli);
        return FD_IO;
    }
    *folder = cli->scratch = pattern;
    return FD_OK;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place) {
    (void)status, (void)type, (void)place;
    remove(path);
    return 0;
}

void fd_remove_scratch(fd_cli *cli) {
    if (!cli->scratch) {
        return;
    }
    /* Links and mounts are not followed, so nothing outside the folder can be touched. */
    nftw(cli->scratch, remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
    if (access(cli->scratch, F_OK) == 0) {
        fd_print_message(cli, FD_WARNING,
                         "could not remove the temporary folder '%s'; remove it by hand",
                         cli->scratch);
    }
    cli->scratch = NULL;
    fd_release_signals(cli);
}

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
