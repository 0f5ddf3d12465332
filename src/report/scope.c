/* What a report rests on: the share of the work that was seen, the level at which the runs were
 * recorded, and how they were compared. */
#include <inttypes.h>
#include <math.h>

#include "base/text.h"
#include "model/scope.h"
#include "report/sections.h"

static double share_of(const fd_coverage *coverage) {
    return (double)coverage->seen / (double)coverage->ops;
}

/* Such a finding proves that some work was done without an op. */
static bool has_unseen_write(const fd_report *report) {
    for (size_t i = 0; i < report->findings.count; i++) {
        if (report->findings.items[i].cause == FD_CAUSE_UNSEEN_WRITE) {
            return true;
        }
    }
    return false;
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
    fd_write(printer, is_whole ? FD_PLAIN : FD_YELLOW, "saw %s%g%% of the work%s%s",
             coverage->unseen_regions || has_unseen_write(report) ? "at most " : "", percent,
             report->levels && report->levels->has_dropped_steps ? " in the steps that were kept"
                                                                 : "",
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

void fd_write_levels(fd_printer *printer, const fd_report *report) {
    const fd_level_scope *scope = report->levels;
    printer->indent = 2;
    if (scope && scope->is_light) {
        fd_write(printer, FD_PLAIN,
                 "  %sat the light level: no ops, and so nothing that is read out",
                 scope->has_full_ranks ? "some ranks are " : "");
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
    fd_json_flag(json, "has_full_ranks", scope->has_full_ranks);
    fd_json_count(json, "first_kept_step", (uint64_t)scope->first_kept);
    fd_json_string(json, "record_a", scope->again[0]);
    fd_json_string(json, "record_b", scope->again[1]);
    fd_json_close(json);
}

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

static void write_names(fd_printer *printer, const fd_strings *names) {
    for (size_t i = 0; i < names->count && i < MOST_NAMES; i++) {
        fd_write(printer, FD_PLAIN, "%s%s", i ? " + " : "", names->items[i]);
    }
    fd_write(printer, FD_PLAIN, "%s", names->count > MOST_NAMES ? " + ..." : "");
}

/* One example of each way in which parameters were paired. */
static void write_map(fd_printer *printer, const fd_boundary_scope *scope) {
    for (size_t i = 0; i < scope->map.count; i++) {
        const fd_parameter_match *match = &scope->map.items[i];
        size_t count = 0;
        for (size_t k = 0; k < scope->map.count && (count || k <= i); k++) {
            const bool is_alike = fd_equal(scope->map.items[k].how, match->how);
            if (is_alike && k < i) {
                break;
            }
            count += is_alike;
        }
        if (count) {
            printer->indent = 4;
            fd_write(printer, FD_PLAIN, "  paired %zu as %s, such as ", count, match->how);
            write_names(printer, &match->names[0]);
            fd_write(printer, FD_PLAIN, " with ");
            write_names(printer, &match->names[1]);
            fd_end_line(printer);
        }
    }
}

static void write_flip(fd_printer *printer, const fd_flipped_choice *flip) {
    if (!flip->location) {
        return;
    }
    printer->indent = 4;
    fd_write(printer, FD_PLAIN, "  rounding first flips a choice in step %" PRId64 ": ",
             flip->location->step);
    if (isnan(flip->count)) {
        fd_write(printer, FD_PLAIN, "some");
    } else {
        fd_write(printer, FD_PLAIN, "about %.0f", flip->count);
    }
    fd_write(printer, FD_PLAIN, " of the %.0f that %s makes%s%s go another way", flip->choices,
             flip->location->op, *flip->location->module ? " in " : "", flip->location->module);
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
    if (scope->omits_results) {
        fd_write(
            printer, FD_PLAIN,
            report->has_auto_tolerance
                ? "  what is saved, read out or left in parts, or in another form, was not compared"
                : "  final models and what is saved or read out were not compared");
        fd_end_line(printer);
    }
    write_map(printer, scope);
    write_flip(printer, &scope->flip);
    if (scope->has_short_dtype && report->verdict == FD_IDENTICAL) {
        fd_write(printer, FD_PLAIN,
                 "  at this precision, other code that changes values by under 1%% can pass; "
                 "float32 shows more");
        fd_end_line(printer);
    }
    if (scope->has_vouched_step) {
        fd_write(printer, FD_YELLOW,
                 "  after step %" PRId64
                 " rounding has grown so large that only other settings and arguments would show",
                 scope->vouched_step);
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
    fd_json_null(json, "default_tolerance_for");
    if (scope->has_vouched_step) {
        fd_json_integer(json, "vouched_until_step", scope->vouched_step);
    } else {
        fd_json_null(json, "vouched_until_step");
    }
    if (scope->flip.location) {
        fd_json_object(json, "flip", FD_JSON_ONE_LINE);
        fd_json_integer(json, "step", scope->flip.location->step);
        fd_json_string(json, "op", scope->flip.location->op);
        fd_json_string(json, "module", scope->flip.location->module);
        fd_json_real(json, "flipped", scope->flip.count);
        fd_json_real(json, "choices", scope->flip.choices);
        fd_json_close(json);
    } else {
        fd_json_null(json, "flip");
    }
    fd_json_array(json, "map", FD_JSON_LINES);
    for (size_t i = 0; i < scope->map.count; i++) {
        fd_json_object(json, NULL, FD_JSON_ONE_LINE);
        fd_json_strings(json, "a", &scope->map.items[i].names[0], FD_JSON_ONE_LINE);
        fd_json_strings(json, "b", &scope->map.items[i].names[1], FD_JSON_ONE_LINE);
        fd_json_string(json, "how", scope->map.items[i].how);
        fd_json_close(json);
    }
    fd_json_close(json);
    fd_json_count(json, "by_sketch", scope->by_sketch);
    fd_json_count(json, "by_magnitude", scope->by_magnitude);
    fd_json_count(json, "uncompared", scope->uncompared);
    fd_json_strings(json, "noisy", &scope->noisy, FD_JSON_LINES);
    fd_json_close(json);
}
