#include "report/boundaries.h"

#include "model/boundary_scope.h"

enum { MOST_NAMES = 3 };

static void write_noisy(fd_printer *printer, const fd_strings *names) {
    if (!names->count) {
        return;
    }
    printer->indent = 2;
    fd_write(printer, FD_PLAIN, "  left out, as rounding noise that the optimizer magnifies: ");
    for (size_t i = 0; i < names->count && i < MOST_NAMES; i++) {
        fd_write(printer, FD_PLAIN, "%s%s", i ? ", " : "", names->items[i]);
    }
    if (names->count > MOST_NAMES) {
        fd_write(printer, FD_PLAIN, " and %zu more", names->count - MOST_NAMES);
    }
    fd_end_line(printer);
}

void fd_write_boundaries(fd_printer *printer, const fd_report *report) {
    const fd_boundary_scope *scope = report->boundaries;
    if (!scope) {
        return;
    }
    printer->indent = 2;
    fd_write(printer, FD_PLAIN, "  compared at module boundaries, because %s: ", scope->reason);
    fd_write_count(printer, FD_PLAIN, scope->by_sketch, "tensor");
    fd_write(printer, FD_PLAIN, " by sketch, %llu by magnitude alone, %llu not at all",
             (unsigned long long)scope->by_magnitude, (unsigned long long)scope->uncompared);
    fd_end_line(printer);
    if (*scope->default_for) {
        fd_write(printer, FD_PLAIN,
                 "  the tolerance of %g is the default for %s; --tolerance sets another",
                 report->tolerance, scope->default_for);
        fd_end_line(printer);
    }
    write_noisy(printer, &scope->noisy);
}

void fd_json_boundaries(fd_json *json, const fd_report *report) {
    const fd_boundary_scope *scope = report->boundaries;
    if (!scope) {
        return;
    }
    fd_json_object(json, "boundaries", FD_JSON_LINES);
    fd_json_string(json, "reason", scope->reason);
    fd_json_count(json, "ranks_a", scope->ranks[0]);
    fd_json_count(json, "ranks_b", scope->ranks[1]);
    fd_json_string(json, "default_tolerance_for", *scope->default_for ? scope->default_for : NULL);
    fd_json_count(json, "by_sketch", scope->by_sketch);
    fd_json_count(json, "by_magnitude", scope->by_magnitude);
    fd_json_count(json, "uncompared", scope->uncompared);
    fd_json_strings(json, "noisy", &scope->noisy, FD_JSON_LINES);
    fd_json_close(json);
}
