/* What must hold for any input to `explain`. The fuzzer shares it with the tests. */
#ifndef FD_TESTS_EXPLAIN_SUPPORT_H
#define FD_TESTS_EXPLAIN_SUPPORT_H

#include <stdlib.h>

#include "driver/explain.h"
#include "model/report.h"

static inline fd_report *explain_text(const char *text, size_t size) {
    fd_input_stream input = fd_input_stream_of_text("input", text, size);
    fd_report *report = NULL;
    fd_error error = {""};
    if (fd_explain_input_stream(&input, NULL, &report, &error) != FD_OK && !*error.message) {
        abort();
    }
    return report;
}

static inline bool has_same_findings(const fd_report *a, const fd_report *b) {
    bool same = b && a->verdict == b->verdict && a->findings.count == b->findings.count;
    for (size_t i = 0; same && i < a->findings.count; i++) {
        const fd_finding *x = &a->findings.items[i];
        const fd_finding *y = &b->findings.items[i];
        same = x->cause == y->cause && x->rank == y->rank && x->step == y->step;
    }
    return same;
}

/* Returns whether the text was accepted. It aborts unless the report can then be written in every
 * form, and its packet reads back to the same findings. */
static inline bool explains_soundly(const char *text, size_t size) {
    fd_report *report = explain_text(text, size);
    if (!report) {
        return false;
    }
    char *written = NULL;
    size_t length = 0;
    FILE *out = open_memstream(&written, &length);
    if (!out || fd_report_write_evidence(report, out, NULL) != FD_OK) {
        abort();
    }
    fd_report *again = explain_text(written, length);
    if (!has_same_findings(report, again) ||
        fd_report_write_text(report, out, false, NULL) != FD_OK) {
        abort();
    }
    fclose(out);
    free(written);
    fd_report_free(again);
    fd_report_free(report);
    return true;
}

#endif
