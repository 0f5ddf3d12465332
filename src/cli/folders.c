#include "cli/folders.h"

#include <errno.h>
#include <ftw.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/files.h"
#include "base/text.h"
#include "cli/signals.h"
#include "cli/terminal.h"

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
        fd_cli_say(cli, FD_WARNING, "could not remove the temporary folder '%s'; remove it by hand",
                   cli->scratch);
    }
    cli->scratch = NULL;
    fd_release_signals(cli);
}
