/* What the page draws beyond the JSON report, as a second document. Only page/ reads it. */
#ifndef FD_REPORT_HTML_VIEW_H
#define FD_REPORT_HTML_VIEW_H

#include "model/report.h"

/* How many of a list's items to show, after its limit has been halved a number of times. */
static inline size_t fd_share_of(size_t count, size_t limit, int halvings) {
    const size_t most = limit >> halvings ? limit >> halvings : 1;
    return count < most ? count : most;
}

fd_status fd_write_view(const fd_report *report, int halvings, FILE *out, fd_error *error);

#endif
