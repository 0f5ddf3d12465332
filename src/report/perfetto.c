/* The report as a timeline, in Chrome's trace event format. Each run's rank is a process.
 *
 * Time is the order of ops, not the clock: every row has one slot, so that paired ops stand one
 * above the other and a step starts at the same place on all ranks. */
#include <inttypes.h>
#include <math.h>

#include "base/json_writer.h"
#include "base/map.h"
#include "base/text.h"
#include "firstdiff/firstdiff.h"
#include "model/imported_evidence.h"
#include "model/names.h"
#include "report/printer.h"
#include "report/sections.h"
#include "report/view/view.h"
#include "report/wording/wording.h"
#include "trace/describe.h"

/* The microseconds that a row takes. Its op keeps clear of the first and the last fifth. */
enum { FD_SLOT = 100 };

typedef enum fd_lane_track {
    FD_ORIGINS_TRACK = 1,
    FD_STATUS_TRACK,
    FD_OPS_TRACK,
    FD_TRACKS
} fd_lane_track;

/* One rank of one run, which viewers take for a process. */
typedef struct fd_perfetto_track {
    int side;
    int64_t pid;
} fd_perfetto_track;

typedef struct fd_timeline_writer {
    FILE *out;
    fd_json json;
    fd_arena arena;
    const fd_report *report;
    fd_map pids;
    bool *is_marked; /* for each finding */
    uint64_t events;
    uint64_t flows;
} fd_timeline_writer;

enum { OP_START = FD_SLOT / 5, OP_LENGTH = FD_SLOT - 2 * OP_START };

/* Perfetto colours a slice by a hash of its name, and these come out green, amber, olive, blue and
 * red. Chrome's older viewer takes the colour's own name. */
static const struct {
    const char *name;
    const char *colour;
} statuses[] = {[FD_UNCOMPARED] = {"not compared", "grey"},
                [FD_EQUAL] = {"equal values", "good"},
                [FD_WITHIN_ROUNDING] = {"within rounding", "yellow"},
                [FD_ONLY_A] = {"only in A", "olive"},
                [FD_ONLY_B] = {"only in B", "rail_response"},
                [FD_DIFFERENT] = {"different", "terrible"},
                [FD_RACING] = {"racing", "terrible"}};

static fd_json *begin_event(fd_timeline_writer *to, const char *phase, const char *name,
                            fd_perfetto_track on, fd_lane_track which) {
    fputs(to->events++ ? "," : "", to->out);
    to->json = (fd_json){.out = to->out};
    fd_json_object(&to->json, NULL, FD_JSON_ONE_LINE);
    fd_json_string(&to->json, "ph", phase);
    fd_json_string(&to->json, "name", name);
    fd_json_integer(&to->json, "pid", on.pid);
    fd_json_integer(&to->json, "tid", on.pid + which);
    return &to->json;
}

/* The caller adds what else the event has, and calls fd_json_finish. */
static fd_json *begin_slice(fd_timeline_writer *to, const char *category, const char *name,
                            fd_perfetto_track on, fd_lane_track which, uint64_t start,
                            uint64_t length) {
    fd_json *json = begin_event(to, "X", name, on, which);
    fd_json_string(json, "cat", category);
    fd_json_count(json, "ts", start);
    fd_json_count(json, "dur", length);
    return json;
}

static void write_name(fd_timeline_writer *to, const char *what, fd_perfetto_track on,
                       fd_lane_track which, const char *name) {
    fd_json *json = begin_event(to, "M", what, on, which);
    fd_json_object(json, "args", FD_JSON_ONE_LINE);
    fd_json_string(json, "name", name);
    fd_json_finish(json);
}

/* Names the lane and its tracks, the first time that it is asked for. */
static fd_perfetto_track perfetto_track_of(fd_timeline_writer *to, int side, int64_t rank) {
    static const char *const threads[] = {
        [FD_ORIGINS_TRACK] = "origins", [FD_STATUS_TRACK] = "status", [FD_OPS_TRACK] = "ops"};
    const fd_question question = to->report->question;
    const bool has_two_runs = question == FD_ASKED_DIFF || question == FD_ASKED_EXPLAIN;
    const uint64_t key = (uint64_t)rank * 2 + (has_two_runs && side);
    const fd_perfetto_track known = {side, (int64_t)fd_map_get(&to->pids, key)};
    if (known.pid) {
        return known;
    }
    const fd_perfetto_track added = {side, (int64_t)(to->pids.count + 1) * FD_TRACKS};
    fd_map_put(&to->arena, &to->pids, key, (uint64_t)added.pid);
    const char *run = !has_two_runs ? "" : side ? ", run B" : ", run A";
    write_name(to, "process_name", added, FD_ORIGINS_TRACK,
               fd_format(&to->arena, "rank %" PRId64 "%s", rank, run));
    fd_json *json = begin_event(to, "M", "process_sort_index", added, FD_ORIGINS_TRACK);
    fd_json_object(json, "args", FD_JSON_ONE_LINE);
    fd_json_count(json, "sort_index", key);
    fd_json_finish(json);
    for (fd_lane_track which = FD_ORIGINS_TRACK; which < FD_TRACKS; which++) {
        write_name(to, "thread_name", added, which, threads[which]);
    }
    return added;
}

static void write_flow(fd_timeline_writer *to, const fd_perfetto_track lanes[2],
                       uint64_t slot_start) {
    to->flows++;
    for (int side = 0; side < 2; side++) {
        fd_json *json = begin_event(to, side ? "f" : "s", "pair", lanes[side], FD_OPS_TRACK);
        fd_json_string(json, "cat", "pair");
        fd_json_count(json, "id", to->flows);
        fd_json_count(json, "ts", slot_start + OP_START + 1 + (uint64_t)side);
        if (side) {
            fd_json_string(json, "bp", "e");
        }
        fd_json_finish(json);
    }
}

/* `number` counts findings from 1. */
static void draw_marker(fd_timeline_writer *to, fd_perfetto_track on, size_t number,
                        uint64_t slot_start) {
    const fd_finding *finding = &to->report->findings.items[number - 1];
    const char *name =
        fd_format(&to->arena, "origin %zu: %s", number, fd_cause_name(finding->cause));
    fd_json *json = begin_event(to, "i", name, on, FD_ORIGINS_TRACK);
    fd_json_string(json, "cat", "origin");
    fd_json_count(json, "ts", slot_start + OP_START);
    fd_json_string(json, "s", "t");
    fd_json_object(json, "args", FD_JSON_ONE_LINE);
    fd_json_string(json, "summary", finding->text.summary);
    fd_json_string(json, "next", finding->text.next);
    fd_json_string(json, "confidence", fd_confidence_name(finding->confidence));
    fd_json_finish(json);
    to->is_marked[number - 1] = true;
}

static void write_text_argument(fd_json *json, const char *key, const char *text) {
    if (*text) {
        fd_json_string(json, key, text);
    }
}

static void write_op(fd_timeline_writer *to, fd_perfetto_track on, const fd_row *row,
                     uint64_t slot_start) {
    const fd_op_summary *op_summary = &row->sides[on.side];
    fd_json *json =
        begin_slice(to, "op", op_summary->op, on, FD_OPS_TRACK, slot_start + OP_START, OP_LENGTH);
    fd_json_string(json, "cname", statuses[row->agreement].colour);
    fd_json_object(json, "args", FD_JSON_ONE_LINE);
    fd_json_string(json, "status", fd_agreement_name(row->agreement));
    if (!isnan(row->relative_error)) {
        fd_json_real(json, "relative_error", row->relative_error);
    }
    write_text_argument(json, "line", op_summary->place);
    write_text_argument(json, "result", op_summary->result);
    write_text_argument(json, "part", row->remark);
    if (op_summary->serial) {
        fd_json_count(json, "serial", op_summary->serial);
        fd_json_count(json, "clock_us", op_summary->microseconds);
    }
    fd_json_finish(json);
}

/* Its ops, the flow between them, and its origin's markers. */
static void draw_row(fd_timeline_writer *to, const fd_perfetto_track lanes[2], const fd_row *row,
                     uint64_t slot_start) {
    for (int side = 0; side < 2; side++) {
        if (row->sides[side].op) {
            write_op(to, lanes[side], row, slot_start);
            if (row->origin) {
                draw_marker(to, lanes[side], row->origin, slot_start);
            }
        }
    }
    if (row->sides[0].op && row->sides[1].op) {
        write_flow(to, lanes, slot_start);
    }
}

/* A slice for each stretch of rows that agree in the same way. */
static void draw_statuses(fd_timeline_writer *to, fd_perfetto_track on, const fd_op_table *op_table,
                          uint64_t start) {
    const fd_row *rows = op_table->rows.items;
    for (size_t first = 0, end = 0; first < op_table->rows.count; first = end) {
        const fd_agreement agreement = rows[first].agreement;
        while (end < op_table->rows.count && rows[end].agreement == agreement) {
            end++;
        }
        if (agreement != FD_UNCOMPARED) {
            fd_json *json = begin_slice(to, "status", statuses[agreement].name, on, FD_STATUS_TRACK,
                                        start + first * FD_SLOT, (end - first) * FD_SLOT - 1);
            fd_json_string(json, "cname", statuses[agreement].colour);
            fd_json_finish(json);
        }
    }
}

/* Each enclosing slice starts a microsecond later and ends one sooner than its parent, so that no
 * viewer has to break a tie. */
enum { DEEPEST = 16, STEP_GAP = 2 * FD_SLOT };

/* How much of "blocks.0.mlp" encloses an op at a depth: 1 is the phase, 2 is "blocks". SIZE_MAX if
 * the op is not that deep. */
static size_t prefix_length(const char *module, int depth) {
    size_t length = 0;
    for (int level = 2; level <= depth; level++) {
        if (!module[length]) {
            return SIZE_MAX;
        }
        length += 1 + strcspn(module + length + 1, ".");
    }
    return length;
}

/* The last row of the phase or module that starts at `first`. */
static size_t end_of_scope(const fd_op_table *op_table, int side, size_t first, int depth) {
    const fd_op_summary *head = &op_table->rows.items[first].sides[side];
    const size_t length = prefix_length(head->module, depth);
    size_t last = first;
    for (size_t i = first + 1; i < op_table->rows.count; i++) {
        const fd_op_summary *next = &op_table->rows.items[i].sides[side];
        if (next->op &&
            (next->phase != head->phase || prefix_length(next->module, depth) != length ||
             strncmp(next->module, head->module, length) != 0)) {
            break;
        }
        last = next->op ? i : last;
    }
    return last;
}

static void write_scopes(fd_timeline_writer *to, fd_perfetto_track on, const fd_op_table *op_table,
                         uint64_t start, int depth) {
    for (size_t first = 0; first < op_table->rows.count; first++) {
        const fd_op_summary *head = &op_table->rows.items[first].sides[on.side];
        const size_t length = head->op ? prefix_length(head->module, depth) : SIZE_MAX;
        if (length == SIZE_MAX) {
            continue;
        }
        char module[256];
        snprintf(module, sizeof module, "%.*s", (int)length, head->module);
        const size_t last = end_of_scope(op_table, on.side, first, depth);
        fd_json_finish(begin_slice(to, depth > 1 ? "module" : "phase",
                                   depth > 1 ? module : fd_phase_name(head->phase), on,
                                   FD_OPS_TRACK, start + first * FD_SLOT + (uint64_t)depth,
                                   (last - first + 1) * FD_SLOT - 2 * (uint64_t)depth - 1));
        first = last;
    }
}

static void write_step(fd_timeline_writer *to, fd_perfetto_track on, const fd_op_table *op_table,
                       uint64_t start) {
    const size_t count = op_table->rows.count;
    char name[96];
    const int length = snprintf(name, sizeof name, "step %" PRId64, op_table->step);
    if (count < op_table->length) {
        snprintf(name + length, sizeof name - (size_t)length, " (%zu of %zu ops)", count,
                 op_table->length);
    }
    fd_json_finish(begin_slice(to, "step", name, on, FD_OPS_TRACK, start, count * FD_SLOT - 1));
    for (int depth = 1; depth <= DEEPEST; depth++) {
        write_scopes(to, on, op_table, start, depth);
    }
    draw_statuses(to, on, op_table, start);
}

static void write_op_table(fd_timeline_writer *to, const fd_op_table *op_table, uint64_t start) {
    fd_perfetto_track lanes[2] = {0};
    for (int side = 0; side < 2; side++) {
        if (op_table->ranks[side] != FD_NO_RANK) {
            lanes[side] = perfetto_track_of(to, side, op_table->ranks[side]);
            write_step(to, lanes[side], op_table, start);
        }
    }
    for (size_t i = 0; i < op_table->rows.count; i++) {
        draw_row(to, lanes, &op_table->rows.items[i], start + i * FD_SLOT);
    }
}

/* Returns where the last step ends. */
static uint64_t write_op_tables(fd_timeline_writer *to, const fd_op_tables *op_tables) {
    uint64_t start = 0;
    uint64_t end = 0;
    for (size_t i = 0; i < op_tables->count; i++) {
        const fd_op_table *op_table = &op_tables->items[i];
        start = i && op_table->step != op_table[-1].step ? end : start;
        write_op_table(to, op_table, start);
        const uint64_t own_end = start + op_table->rows.count * FD_SLOT + STEP_GAP;
        end = own_end > end ? own_end : end;
    }
    return end;
}

static fd_op_summary op_summary_of(fd_timeline_writer *to, const fd_location *location) {
    const fd_line *line = location->user;
    return (fd_op_summary){
        .op = location->op,
        .place = line ? fd_format(&to->arena, "%s:%u", fd_base_name(line->file), line->line) : "",
        .result = location->outputs.count ? location->outputs.items[0] : ""};
}

/* For a finding whose step is not drawn, or that comes from evidence with no trace. */
static void write_lone_finding(fd_timeline_writer *to, size_t number, uint64_t slot_start) {
    const fd_finding *finding = &to->report->findings.items[number - 1];
    fd_row row = {.relative_error = finding->relative_error, .origin = number, .remark = ""};
    fd_perfetto_track lanes[2] = {0};
    for (int side = 0; side < 2; side++) {
        if (finding->locations[side]) {
            row.sides[side] = op_summary_of(to, finding->locations[side]);
            lanes[side] = perfetto_track_of(to, side, finding->locations[side]->rank);
        }
    }
    if (lanes[0].pid || lanes[1].pid) {
        draw_row(to, lanes, &row, slot_start);
    } else {
        draw_marker(to, perfetto_track_of(to, 0, finding->rank), number, slot_start);
    }
}

/* The first difference that each rank saw, of which only one may be an origin. */
static void write_observations(fd_timeline_writer *to, const fd_observations *observations,
                               uint64_t start) {
    for (size_t i = 0; i < observations->count; i++) {
        const fd_observation *seen = &observations->items[i];
        const fd_op_summary op_summary = {.op = seen->op,
                                          .place = seen->cites.count ? seen->cites.items[0] : "",
                                          .result = seen->contrast};
        fd_row row = {.sides = {op_summary, op_summary},
                      .agreement = seen->size == FD_ROUNDING ? FD_WITHIN_ROUNDING : FD_DIFFERENT,
                      .relative_error = seen->relative_error,
                      .remark = "the first difference on this rank"};
        const fd_op_table op_table = {.rows = {&row, 1, 1}};
        const uint64_t slot_start = start + i * FD_SLOT;
        fd_perfetto_track lanes[2];
        for (int side = 0; side < 2; side++) {
            lanes[side] = perfetto_track_of(to, side, seen->rank);
            draw_statuses(to, lanes[side], &op_table, slot_start);
        }
        draw_row(to, lanes, &row, slot_start);
    }
}

static fd_status write_timeline(const fd_report *worded, void *context, fd_error *error) {
    fd_timeline_writer *to = context;
    const fd_report *report = to->report = worded;
    to->is_marked = FD_NEW(&to->arena, bool, report->findings.count);
    fprintf(to->out,
            FD_TIMELINE_OPENING ", \"version\": \"" FD_VERSION
                                "\", \"verdict\": \"%s\"},\n\"traceEvents\": [\n",
            fd_verdict_name(report->verdict));
    uint64_t time = report->view ? write_op_tables(to, &report->view->timeline) : 0;
    for (size_t number = 1; number <= report->findings.count; number++) {
        if (!to->is_marked[number - 1]) {
            write_lone_finding(to, number, time);
            time += STEP_GAP;
        }
    }
    if (report->imported) {
        write_observations(to, &report->imported->observations, time);
    }
    fputs("]}\n", to->out);
    return fd_finish_output(to->out, error);
}

fd_status fd_report_write_perfetto(const fd_report *report, FILE *out, fd_error *error) {
    if (!report || !out) {
        return FD_FAIL(error, FD_INVALID, "fd_report_write_perfetto needs a report and a stream");
    }
    fd_timeline_writer to = {.out = out};
    const fd_status status = fd_write_worded(report, write_timeline, &to, error);
    fd_arena_free(&to.arena);
    return status;
}
