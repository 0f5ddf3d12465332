#include "report/coverage.h"

#include <math.h>

static double share_of(const fd_coverage *coverage) {
    return (double)coverage->seen / (double)coverage->ops;
}

void fd_write_coverage(fd_printer *printer, const fd_report *report) {
    const fd_coverage *coverage = &report->coverage;
    if (!coverage->ops) {
        return;
    }
    const bool is_whole = coverage->seen == coverage->ops;
    /* Rounded down, so that 100% means all of it. */
    const double percent = is_whole ? 100 : fmin(floor(share_of(coverage) * 1000), 999) / 10;
    fd_write(printer, FD_PLAIN, "; ");
    fd_write(printer, is_whole ? FD_PLAIN : FD_YELLOW, "saw %s%g%% of the work%s",
             coverage->unseen_regions ? "at most " : "", percent,
             coverage->has_kernels ? ", some as whole kernels" : "");
}

void fd_json_coverage(fd_json *json, const fd_report *report) {
    const fd_coverage *coverage = &report->coverage;
    if (!coverage->ops) {
        fd_json_null(json, "coverage");
        return;
    }
    fd_json_object(json, "coverage", FD_JSON_ONE_LINE);
    fd_json_real(json, "share", share_of(coverage));
    fd_json_count(json, "ops", coverage->ops);
    fd_json_count(json, "seen", coverage->seen);
    fd_json_count(json, "unseen_regions", coverage->unseen_regions);
    fd_json_flag(json, "has_kernels", coverage->has_kernels);
    fd_json_close(json);
}
