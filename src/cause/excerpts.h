/* What a report quotes of the runs: their environments, and the source around its findings. It
 * lives in the report. */
#ifndef FD_CAUSE_EXCERPTS_H
#define FD_CAUSE_EXCERPTS_H

#include "cause/testimony.h"

typedef struct fd_setting {
    const char *key;
    const char *value;
} fd_setting;

typedef FD_VECTOR(fd_setting) fd_settings;

/* Consecutive lines of one file. */
typedef struct fd_window {
    const char *file;  /* as the findings' stacks name it */
    const char *label; /* as it is cited: "run1/path/file.py" */
    uint32_t first;
    fd_strings lines; /* indented, unless a packet has lost that */
} fd_window;

typedef struct fd_excerpts {
    fd_settings environments[2];
    FD_VECTOR(fd_window) windows;
    fd_observations observations; /* one for each finding, unless the report has testimony */
} fd_excerpts;

#endif
