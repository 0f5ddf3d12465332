/* What the page draws beyond the JSON report, as a second document. Only page/ reads it. */
#ifndef FD_REPORT_HTML_ATLAS_H
#define FD_REPORT_HTML_ATLAS_H

#include "cause/diagnosis.h"

/* How many of a list's items to show, after its limit has been halved a number of times. */
static inline size_t fd_share_of(size_t count, size_t limit, int halvings) {
    const size_t most = limit >> halvings ? limit >> halvings : 1;
    return count < most ? count : most;
}

fd_status fd_write_atlas(const fd_report *report, int halvings, FILE *out, fd_error *error);

#endif
