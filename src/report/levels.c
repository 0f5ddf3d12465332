#include "report/levels.h"

#include <inttypes.h>

#include "model/level_scope.h"

void fd_write_levels(fd_printer *printer, const fd_report *report) {
    const fd_level_scope *scope = report->levels;
    printer->indent = 2;
    if (scope && scope->is_light) {
        fd_write(printer, FD_PLAIN,
                 "  at the light level: training state and module boundaries alone");
        fd_end_line(printer);
    }
    if (scope && scope->has_dropped_steps) {
        fd_write(printer, FD_PLAIN, "  the steps before %" PRId64 " have only their digests",
                 scope->first_kept);
        fd_end_line(printer);
    }
}

void fd_json_levels(fd_json *json, const fd_report *report) {
    const fd_level_scope *scope = report->levels;
    if (!scope) {
        return;
    }
    fd_json_object(json, "level", FD_JSON_LINES);
    fd_json_flag(json, "is_light", scope->is_light);
    fd_json_count(json, "first_kept_step", (uint64_t)scope->first_kept);
    fd_json_string(json, "record_a", scope->again[0]);
    fd_json_string(json, "record_b", scope->again[1]);
    fd_json_close(json);
}
