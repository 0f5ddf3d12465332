#include "model/report.h"

#include <stdlib.h>

const char *fd_cause_name(fd_cause cause) {
    static const char *const names[] = {
        "race",      "uninitialized", "unseen_write", "random",   "input",      "argument",
        "code_path", "collective",    "operator",     "upstream", "not_finite", "missing_sync"};
    return (size_t)cause < FD_COUNT(names) ? names[cause] : "unknown";
}

fd_verdict fd_report_verdict(const fd_report *report) { return report->verdict; }

size_t fd_report_finding_count(const fd_report *report) { return report->findings.count; }

void fd_report_free(fd_report *report) {
    if (report) {
        fd_arena_free(&report->arena);
        free(report);
    }
}
