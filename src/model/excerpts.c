#include "model/excerpts.h"

#include <inttypes.h>

#include <stdlib.h>

#include "base/hash.h"
#include "base/map.h"
#include "base/text.h"
#include "model/location.h"
#include "trace/reader.h"

/* A line to quote the surroundings of. */
typedef struct mark {
    const fd_process *process;
    const char *file;
    const char *label;
    uint32_t line;
} mark;

typedef struct gathering {
    fd_report *report;
    const fd_run *runs;
    fd_arena scratch;
    fd_step steps[2];
    FD_VECTOR(mark) marks;
} gathering;

const char *fd_cited_path(fd_arena *arena, int side, const char *file) {
    if (fd_starts_with(file, "run1/") || fd_starts_with(file, "run2/")) {
        return fd_format(arena, "%s", file);
    }
    const char *installed = strstr(file, "-packages/");
    file = installed ? installed + strlen("-packages/") : file;
    return fd_format(arena, "run%d/%s", side + 1, file + strspn(file, "/"));
}

/* When one run is asked about, both sides are in it. */
static int run_of(const gathering *at, const fd_location *location) {
    return location->side && at->runs[1].processes.count;
}

static const fd_process *process_of(const gathering *at, const fd_location *location) {
    const fd_run *run = &at->runs[run_of(at, location)];
    for (size_t i = 0; i < run->processes.count; i++) {
        const fd_process *process = run->processes.items[i];
        if (process->rank == location->rank && process->attempt == location->attempt) {
            return process;
        }
    }
    return NULL;
}

/* Packages go by their bare names, as in OpGuard's packets. NULL for a fact that is left out. */
static const char *setting_key(const char *key) {
    static const char *const prefixes[] = {"python.", "torch.",   "cuda.", "cpu.",
                                           "gpu.",    "setting.", "env."};
    if (fd_is_one_of(key, "python.version torch.version")) {
        return fd_starts_with(key, "python") ? "python" : "torch";
    }
    if (fd_starts_with(key, "package.") ||
        fd_is_one_of(key, "process.command process.world_size")) {
        return strchr(key, '.') + 1;
    }
    for (size_t i = 0; i < FD_COUNT(prefixes); i++) {
        if (fd_starts_with(key, prefixes[i])) {
            return key;
        }
    }
    return NULL;
}

static void gather_environment(gathering *at, int side) {
    fd_report *report = at->report;
    const fd_run *run = &at->runs[side];
    const fd_facts *facts = run->processes.count ? &run->processes.items[0]->facts : NULL;
    fd_map seen = {0};
    for (size_t i = 0; facts && i < facts->count; i++) {
        const char *key = setting_key(facts->items[i].key);
        if (key && !fd_map_put(&at->scratch, &seen, fd_hash_string(key), 1)) {
            const char *value = fd_fact_at(facts, facts->items[i].key, INT64_MAX);
            FD_PUSH(&report->arena, report->excerpts->environments[side],
                    (fd_setting){fd_report_format(report, "%s", key),
                                 fd_report_format(report, "%s", value)});
        }
    }
}

static void mark_line(gathering *at, const fd_location *location, const fd_line *line,
                      fd_strings *cites, bool is_quoted) {
    fd_report *report = at->report;
    const fd_process *process = line ? process_of(at, location) : NULL;
    if (!process) {
        return;
    }
    const char *label = fd_cited_path(&report->arena, run_of(at, location), line->file);
    fd_add_message(report, cites, "%s:%" PRIu32, label, line->line);
    if (is_quoted && *line->text) {
        FD_PUSH(&at->scratch, at->marks, (mark){process, line->file, label, line->line});
    }
}

static void mark_location(gathering *at, const fd_location *location, fd_strings *cites,
                          bool is_quoted) {
    if (location) {
        mark_line(at, location, location->user, cites, is_quoted);
        mark_line(at, location, location->caller, cites, is_quoted);
    }
}

static const fd_op *load_op(gathering *at, const fd_location *location, fd_step *step) {
    const fd_process *process = location ? process_of(at, location) : NULL;
    const fd_step_entry *entry = process ? fd_find_step_of(process, location->serial) : NULL;
    fd_arena_free(&step->arena);
    *step = (fd_step){0};
    if (!entry || fd_step_load(process, entry, step, NULL) != FD_OK) {
        return NULL;
    }
    const uint64_t index = location->serial - entry->first_serial;
    return index < step->op_count ? &step->ops[index] : NULL;
}

static fd_elements elements_of(fd_report *report, const fd_access *access) {
    const fd_layout *layout = access->layout;
    return access->evidence == FD_BYTES
               ? fd_elements_of(&report->arena, layout->dtype, access->values,
                                (size_t)layout->elements * fd_dtype_size(layout->dtype))
               : (fd_elements){0};
}

/* The first tensor that differs at the origin. Its numbers are in the trace only if it is small. */
static void observe_values(gathering *at, const fd_finding *finding, fd_observation *seen) {
    const fd_op *a = load_op(at, finding->locations[0], &at->steps[0]);
    const fd_op *b = a ? load_op(at, finding->locations[1], &at->steps[1]) : NULL;
    if (!b || a->access_count != b->access_count || !fd_equal(a->site->name, b->site->name)) {
        return;
    }
    for (uint32_t i = 0; i < a->access_count; i++) {
        if (a->accesses[i].digest != b->accesses[i].digest) {
            seen->values[0] = elements_of(at->report, &a->accesses[i]);
            seen->values[1] = elements_of(at->report, &b->accesses[i]);
            return;
        }
    }
}

static void observe(gathering *at, const fd_finding *finding, bool is_quoted) {
    const fd_location *location =
        finding->locations[0] ? finding->locations[0] : finding->locations[1];
    fd_observation seen = {.rank = finding->rank,
                           .op = location ? location->op : "",
                           .tensor = "",
                           .contrast = "",
                           .relative_error = finding->relative_error,
                           .size = finding->size,
                           .role = finding->cause == FD_CAUSE_COLLECTIVE ? FD_RECEIVED : FD_LOCAL};
    mark_location(at, finding->locations[0], &seen.cites, is_quoted);
    mark_location(at, finding->locations[1], &seen.cites, is_quoted);
    for (size_t i = 0; i < finding->related.count; i++) {
        mark_location(at, finding->related.items[i].location, &seen.cites, is_quoted);
    }
    if (is_quoted) {
        observe_values(at, finding, &seen);
    }
    FD_PUSH(&at->report->arena, at->report->excerpts->observations, seen);
}

static int by_place(const void *a, const void *b) {
    const mark *x = a;
    const mark *y = b;
    const int order = strcmp(x->label, y->label);
    return order ? order : (x->line > y->line) - (x->line < y->line);
}

static void quote(fd_report *report, const mark *first, const mark *last) {
    fd_window window = {.file = first->file,
                        .label = first->label,
                        .first = first->line > FD_WINDOW_REACH ? first->line - FD_WINDOW_REACH : 1};
    const size_t length = fd_source_length(first->process, first->file);
    for (uint32_t line = window.first; line <= last->line + FD_WINDOW_REACH && line <= length;
         line++) {
        const char *text = fd_source_text(first->process, first->file, line);
        FD_PUSH(&report->arena, window.lines, fd_report_format(report, "%s", text));
    }
    if (window.lines.count) {
        FD_PUSH(&report->arena, report->excerpts->windows, window);
    }
}

static void gather_windows(gathering *at) {
    const mark *marks = at->marks.items;
    if (at->marks.count) {
        qsort(at->marks.items, at->marks.count, sizeof *marks, by_place);
    }
    for (size_t first = 0, i = 0; i < at->marks.count; i++) {
        if (i + 1 == at->marks.count || !fd_equal(marks[i].label, marks[i + 1].label) ||
            marks[i + 1].line - marks[i].line > 2 * FD_WINDOW_REACH + 1) {
            quote(at->report, &marks[first], &marks[i]);
            first = i + 1;
        }
    }
}

static fd_status gather(void *context, fd_error *error) {
    (void)error;
    gathering *at = context;
    gather_environment(at, 0);
    gather_environment(at, 1);
    for (size_t i = 0; i < at->report->findings.count; i++) {
        observe(at, &at->report->findings.items[i], i < FD_MOST_QUOTED_FINDINGS);
    }
    gather_windows(at);
    return FD_OK;
}

void fd_gather_excerpts(fd_report *report, const fd_run runs[2]) {
    report->excerpts = FD_NEW(&report->arena, fd_excerpts, 1);
    gathering at = {.report = report, .runs = runs};
    const fd_status status = fd_catch_oom(gather, &at, NULL);
    fd_arena_free(&at.steps[0].arena);
    fd_arena_free(&at.steps[1].arena);
    fd_arena_free(&at.scratch);
    if (status != FD_OK) {
        fd_throw_oom();
    }
}
