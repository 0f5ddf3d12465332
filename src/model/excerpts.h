/* What a report quotes of the runs: their environments, and the source around its findings. It
 * lives in the report. */
#ifndef FD_MODEL_EXCERPTS_H
#define FD_MODEL_EXCERPTS_H

#include "model/imported_evidence.h"
#include "trace/model.h"

enum { FD_WINDOW_REACH = 20, FD_MOST_QUOTED_FINDINGS = 12 };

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
    fd_observations
        observations; /* one for each finding, unless the report has imported evidence */
} fd_excerpts;

/* Fills `report->excerpts` while the runs are open. The second may be empty. Call it under
 * fd_catch_oom. */
void fd_gather_excerpts(fd_report *report, const fd_run runs[2]);
/* How a file of one run is cited. */
const char *fd_cited_path(fd_arena *arena, int side, const char *file);

#endif
