#include "model/report.h"

#include <stdlib.h>

#include "base/text.h"

const char *fd_cause_name(fd_cause cause) {
    static const char *const names[] = {
        "race",      "uninitialized", "unseen_write", "random",   "input",      "argument",
        "code_path", "collective",    "operator",     "upstream", "not_finite", "missing_sync"};
    return (size_t)cause < FD_COUNT(names) ? names[cause] : "unknown";
}

fd_cause fd_cause_of(fd_finding_type type) {
    static const fd_cause causes[FD_FINDING_TYPE_COUNT] = {
        [FD_QUOTED] = FD_CAUSE_UPSTREAM,
#define FD_FINDING(type, cause, wording) [type] = (cause),
#define FD_REMARK(type, wording)
#include "model/finding_types.def"
    };
    return causes[type];
}

fd_report *fd_new_report(fd_question question) {
    fd_report *report = malloc(sizeof *report);
    if (report) {
        *report = (fd_report){.question = question, .largest_error = NAN, .losses = {NAN, NAN}};
    }
    return report;
}

void fd_settle_verdict(fd_report *report) {
    report->verdict = report->findings.count  ? FD_DIVERGED
                      : report->lacking.count ? FD_INCONCLUSIVE
                                              : FD_IDENTICAL;
}

const char *fd_length_unit(const fd_lengths *lengths) {
    static const char *const names[] = {"", "steps", "backward passes", "model outputs"};
    return names[lengths->unit];
}

const char *fd_report_format(fd_report *report, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *text = fd_vformat(&report->arena, format, arguments);
    va_end(arguments);
    return text;
}

void fd_add_message(fd_report *report, fd_strings *list, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *text = fd_vformat(&report->arena, format, arguments);
    va_end(arguments);
    fd_add_once(&report->arena, list, text);
}

void fd_warn_of_finding(fd_report *report, fd_remark remark, const fd_finding *finding) {
    remark.finding = fd_copy(&report->arena, finding, sizeof *finding);
    FD_PUSH(&report->arena, report->finding_warnings,
            (fd_finding_warning){report->warnings.count, remark});
}

fd_verdict fd_report_verdict(const fd_report *report) { return report->verdict; }

size_t fd_report_finding_count(const fd_report *report) { return report->findings.count; }

void fd_report_free(fd_report *report) {
    if (report) {
        fd_arena_free(&report->arena);
        free(report);
    }
}
