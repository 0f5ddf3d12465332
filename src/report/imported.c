#include "report/sections.h"

#include "model/names.h"

enum { MOST_STATEMENTS = 12 };

static void write_headline(fd_printer *printer, const fd_report *report) {
    const fd_finding *first = report->findings.count ? report->findings.items : NULL;
    if (report->verdict == FD_INCONCLUSIVE) {
        fd_write(printer, FD_BOLD, "the evidence shows no difference, and cannot rule one out");
    } else if (!first) {
        fd_write(printer, FD_BOLD, "the evidence shows %s difference",
                 report->verdict == FD_IDENTICAL ? "no" : "a");
    } else if (first->cause == FD_CAUSE_UPSTREAM) {
        fd_write(printer, FD_BOLD, "the evidence shows a difference, but not where it was born");
    } else {
        fd_write(printer, FD_BOLD, "the evidence points to ");
        fd_write_count(printer, FD_BOLD, report->findings.count, "origin");
    }
}

bool fd_write_imported_heading(fd_printer *printer, const fd_report *report) {
    static const fd_style styles[] = {
        [FD_IDENTICAL] = FD_GREEN, [FD_DIVERGED] = FD_RED, [FD_INCONCLUSIVE] = FD_YELLOW};
    const fd_imported_evidence *imported = report->imported;
    if (!imported) {
        return false;
    }
    fd_write(printer, styles[report->verdict], "%s", fd_verdict_name(report->verdict));
    fd_write(printer, FD_BOLD, ": ");
    write_headline(printer, report);
    fd_end_line(printer);
    printer->indent = 2;
    fd_write(printer, FD_PLAIN, "  from a %s", imported->kind);
    if (imported->question != FD_ASKED_DIFF) {
        fd_write(printer, FD_PLAIN, " about %s", fd_question_name(imported->question));
    }
    if (*report->runs[1]) {
        fd_write(printer, FD_PLAIN, "; A is %s, B is %s; compared ", report->runs[0],
                 report->runs[1]);
    } else {
        fd_write(printer, FD_PLAIN, " in %s; checked ", report->runs[0]);
    }
    fd_write_count(printer, FD_PLAIN, report->ops, "op");
    fd_write(printer, FD_PLAIN, " on ");
    fd_write_count(printer, FD_PLAIN, report->ranks, "rank");
    fd_write_coverage(printer, report);
    fd_end_line(printer);
    return true;
}

static void write_statements(fd_printer *printer, const char *title, const fd_strings *statements) {
    if (statements->count == 0) {
        return;
    }
    fd_end_line(printer);
    fd_write(printer, FD_BOLD, "%s:", title);
    fd_end_line(printer);
    for (size_t i = 0; i < statements->count && i < MOST_STATEMENTS; i++) {
        printer->indent = 4;
        fd_write(printer, FD_PLAIN, "  - %s", statements->items[i]);
        fd_end_line(printer);
    }
    if (statements->count > MOST_STATEMENTS) {
        fd_write(printer, FD_DIM, "  and %zu more, which --json lists",
                 statements->count - MOST_STATEMENTS);
        fd_end_line(printer);
    }
}

void fd_write_imported(fd_printer *printer, const fd_report *report) {
    const fd_imported_evidence *imported = report->imported;
    if (imported) {
        write_statements(printer, "Drifted", &imported->drifted);
        write_statements(printer, "Observed", &imported->observed);
        write_statements(printer, "Inferred", &imported->inferred);
        write_statements(printer, "Unknown", &imported->unknown);
        write_statements(printer, "Limits that the evidence states", &imported->limits);
    }
}

static void write_element(fd_json *json, const char *key, const fd_element *element) {
    if (element->is_integer) {
        fd_json_integer(json, key, element->integer);
    } else {
        fd_json_real(json, key, element->real);
    }
}

static void write_elements(fd_json *json, const char *key, const fd_elements *elements) {
    if (elements->count == 0) {
        fd_json_null(json, key);
    } else if (elements->count == 1) {
        write_element(json, key, elements->items);
    } else {
        fd_json_array(json, key, FD_JSON_ONE_LINE);
        for (size_t i = 0; i < elements->count; i++) {
            write_element(json, NULL, &elements->items[i]);
        }
        fd_json_close(json);
    }
}

static void write_observation(fd_json *json, const fd_observation *seen) {
    static const char *const sizes[] = {[FD_SIZE_UNKNOWN] = NULL,
                                        [FD_ROUNDING] = "rounding",
                                        [FD_BEYOND_ROUNDING] = "beyond_rounding"};
    fd_json_object(json, NULL, FD_JSON_LINES);
    fd_json_integer(json, "rank", seen->rank);
    fd_json_string(json, "op", seen->op);
    fd_json_string(json, "tensor", *seen->tensor ? seen->tensor : NULL);
    write_elements(json, "a", &seen->values[0]);
    write_elements(json, "b", &seen->values[1]);
    fd_json_real(json, "relative_error", seen->relative_error);
    fd_json_string(json, "size", sizes[seen->size]);
    fd_json_array(json, "regions", FD_JSON_ONE_LINE);
    for (size_t i = 0; i < seen->regions.count; i++) {
        fd_json_array(json, NULL, FD_JSON_ONE_LINE);
        fd_json_count(json, NULL, seen->regions.items[i].start);
        fd_json_count(json, NULL, seen->regions.items[i].end);
        fd_json_close(json);
    }
    fd_json_close(json);
    fd_json_string(json, "contrast", *seen->contrast ? seen->contrast : NULL);
    fd_json_string(json, "role", fd_provenance_name(seen->role));
    fd_json_strings(json, "cites", &seen->cites, FD_JSON_LINES);
    fd_json_close(json);
}

void fd_json_imported(fd_json *json, const fd_report *report) {
    const fd_imported_evidence *imported = report->imported;
    if (!imported) {
        return;
    }
    fd_json_string(json, "evidence", imported->kind);
    fd_json_array(json, "observations", FD_JSON_LINES);
    for (size_t i = 0; i < imported->observations.count; i++) {
        write_observation(json, &imported->observations.items[i]);
    }
    fd_json_close(json);
    fd_json_strings(json, "observed", &imported->observed, FD_JSON_LINES);
    fd_json_strings(json, "inferred", &imported->inferred, FD_JSON_LINES);
    fd_json_strings(json, "unknown", &imported->unknown, FD_JSON_LINES);
    fd_json_strings(json, "limits", &imported->limits, FD_JSON_LINES);
}
