#include "model/report.h"

#include <stdlib.h>

#include "base/text.h"

const char *fd_cause_name(fd_cause cause) {
    static const char *const names[] = {"race",      "uninitialized", "unseen_write", "random",
                                        "input",     "argument",      "code_path",    "collective",
                                        "operator",  "upstream",      "not_finite",   "spike",
                                        "precision", "missing_sync"};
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

bool fd_names_faulty_op(fd_finding_type type) {
    static const bool names_op[FD_FINDING_TYPE_COUNT] = {
#define FD_FINDING(type, cause, wording)
#define FD_FINDING_AT_OP(type, cause, wording) [type] = true,
#define FD_REMARK(type, wording)
#include "model/finding_types.def"
    };
    return names_op[type];
}

fd_report *fd_new_report(fd_question question) {
    fd_report *report = malloc(sizeof *report);
    if (report) {
        *report = (fd_report){.question = question, .largest_error = NAN, .losses = {NAN, NAN}};
    }
    return report;
}

fd_finding_kind fd_kind_by_size(const fd_finding *finding) {
    if (finding->size == FD_ROUNDING) {
        return FD_KIND_ROUNDING;
    }
    const bool may_be_rounding =
        finding->cause == FD_CAUSE_CODE_PATH || finding->cause == FD_CAUSE_OPERATOR ||
        finding->cause == FD_CAUSE_COLLECTIVE || finding->cause == FD_CAUSE_UPSTREAM;
    return may_be_rounding && finding->size == FD_SIZE_UNKNOWN ? FD_KIND_UNDECIDED : FD_KIND_FAULT;
}

static bool has_earlier_op(const fd_finding *a, const fd_finding *b) {
    bool is_earlier = false;
    for (int side = 0; side < 2; side++) {
        const fd_location *own = a->locations[side];
        const fd_location *other = b->locations[side];
        if (own && other && own->rank == other->rank && own->attempt == other->attempt) {
            if (own->serial >= other->serial) {
                return false;
            }
            is_earlier = true;
        }
    }
    return is_earlier;
}

static bool comes_before(const fd_finding *a, const fd_finding *b, bool by_op) {
    return a->step < b->step || (by_op && a->step == b->step && has_earlier_op(a, b));
}

static void sort_findings(fd_report *report, bool by_op) {
    fd_finding *findings = report->findings.items;
    for (size_t i = 1; i < report->findings.count; i++) {
        for (size_t k = i; k && comes_before(&findings[k], &findings[k - 1], by_op); k--) {
            const fd_finding moved = findings[k];
            findings[k] = findings[k - 1];
            findings[k - 1] = moved;
        }
    }
}

void fd_sort_findings(fd_report *report) { sort_findings(report, false); }

void fd_sort_findings_by_op(fd_report *report) { sort_findings(report, true); }

fd_finding_kind fd_difference_of(const fd_report *report) {
    const fd_finding_kind unnamed =
        report->steps_are_unaligned ? FD_KIND_UNDECIDED : FD_KIND_ROUNDING;
    fd_finding_kind gravest = report->largest_error > 0 ? unnamed : FD_KIND_UNSET;
    for (size_t i = 0; i < report->findings.count; i++) {
        if (report->findings.items[i].kind > gravest) {
            gravest = report->findings.items[i].kind;
        }
    }
    return gravest;
}

void fd_settle_verdict(fd_report *report) {
    for (size_t i = 0; i < report->findings.count; i++) {
        fd_finding *finding = &report->findings.items[i];
        finding->kind = finding->kind ? finding->kind : fd_kind_by_size(finding);
    }
    const fd_finding_kind gravest = fd_difference_of(report);
    if (report->has_auto_tolerance ? gravest == FD_KIND_FAULT : report->findings.count > 0) {
        report->verdict = FD_DIVERGED;
    } else {
        report->verdict =
            report->lacking.count || gravest == FD_KIND_UNDECIDED ? FD_INCONCLUSIVE : FD_IDENTICAL;
    }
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
