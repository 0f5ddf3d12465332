/* From the processes' logs to the report. Measurements that show the same fault in the same op are
 * one finding, whatever their lines, steps and ranks; the earliest stands for them. */
#include <inttypes.h>

#include "analysis/audit/audit.h"
#include "base/files.h"
#include "base/map.h"
#include "base/source_secrets.h"
#include "model/excerpts.h"
#include "trace/format.h"

enum { LONGEST_LOG = 1 << 30, LONGEST_PROBLEM = 1 << 16 };

/* A finding, or if it has an excuse a warning. */
typedef struct candidate {
    fd_finding finding;
    fd_remark_type excuse;
    const fd_json_node *place;
    const char *script;
} candidate;

typedef struct reading {
    fd_report *report;
    const char *folder;
    fd_arena scratch;
    FD_VECTOR(candidate) candidates;
    fd_map ranks;
    int64_t world_size;
} reading;

static const char *kept(fd_report *report, const fd_json_node *node, const char *key) {
    return fd_report_format(report, "%s", fd_json_text_at(node, key, ""));
}

static const char *source_at(fd_report *report, const fd_json_node *frame, int64_t line) {
    int64_t number = fd_json_integer_at(frame, "first", 0);
    FD_JSON_EACH(text, number > 0 && number <= line ? fd_json_member(frame, "source") : NULL) {
        if (number++ == line && text->type == FD_JSON_STRING) {
            return fd_mask_source(&report->arena, fd_report_format(report, "%s", text->text));
        }
    }
    return NULL;
}

static fd_lines stack_at(fd_report *report, const fd_json_node *place, const char *key) {
    fd_lines lines = {0};
    FD_JSON_EACH(frame, fd_json_member(place, key)) {
        const uint32_t line = (uint32_t)fd_json_integer_at(frame, "line", 0);
        const char *text = source_at(report, frame, line);
        FD_PUSH(&report->arena, lines,
                (fd_line){kept(report, frame, "file"), kept(report, frame, "function"),
                          text ? text + strspn(text, " \t") : "", line});
    }
    return lines;
}

static void choose_lines(fd_report *report, fd_location *location) {
    const fd_lines *lines =
        location->forward_stack.count ? &location->forward_stack : &location->stack;
    if (!lines->count) {
        return;
    }
    fd_frame *frames = FD_NEW(&report->arena, fd_frame, lines->count);
    for (size_t i = 0; i < lines->count; i++) {
        frames[i].file = lines->items[i].file;
        frames[i].caller = i + 1 < lines->count ? &frames[i + 1] : NULL;
    }
    const fd_line *caller = &lines->items[fd_caller_frame(frames) - frames];
    location->user = &lines->items[fd_user_frame(frames) - frames];
    location->caller = caller != location->user ? caller : NULL;
}

static fd_strings strings_at(fd_report *report, const fd_json_node *node, const char *key) {
    fd_strings strings = {0};
    FD_JSON_EACH(text, fd_json_member(node, key)) {
        if (text->type == FD_JSON_STRING) {
            FD_PUSH(&report->arena, strings, fd_report_format(report, "%s", text->text));
        }
    }
    return strings;
}

static const fd_location *location_of(fd_report *report, const fd_json_node *measurement) {
    const fd_json_node *place = fd_json_member(measurement, "place");
    fd_location *location = FD_NEW(&report->arena, fd_location, 1);
    *location = (fd_location){.rank = fd_json_integer_at(measurement, "rank", 0),
                              .step = fd_json_integer_at(place, "step", 0),
                              .host = kept(report, measurement, "host"),
                              .op = kept(report, place, "op"),
                              .node = kept(report, place, "node"),
                              .module = kept(report, place, "module"),
                              .module_class = kept(report, place, "module_class"),
                              .stack = stack_at(report, place, "stack"),
                              .forward_stack = stack_at(report, place, "forward_stack"),
                              .inputs = strings_at(report, place, "inputs"),
                              .outputs = strings_at(report, place, "outputs")};
    while (location->phase < FD_OTHER &&
           !fd_equal(fd_phase_name(location->phase), fd_json_text_at(place, "phase", ""))) {
        location->phase++;
    }
    choose_lines(report, location);
    return location;
}

static fd_finding finding_of(fd_report *report, const fd_audit_result *result,
                             const fd_json_node *measurement) {
    fd_audit_details *details = fd_copy(&report->arena, &result->details, sizeof *details);
    details->device = kept(report, fd_json_member(measurement, "place"), "device");
    details->dtype = fd_report_format(report, "%s", details->dtype);
    details->layout = fd_report_format(report, "%s", details->layout);
    details->source_dtype = fd_report_format(report, "%s", details->source_dtype);
    const fd_location *location = location_of(report, measurement);
    return (fd_finding){.type = result->type,
                        .cause = fd_cause_of(result->type),
                        .kind = FD_KIND_FAULT,
                        .confidence = result->confidence,
                        .step = location->step,
                        .rank = location->rank,
                        .phase = location->phase,
                        .module = location->module,
                        .relative_error = result->relative_error,
                        .error_is_exact = result->type != FD_AUDIT_WRONG_BACKWARD,
                        .size = result->size,
                        .ranks = {location->rank, location->rank},
                        .locations = {location},
                        .details.audit = details};
}

/* An underflow spreads to the ops behind it, and positions are often cast several times. A one-off
 * fault on another device is another fault. */
static bool is_same_fault(const candidate *a, const candidate *b) {
    const fd_finding *x = &a->finding;
    const fd_finding *y = &b->finding;
    if (x->type != y->type || a->excuse != b->excuse) {
        return false;
    }
    if (x->type == FD_AUDIT_ONE_OFF) {
        return x->rank == y->rank;
    }
    return x->cause == FD_CAUSE_PRECISION || fd_equal(x->locations[0]->op, y->locations[0]->op);
}

static void add_candidate(reading *at, candidate added) {
    for (size_t i = 0; i < at->candidates.count; i++) {
        candidate *known = &at->candidates.items[i];
        if (is_same_fault(known, &added)) {
            const uint64_t repeats = known->finding.repeats + 1;
            if (added.finding.step < known->finding.step ||
                (added.finding.step == known->finding.step &&
                 added.finding.rank < known->finding.rank)) {
                *known = added;
            }
            known->finding.repeats = repeats;
            return;
        }
    }
    FD_PUSH(&at->scratch, at->candidates, added);
}

static void judge(reading *at, const fd_json_node *measurement, const fd_json_node *tally) {
    fd_report *report = at->report;
    const fd_audit_result result = fd_judge_measurement(&report->arena, measurement);
    if (result.type == FD_QUOTED) {
        return;
    }
    const bool is_scaled = result.needs_loss_scaler && fd_json_integer_at(tally, "scales_loss", 0);
    const char *call = fd_json_text_at(measurement, "call", NULL);
    add_candidate(at, (candidate){finding_of(report, &result, measurement),
                                  is_scaled ? FD_EXCUSE_LOSS_SCALER : result.excuse,
                                  fd_json_member(measurement, "place"),
                                  call ? fd_report_format(report, "%s/%s/reproduce.py", at->folder,
                                                          fd_base_name(call))
                                       : NULL});
}

static void add_unchecked(fd_report *report, const fd_json_node *ops) {
    fd_audit_scope *scope = report->audit;
    size_t row = 0;
    while (row < scope->unchecked.count &&
           !fd_equal(scope->unchecked.items[row].reason, ops->key)) {
        row++;
    }
    if (row == scope->unchecked.count) {
        FD_PUSH(&report->arena, scope->unchecked,
                (fd_unchecked){.reason = fd_report_format(report, "%s", ops->key)});
    }
    FD_JSON_EACH(op, ops) {
        if (op->type == FD_JSON_STRING) {
            fd_add_message(report, &scope->unchecked.items[row].ops, "%s", op->text);
        }
    }
}

static void add_tally(reading *at, const fd_json_node *tally) {
    fd_report *report = at->report;
    fd_audit_scope *scope = report->audit;
    const uint64_t steps = (uint64_t)fd_json_integer_at(tally, "thorough_steps", 0);
    const int64_t rank = fd_json_integer_at(tally, "rank", 0);
    const int64_t world_size = fd_json_integer_at(tally, "world_size", 0);
    report->steps = steps > report->steps ? steps : report->steps;
    report->ops += (uint64_t)fd_json_integer_at(tally, "ops", 0);
    report->ranks += !fd_map_put(&at->scratch, &at->ranks, (uint64_t)rank, 1);
    at->world_size = world_size > at->world_size ? world_size : at->world_size;
    scope->backwards += (uint64_t)fd_json_integer_at(tally, "backwards", 0);
    scope->sampled += (uint64_t)fd_json_integer_at(tally, "sampled", 0);
    scope->collectives += (uint64_t)fd_json_integer_at(tally, "collectives", 0);
    scope->compiled_regions += (uint64_t)fd_json_integer_at(tally, "compiled_regions", 0);
    scope->further_shapes += (uint64_t)fd_json_integer_at(tally, "further_shapes", 0);
    FD_JSON_EACH(ops, fd_json_member(tally, "unchecked")) { add_unchecked(report, ops); }

    fd_settings *settings = &report->excerpts->environments[0];
    FD_JSON_EACH(setting, settings->count ? NULL : fd_json_member(tally, "environment")) {
        if (setting->type == FD_JSON_STRING) {
            FD_PUSH(&report->arena, *settings,
                    (fd_setting){fd_report_format(report, "%s", setting->key),
                                 fd_report_format(report, "%s", setting->text)});
        }
    }
}

/* A process logs its tally, and each optimizer's updates, anew as it goes. The last one counts. */
static uint64_t series_of(const fd_json_node *record) {
    return fd_equal(fd_json_text_at(record, "check", ""), "tally")
               ? 1
               : (uint64_t)fd_json_integer_at(record, "series", 0);
}

static void read_log(reading *at, const char *name) {
    fd_arena *scratch = &at->scratch;
    size_t size = 0;
    char *rest =
        fd_read_file(scratch, fd_format(scratch, "%s/%s", at->folder, name), LONGEST_LOG, &size);
    bool is_damaged = !rest;
    FD_VECTOR(const fd_json_node *) records = {0};
    fd_map last_of_series = {0};
    /* A full disk or a kill cuts the last line short. */
    is_damaged |= rest && size && rest[size - 1] != '\n';
    for (const char *line = strsep(&rest, "\n"); rest; line = strsep(&rest, "\n")) {
        fd_input_stream input = fd_input_stream_of_text(name, line, strlen(line));
        fd_json_reader reader = {.input = &input, .scratch.arena = scratch};
        const fd_json_node *record = NULL;
        if (fd_json_read(&reader, scratch, &record, NULL) != FD_OK) {
            is_damaged = true;
            continue;
        }
        FD_PUSH(scratch, records, record);
        fd_map_put(scratch, &last_of_series, series_of(record), records.count);
    }
    const uint64_t last_tally = fd_map_get(&last_of_series, 1);
    const fd_json_node *tally = last_tally && records.items ? records.items[last_tally - 1] : NULL;
    if (tally) {
        add_tally(at, tally);
    }
    for (size_t i = 0; i < records.count; i++) {
        const uint64_t series = series_of(records.items[i]);
        if (!series || fd_map_get(&last_of_series, series) == i + 1) {
            judge(at, records.items[i], tally);
        }
    }
    if (is_damaged) {
        fd_add_message(at->report, &at->report->lacking,
                       "The log %s is damaged, so a finding may be missing.", name);
    }
}

static void read_problem(reading *at, const char *name) {
    size_t size = 0;
    const char *text = fd_read_file(
        &at->scratch, fd_format(&at->scratch, "%s/%s", at->folder, name), LONGEST_PROBLEM, &size);
    fd_add_message(at->report, &at->report->lacking, "In one process, %s.",
                   text && *text ? text : "the audit failed");
}

/* The lines around the one that a finding shows, for the page and the packet. */
static void quote(fd_report *report, const candidate *found, const fd_line *line,
                  fd_observation *seen) {
    const fd_location *location = found->finding.locations[0];
    const bool is_forward = location->forward_stack.count > 0;
    const fd_line *walked = is_forward ? location->forward_stack.items : location->stack.items;
    FD_JSON_EACH(frame, fd_json_member(found->place, is_forward ? "forward_stack" : "stack")) {
        if (walked++ != line) {
            continue;
        }
        fd_window window = {.file = line->file,
                            .label = fd_cited_path(&report->arena, 0, line->file),
                            .first = (uint32_t)fd_json_integer_at(frame, "first", 0)};
        for (const char *text;
             (text = source_at(report, frame, window.first + (int64_t)window.lines.count));) {
            FD_PUSH(&report->arena, window.lines, text);
        }
        fd_add_message(report, &seen->cites, "%s:%" PRIu32, window.label, line->line);
        if (window.lines.count) {
            FD_PUSH(&report->arena, report->excerpts->windows, window);
        }
    }
}

static void file_candidate(fd_report *report, const candidate *found) {
    fd_finding finding = found->finding;
    if (found->excuse) {
        fd_warn_of_finding(report, (fd_remark){.type = found->excuse}, &finding);
        return;
    }
    fd_audit_details *details = fd_copy(&report->arena, finding.details.audit, sizeof *details);
    details->script = found->script;
    finding.details.audit = details;
    FD_PUSH(&report->arena, report->findings, finding);

    fd_observation seen = {.rank = finding.rank,
                           .op = finding.locations[0]->op,
                           .tensor = "",
                           .contrast = "",
                           .relative_error = finding.relative_error,
                           .size = finding.size,
                           .role = FD_LOCAL};
    quote(report, found, finding.locations[0]->user, &seen);
    quote(report, found, finding.locations[0]->caller, &seen);
    FD_PUSH(&report->arena, report->excerpts->observations, seen);
}

static fd_status read_folder(void *context, fd_error *error) {
    reading *at = context;
    fd_report *report = at->report;
    fd_strings names = {0};
    const int failure = fd_list_folder(&at->scratch, at->folder, &names);
    if (failure) {
        return FD_FAIL(error, FD_IO,
                       "cannot read the audit's folder '%s': %s; leave it in place "
                       "while the job runs",
                       at->folder, strerror(failure));
    }
    for (size_t i = 0; i < names.count; i++) {
        if (fd_starts_with(names.items[i], "audit-") && fd_ends_with(names.items[i], ".jsonl")) {
            read_log(at, names.items[i]);
        } else if (fd_starts_with(names.items[i], FD_PROBLEM_PREFIX)) {
            read_problem(at, names.items[i]);
        }
    }
    for (size_t i = 0; i < at->candidates.count; i++) {
        file_candidate(report, &at->candidates.items[i]);
    }
    fd_sort_findings(report);
    if (at->world_size > (int64_t)report->ranks) {
        fd_add_message(report, &report->warnings,
                       "The job has %" PRId64 " ranks, and this report covers %" PRIu64
                       ". Run `firstdiff audit` on each machine.",
                       at->world_size, report->ranks);
    }
    return FD_OK;
}

fd_status fd_read_audit(fd_report *report, const char *folder, fd_error *error) {
    report->audit = FD_NEW(&report->arena, fd_audit_scope, 1);
    report->excerpts = FD_NEW(&report->arena, fd_excerpts, 1);
    reading at = {.report = report, .folder = folder};
    const fd_status status = fd_catch_oom(read_folder, &at, error);
    fd_arena_free(&at.scratch);
    return status;
}
