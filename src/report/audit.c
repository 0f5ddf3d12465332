/* The parts of a report that only `audit` has: its headline, and what it could not check. */
#include "model/audit.h"

#include "base/text.h"
#include "report/sections.h"
#include "report/wording/wording.h"

enum { MOST_OPS = 6 };

void fd_write_audit_verdict(fd_printer *printer, const fd_report *report) {
    if (report->verdict == FD_DIVERGED) {
        fd_write_count(printer, FD_BOLD, report->findings.count, "fault");
        fd_write(printer, FD_BOLD, " in the job's own ops");
    } else {
        fd_write(printer, FD_BOLD, "%s",
                 report->verdict == FD_IDENTICAL
                     ? "no op that was checked shows a fault"
                     : "no fault was seen, but the evidence is incomplete");
    }
}

void fd_write_audit_counts(fd_printer *printer, const fd_report *report) {
    if (report->audit && report->audit->backwards) {
        fd_write(printer, FD_PLAIN, "; ");
        fd_write_count(printer, FD_PLAIN, report->audit->backwards, "hand-written backward call");
    }
    if (report->audit && report->audit->sampled) {
        fd_write(printer, FD_PLAIN, "; repeated ");
        fd_write_count(printer, FD_PLAIN, report->audit->sampled, "sampled op");
    }
}

static void write_left_out(fd_printer *printer, uint64_t count, const char *noun,
                           const char *rest) {
    if (count) {
        fd_write(printer, FD_PLAIN, "  ");
        fd_write_count(printer, FD_PLAIN, count, noun);
        fd_write(printer, FD_PLAIN, "%s", rest);
        fd_end_line(printer);
    }
}

void fd_write_unchecked(fd_printer *printer, const fd_report *report) {
    const fd_audit_scope *scope = report->audit;
    if (!scope || !(scope->unchecked.count || scope->collectives || scope->compiled_regions ||
                    scope->further_shapes || !report->steps)) {
        return;
    }
    fd_end_line(printer);
    fd_write(printer, FD_BOLD, "Not checked:");
    fd_end_line(printer);
    for (size_t i = 0; i < scope->unchecked.count; i++) {
        const fd_strings *ops = &scope->unchecked.items[i].ops;
        printer->indent = 4;
        for (size_t k = 0; k < ops->count && k < MOST_OPS; k++) {
            fd_write(printer, FD_PLAIN, "%s%s", k ? ", " : "  ", ops->items[k]);
        }
        if (ops->count > MOST_OPS) {
            fd_write(printer, FD_PLAIN, " and %zu more", ops->count - MOST_OPS);
        }
        fd_write(printer, FD_DIM, ": %s", fd_unchecked_text(scope->unchecked.items[i].reason));
        fd_end_line(printer);
    }
    write_left_out(printer, scope->collectives, "collective", "");
    write_left_out(printer, scope->compiled_regions, "call", " of compiled code");
    write_left_out(printer, scope->further_shapes, "call", " of lines that have many shapes");
    if (!report->steps) {
        fd_write(printer, FD_PLAIN, "  updates: no torch.optim optimizer ended a checked step");
        fd_end_line(printer);
    }
}

void fd_json_audit(fd_json *json, const fd_report *report) {
    const fd_audit_scope *scope = report->audit;
    if (!scope) {
        return;
    }
    fd_json_object(json, "audit", FD_JSON_LINES);
    fd_json_count(json, "backwards", scope->backwards);
    fd_json_count(json, "sampled", scope->sampled);
    fd_json_count(json, "collectives", scope->collectives);
    fd_json_count(json, "compiled_regions", scope->compiled_regions);
    fd_json_count(json, "further_shapes", scope->further_shapes);
    fd_json_array(json, "unchecked", FD_JSON_LINES);
    for (size_t i = 0; i < scope->unchecked.count; i++) {
        fd_json_object(json, NULL, FD_JSON_ONE_LINE);
        fd_json_string(json, "reason", scope->unchecked.items[i].reason);
        fd_json_string(json, "summary", fd_unchecked_text(scope->unchecked.items[i].reason));
        fd_json_strings(json, "ops", &scope->unchecked.items[i].ops, FD_JSON_ONE_LINE);
        fd_json_close(json);
    }
    fd_json_close(json);
    fd_json_array(json, "scripts", FD_JSON_LINES);
    for (size_t i = 0; i < report->findings.count; i++) {
        fd_json_string(json, NULL, report->findings.items[i].details.audit->script);
    }
    fd_json_close(json);
    fd_json_close(json);
}
