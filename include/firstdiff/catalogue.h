/* Reports name known issues that fit their findings. docs/reference/known-issues.md has the files'
 * format. */
#ifndef FIRSTDIFF_CATALOGUE_H
#define FIRSTDIFF_CATALOGUE_H

#include "firstdiff/diff.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Adds a file of known issues to the built-in ones and to those that FIRSTDIFF_CATALOGUE names.
 * It fails if the file cannot be read or is malformed. */
FD_API fd_status fd_options_catalogue(fd_options *options, const char *path, fd_error *error);

#ifdef __cplusplus
}
#endif
#endif
