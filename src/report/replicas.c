/* The part of a report that only `replicas` has: each parameter, its ranks and its drift. */
#include "report/sections.h"

#include <inttypes.h>
#include <math.h>

#include "base/text.h"

enum {
    MOST_ROWS = 10,
    MOST_CLASSES = 6,
    MOST_NAMES = 4,
    MOST_GROUPS = 4,
    MOST_RANKS = 8,
    WIDEST_NAME = 44
};

void fd_write_replicas_verdict(fd_printer *printer, const fd_report *report) {
    size_t parted = 0;
    for (size_t i = 0; i < report->replicated.count; i++) {
        parted += report->replicated.items[i].since >= 0;
    }
    if (report->verdict == FD_INCONCLUSIVE) {
        fd_write(printer, FD_BOLD, "%s",
                 parted                     ? "replicas differ, and the evidence is incomplete"
                 : report->replicated.count ? "no drift was seen, but the evidence is incomplete"
                                            : "no replicas could be compared");
    } else if (report->verdict == FD_DIVERGED) {
        fd_write(printer, FD_BOLD, "replicas first part at step %" PRId64,
                 report->findings.items[0].step);
        fd_write(printer, FD_BOLD, parted ? "; %zu of " : "", parted);
        if (parted) {
            fd_write_count(printer, FD_BOLD, report->replicated.count, "replicated parameter");
            fd_write(printer, FD_BOLD, parted == 1 ? " drifts" : " drift");
        }
    } else if (report->replicated.count) {
        fd_write(printer, FD_BOLD, "the ranks agree on ");
        fd_write_count(printer, FD_BOLD, report->replicated.count, "replicated parameter");
    } else {
        fd_write(printer, FD_BOLD, "no parameter has a replica, so none can drift");
    }
}

static void write_ranks(fd_printer *printer, const fd_ranks *ranks) {
    const int64_t span = ranks->items[ranks->count - 1] - ranks->items[0];
    if (ranks->count > MOST_NAMES && span + 1 == (int64_t)ranks->count) {
        fd_write(printer, FD_PLAIN, "%" PRId64 "-%" PRId64, ranks->items[0],
                 ranks->items[0] + span);
        return;
    }
    for (size_t i = 0; i < ranks->count && i < MOST_RANKS; i++) {
        fd_write(printer, FD_PLAIN, "%s%" PRId64, i ? "," : "", ranks->items[i]);
    }
    fd_write(printer, FD_PLAIN, "%s", ranks->count > MOST_RANKS ? ",..." : "");
}

static void write_growth(fd_printer *printer, const fd_replicated *row) {
    if (!row->gaps.count) {
        return;
    }
    const fd_gap *first = &row->gaps.items[0];
    const fd_gap *last = &row->gaps.items[row->gaps.count - 1];
    if (isnan(first->relative_error) || isnan(last->relative_error)) {
        fd_write(printer, FD_PLAIN, "; the gap cannot be measured");
        return;
    }
    fd_write(printer, FD_PLAIN, "; gap ");
    fd_write_relative_error(printer, first->relative_error, false);
    if (last != first && fmax(first->relative_error, last->relative_error) >= FD_ERROR_FLOOR) {
        fd_write(printer, FD_PLAIN, ", then ");
        fd_write_relative_error(printer, last->relative_error, false);
        fd_write(printer, FD_PLAIN, " at step %" PRId64, last->step);
    }
    if (last->relative_error > fmax(first->relative_error, FD_ERROR_FLOOR)) {
        fd_write(printer, FD_PLAIN, " (+%.1g a step)",
                 (last->relative_error - first->relative_error) /
                     (double)(last->step - first->step));
    }
}

static void write_row(fd_printer *printer, const fd_replicated *row, size_t width) {
    fd_write(printer, FD_RED, "  %s", row->name);
    fd_pad(printer, width + 4);
    printer->indent = width + 4;
    fd_write(printer, FD_PLAIN, "from step %" PRId64, row->since);
    if (row->has_drifted) {
        write_growth(printer, row);
    } else {
        fd_write(printer, FD_PLAIN, "; the parameter itself is equal at the end");
    }
    for (size_t i = 0; i < row->drifted_state.count && i < MOST_NAMES; i++) {
        fd_write(printer, FD_PLAIN, "%s%s", i ? ", " : "; state ", row->drifted_state.items[i]);
    }
    if (row->odd_ranks.count) {
        fd_write(printer, FD_PLAIN, "; odd rank%s ", row->odd_ranks.count > 1 ? "s" : "");
        write_ranks(printer, &row->odd_ranks);
    }
    fd_end_line(printer);
}

static void write_drift(fd_printer *printer, const fd_report *report) {
    size_t width = 0;
    size_t count = 0;
    for (size_t i = 0; i < report->replicated.count; i++) {
        const fd_replicated *row = &report->replicated.items[i];
        const size_t length = strnlen(row->name, WIDEST_NAME);
        width = row->since >= 0 && count++ < MOST_ROWS && length > width ? length : width;
    }
    if (!count) {
        return;
    }
    fd_end_line(printer);
    fd_write(printer, FD_BOLD, "What drifts (the gap is relative, in the L2 norm):");
    fd_end_line(printer);
    for (size_t i = 0, shown = 0; i < report->replicated.count && shown < MOST_ROWS; i++) {
        if (report->replicated.items[i].since >= 0) {
            write_row(printer, &report->replicated.items[i], width);
            shown++;
        }
    }
    fd_write_remainder(printer, count, MOST_ROWS);
}

/* Parameters that have the same ranks, for the same reason, are listed together. */
static bool are_alike(const fd_replicated *a, const fd_replicated *b) {
    bool alike = a->groups.count == b->groups.count && fd_equal(a->reason, b->reason);
    for (size_t i = 0; alike && i < a->groups.count; i++) {
        const fd_ranks *ranks[] = {&a->groups.items[i], &b->groups.items[i]};
        alike = ranks[0]->count == ranks[1]->count &&
                !memcmp(ranks[0]->items, ranks[1]->items, ranks[0]->count * sizeof(int64_t));
    }
    return alike;
}

static void write_name(fd_printer *printer, const char *name, size_t index) {
    if (index < MOST_NAMES) {
        fd_write(printer, FD_PLAIN, "%s%s", index ? ", " : "", name);
    }
}

static void end_names(fd_printer *printer, size_t count) {
    if (count > MOST_NAMES) {
        fd_write(printer, FD_PLAIN, " and %zu more", count - MOST_NAMES);
    }
    fd_end_line(printer);
}

static void write_fate(fd_printer *printer, const fd_report *report, const fd_replicated *first,
                       bool is_apart) {
    size_t count = 0;
    for (size_t i = 0; i < report->replicated.count; i++) {
        const fd_replicated *row = &report->replicated.items[i];
        if ((row->since >= 0) != is_apart || !are_alike(first, row)) {
            continue;
        }
        if (!count) {
            printer->indent = 6;
            fd_write(printer, is_apart ? FD_RED : FD_GREEN, "    %s", is_apart ? "apart" : "equal");
            fd_write(printer, FD_PLAIN, ": ");
        }
        write_name(printer, row->name, count++);
    }
    if (count) {
        end_names(printer, count);
    }
}

static void write_class(fd_printer *printer, const fd_report *report, const fd_replicated *first) {
    printer->indent = 4;
    fd_write(printer, FD_PLAIN, "  ranks ");
    for (size_t i = 0; i < first->groups.count && i < MOST_GROUPS; i++) {
        fd_write(printer, FD_PLAIN, "%s", i ? " / " : "");
        write_ranks(printer, &first->groups.items[i]);
    }
    fd_write(printer, FD_PLAIN, "%s, since %s", first->groups.count > MOST_GROUPS ? " / ..." : "",
             first->reason);
    fd_end_line(printer);
    write_fate(printer, report, first, true);
    write_fate(printer, report, first, false);
}

static void write_agreement(fd_printer *printer, const fd_report *report) {
    fd_end_line(printer);
    fd_write(printer, FD_BOLD, "Who must agree:");
    fd_end_line(printer);
    const fd_replicated *shown[MOST_CLASSES];
    size_t classes = 0;
    size_t left_out = 0;
    for (size_t i = 0; i < report->replicated.count; i++) {
        const fd_replicated *row = &report->replicated.items[i];
        size_t known = 0;
        while (known < classes && !are_alike(shown[known], row)) {
            known++;
        }
        if (known == MOST_CLASSES) {
            left_out++;
        } else if (known == classes) {
            write_class(printer, report, shown[classes++] = row);
        }
    }
    fd_write_remainder(printer, left_out, 0);
    if (report->unreplicated.count) {
        printer->indent = 4;
        fd_write(printer, FD_PLAIN, "  no two ranks, since each holds its own part: ");
        for (size_t i = 0; i < report->unreplicated.count; i++) {
            write_name(printer, report->unreplicated.items[i], i);
        }
        end_names(printer, report->unreplicated.count);
    }
}

void fd_write_replicas(fd_printer *printer, const fd_report *report) {
    if (report->ranks > 1 && (report->replicated.count || report->unreplicated.count)) {
        write_drift(printer, report);
        write_agreement(printer, report);
    }
}

static void json_ranks(fd_json *json, const char *key, const fd_ranks *ranks) {
    fd_json_array(json, key, FD_JSON_ONE_LINE);
    for (size_t i = 0; i < ranks->count; i++) {
        fd_json_integer(json, NULL, ranks->items[i]);
    }
    fd_json_close(json);
}

static void write_parameter(fd_json *json, const fd_replicated *row) {
    fd_json_object(json, NULL, FD_JSON_LINES);
    fd_json_string(json, "name", row->name);
    fd_json_array(json, "groups", FD_JSON_ONE_LINE);
    for (size_t i = 0; i < row->groups.count; i++) {
        json_ranks(json, NULL, &row->groups.items[i]);
    }
    fd_json_close(json);
    fd_json_string(json, "reason", row->reason);
    if (row->is_trained) {
        fd_json_flag(json, "synchronised", row->is_synchronised);
    } else {
        fd_json_null(json, "synchronised");
    }
    fd_json_flag(json, "drifted", row->has_drifted);
    if (row->since >= 0) {
        fd_json_integer(json, "since", row->since);
    } else {
        fd_json_null(json, "since");
    }
    json_ranks(json, "odd_ranks", &row->odd_ranks);
    fd_json_array(json, "gaps", FD_JSON_ONE_LINE);
    for (size_t i = 0; i < row->gaps.count; i++) {
        fd_json_object(json, NULL, FD_JSON_ONE_LINE);
        fd_json_integer(json, "step", row->gaps.items[i].step);
        fd_json_real(json, "relative_error", row->gaps.items[i].relative_error);
        fd_json_close(json);
    }
    fd_json_close(json);
    fd_json_strings(json, "drifted_state", &row->drifted_state, FD_JSON_ONE_LINE);
    fd_json_strings(json, "equal_state", &row->equal_state, FD_JSON_ONE_LINE);
    fd_json_close(json);
}

void fd_json_replicas(fd_json *json, const fd_report *report) {
    fd_json_array(json, "drifted", FD_JSON_LINES);
    for (size_t i = 0; i < report->replicated.count; i++) {
        if (report->replicated.items[i].has_drifted) {
            fd_json_string(json, NULL, report->replicated.items[i].name);
        }
    }
    fd_json_close(json);
    if (report->question != FD_ASKED_REPLICAS) {
        return;
    }
    fd_json_array(json, "replicated", FD_JSON_LINES);
    for (size_t i = 0; i < report->replicated.count; i++) {
        write_parameter(json, &report->replicated.items[i]);
    }
    fd_json_close(json);
    fd_json_strings(json, "unreplicated", &report->unreplicated, FD_JSON_LINES);
}
