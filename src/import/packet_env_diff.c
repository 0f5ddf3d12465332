/* What differs between a packet's runs besides tensors: events that only one run has, the quoted
 * source, the devices and the environments. Any of these suggests that the runs were set up
 * differently, so that their difference need be no bug. */
#include <inttypes.h>

#include "import/packet.h"

static bool compare_unpaired(fd_report *report, const fd_packet_ranks *packet_ranks, int side) {
    int64_t least = INT64_MAX;
    int64_t most = 0;
    size_t ranks = 0;
    int64_t last_rank = 0;
    for (size_t i = 0; i < packet_ranks->count; i++) {
        const int64_t count = packet_ranks->items[i].unpaired[side];
        if (count > 0) {
            least = count < least ? count : least;
            most = count > most ? count : most;
            last_rank = packet_ranks->items[i].observation.rank;
            ranks++;
        }
    }
    if (!ranks) {
        return false;
    }
    const char *where = fd_report_format(report, "%zu of %zu ranks", ranks, packet_ranks->count);
    if (ranks == 1) {
        where = fd_report_format(report, "rank %" PRId64, last_rank);
    } else if (ranks == packet_ranks->count) {
        where = ranks == 2 ? "both ranks" : "every rank";
    }
    fd_add_message(report, &report->imported->observed,
                   "Run %d has %s%" PRId64 " unpaired event%s before the observed call on %s.",
                   side + 1, least < most ? fd_report_format(report, "%" PRId64 " to ", least) : "",
                   most, most > 1 ? "s" : "", where);
    fd_add_message(report, &report->imported->unknown, "What the unpaired events were.");
    return true;
}

static bool is_same_but_for_spaces(const char *a, const char *b) {
    for (;; a++, b++) {
        a += strspn(a, " \t");
        b += strspn(b, " \t");
        if (*a != *b || !*a) {
            return *a == *b;
        }
    }
}

static const char *without_run(const char *label) {
    const char *slash = strchr(label, '/');
    return slash ? slash + 1 : label;
}

static void add_line_difference(fd_report *report, const fd_window *const windows[2],
                                const size_t indices[2]) {
    fd_env_diff difference = {
        .key = fd_report_format(report, "source.%s", fd_base_name(windows[0]->label))};
    for (int side = 0; side < 2; side++) {
        const char *text = windows[side]->lines.items[indices[side]];
        difference.values[side] =
            fd_report_format(report, "line %zu: %s", windows[side]->first + indices[side],
                             fd_single_spaced(&report->arena, text, strlen(text)));
    }
    FD_PUSH(&report->arena, report->env_diffs, difference);
    fd_add_message(report, &report->imported->observed,
                   "The runs' quoted source differs at %s:%zu.", windows[0]->label,
                   windows[0]->first + indices[0]);
}

/* Lays the windows side by side at the observed lines, and reports the nearest pair that differs.
 * A window's last line is left out, since nothing marks its end once line breaks are lost. */
static bool compare_windows(fd_report *report, const fd_line *a, const fd_line *b) {
    const fd_excerpts *excerpts = report->excerpts;
    const fd_window *const windows[2] = {fd_window_at(excerpts, a->file, a->line),
                                         fd_window_at(excerpts, b->file, b->line)};
    for (size_t turn = 0; windows[0] && windows[1] && turn <= 2 * FD_WINDOW_REACH; turn++) {
        /* An index before the window's start wraps around to a large one. */
        const size_t step = turn % 2 ? 0 - (turn + 1) / 2 : turn / 2;
        const size_t indices[2] = {a->line - windows[0]->first + step,
                                   b->line - windows[1]->first + step};
        if (indices[0] < windows[0]->lines.count - 1 && indices[1] < windows[1]->lines.count - 1 &&
            !is_same_but_for_spaces(windows[0]->lines.items[indices[0]],
                                    windows[1]->lines.items[indices[1]])) {
            add_line_difference(report, windows, indices);
            return true;
        }
    }
    return false;
}

static void add_line_shift(fd_report *report, const fd_packet_rank *packet_rank) {
    const fd_line *a = packet_rank->calls[0].stack.items;
    const fd_line *b = packet_rank->calls[1].stack.items;
    const uint32_t shift = b->line > a->line ? b->line - a->line : a->line - b->line;
    fd_add_message(report, &report->imported->observed,
                   "The same source text sits %" PRIu32 " line%s %s in run 2 (%s:%" PRIu32 ").",
                   shift, shift > 1 ? "s" : "", b->line > a->line ? "lower" : "higher", b->file,
                   b->line);
    if (packet_rank->original_lines[0] > 0 &&
        packet_rank->original_lines[0] == packet_rank->original_lines[1]) {
        fd_add_message(report, &report->imported->inferred,
                       "Both calls are tagged with line %" PRId64
                       " of the original source, so the shift "
                       "may come from instrumenting other calls in each run, and not from an edit.",
                       packet_rank->original_lines[0]);
    }
}

/* One shift and one differing line say enough. */
static bool compare_source(fd_report *report, const fd_packet_ranks *packet_ranks) {
    bool has_shift = false;
    bool has_edit = false;
    for (size_t i = 0; i < packet_ranks->count; i++) {
        const fd_imported_call *calls = packet_ranks->items[i].calls;
        const fd_line *a = calls[0].stack.count ? calls[0].stack.items : NULL;
        const fd_line *b = calls[1].stack.count ? calls[1].stack.items : NULL;
        if (!a || !b || !fd_equal(without_run(a->file), without_run(b->file))) {
            continue;
        }
        if (!has_shift && a->line != b->line && *a->text && fd_equal(a->text, b->text)) {
            add_line_shift(report, &packet_ranks->items[i]);
            has_shift = true;
        }
        has_edit =
            has_edit || (fd_equal(calls[0].op, calls[1].op) && compare_windows(report, a, b));
    }
    return has_shift || has_edit;
}

static bool compare_devices(fd_report *report, const fd_packet_ranks *packet_ranks) {
    for (size_t i = 0; i < packet_ranks->count; i++) {
        const char *const *devices = packet_ranks->items[i].devices;
        if (*devices[0] && *devices[1] && !fd_equal(devices[0], devices[1])) {
            FD_PUSH(&report->arena, report->env_diffs,
                    (fd_env_diff){"device", {devices[0], devices[1]}});
            return true;
        }
    }
    return false;
}

static const char *value_in(const fd_settings *settings, const char *key) {
    for (size_t i = 0; i < settings->count; i++) {
        if (fd_equal(settings->items[i].key, key)) {
            return settings->items[i].value;
        }
    }
    return NULL;
}

static bool compare_environments(fd_report *report) {
    const fd_settings *settings = report->excerpts->environments;
    if (!settings[0].count || !settings[1].count) {
        fd_add_message(report, &report->imported->unknown,
                       "The runs' package versions and hardware, which known issues depend on.");
        return false;
    }
    const size_t before = report->env_diffs.count;
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < settings[side].count; i++) {
            const fd_setting *setting = &settings[side].items[i];
            const char *other = value_in(&settings[1 - side], setting->key);
            if (!other || (side == 0 && !fd_equal(setting->value, other))) {
                fd_env_diff difference = {setting->key, {"", other ? other : ""}};
                difference.values[side] = setting->value;
                FD_PUSH(&report->arena, report->env_diffs, difference);
            }
        }
    }
    return report->env_diffs.count > before;
}

bool fd_compare_setups(fd_report *report, const fd_packet_ranks *packet_ranks) {
    const size_t first = report->imported->observed.count;
    bool differ = compare_unpaired(report, packet_ranks, 0);
    differ |= compare_unpaired(report, packet_ranks, 1);
    differ |= compare_source(report, packet_ranks);
    differ |= compare_devices(report, packet_ranks);
    differ |= compare_environments(report);
    if (differ) {
        fd_text warning = {.arena = &report->arena};
        fd_append(&warning,
                  "The runs may differ in configuration or code, and in more than one way.");
        for (size_t i = first; i < report->imported->observed.count; i++) {
            fd_append(&warning, " %s", report->imported->observed.items[i]);
        }
        FD_PUSH(&report->arena, report->warnings, fd_text_string(&warning));
    }
    return differ;
}
