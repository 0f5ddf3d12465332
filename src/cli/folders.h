/* The folders that a command finds or makes for itself. */
#ifndef FD_CLI_FOLDERS_H
#define FD_CLI_FOLDERS_H

#include "cli/cli.h"

/* The absolute path of something in the Python package that came with this binary. */
fd_status fd_package_path(fd_cli *cli, const char *name, const char **path, fd_error *error);

/* A folder for a command's runs: `keep`, which must be new or empty, or else a temporary one.
 * Signals are held for as long as a temporary one exists. */
fd_status fd_work_folder(fd_cli *cli, const char *keep, const char **folder, fd_error *error);
/* Does nothing if there is no temporary folder. */
void fd_remove_scratch(fd_cli *cli);

#endif
