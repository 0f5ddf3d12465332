/* The part of a report that says what its runs did not record. */
#ifndef FD_MODEL_LEVEL_SCOPE_H
#define FD_MODEL_LEVEL_SCOPE_H

#include "model/report.h"

typedef struct fd_level_scope {
    bool is_light;
    bool has_dropped_steps;
    int64_t first_kept;   /* from this step on, every rank has its ops */
    const char *again[2]; /* for each run, the range for --steps that would show more; or NULL */
} fd_level_scope;

static inline bool fd_is_light(const fd_report *report) {
    return report->levels && report->levels->is_light;
}

#endif
