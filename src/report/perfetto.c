/* The report as a timeline, in Chrome's trace event format. Each run's rank is a process.
 *
 * Time is the order of ops, not the clock: every row has one slot, so that paired ops stand one
 * above the other and a step starts at the same place on all ranks. */
#include <inttypes.h>
#include <math.h>

#include "atlas/atlas.h"
#include "base/json_writer.h"
#include "base/map.h"
#include "base/text.h"
#include "firstdiff/firstdiff.h"
#include "report/names.h"
#include "report/openings.h"
#include "report/pen.h"
#include "trace/describe.h"

/* In microseconds. Each enclosing slice starts one later and ends one sooner than its parent, so
 * that no viewer has to break a tie. */
enum { SLOT = 100, DEEPEST = 16, OP_START = 20, OP_LENGTH = 60, STEP_GAP = 2 * SLOT };

typedef enum thread { ORIGINS = 1, STATUS, OPS, THREADS } thread;

typedef struct lane {
    int side;
    int64_t pid;
} lane;

typedef struct timeline {
    FILE *out;
    fd_json json;
    fd_arena arena;
    const fd_report *report;
    fd_map pids;
    bool *is_marked; /* for each finding */
    uint64_t events;
    uint64_t flows;
} timeline;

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

/* The caller adds what else the event has, and calls fd_json_finish. */
static fd_json *begin_event(timeline *to, const char *phase, const char *name, lane on,
                            thread which) {
    fputs(to->events++ ? "," : "", to->out);
    to->json = (fd_json){.out = to->out};
    fd_json_object(&to->json, NULL, FD_JSON_ONE_LINE);
    fd_json_string(&to->json, "ph", phase);
    fd_json_string(&to->json, "name", name);
    fd_json_integer(&to->json, "pid", on.pid);
    fd_json_integer(&to->json, "tid", on.pid + which);
    return &to->json;
}

static fd_json *begin_slice(timeline *to, const char *category, const char *name, lane on,
                            thread which, uint64_t start, uint64_t length) {
    fd_json *json = begin_event(to, "X", name, on, which);
    fd_json_string(json, "cat", category);
    fd_json_count(json, "ts", start);
    fd_json_count(json, "dur", length);
    return json;
}

static void write_name(timeline *to, const char *what, lane on, thread which, const char *name) {
    fd_json *json = begin_event(to, "M", what, on, which);
    fd_json_object(json, "args", FD_JSON_ONE_LINE);
    fd_json_string(json, "name", name);
    fd_json_finish(json);
}

/* Viewers list processes by number, which is the order in which they are first asked for. */
static lane lane_of(timeline *to, int side, int64_t rank) {
    static const char *const threads[] = {
        [ORIGINS] = "origins", [STATUS] = "status", [OPS] = "ops"};
    const fd_question question = to->report->question;
    const bool has_two_runs = question == FD_ASKED_DIFF || question == FD_ASKED_EXPLAIN;
    const uint64_t key = (uint64_t)rank * 2 + (has_two_runs && side);
    const lane known = {side, (int64_t)fd_map_get(&to->pids, key)};
    if (known.pid) {
        return known;
    }
    const lane added = {side, (int64_t)(to->pids.count + 1) * THREADS};
    fd_map_put(&to->arena, &to->pids, key, (uint64_t)added.pid);
    const char *run = !has_two_runs ? "" : side ? ", run B" : ", run A";
    write_name(to, "process_name", added, ORIGINS,
               fd_format(&to->arena, "rank %" PRId64 "%s", rank, run));
    for (thread which = ORIGINS; which < THREADS; which++) {
        write_name(to, "thread_name", added, which, threads[which]);
    }
    return added;
}

static void write_flow(timeline *to, const lane lanes[2], uint64_t slot_start) {
    to->flows++;
    for (int side = 0; side < 2; side++) {
        fd_json *json = begin_event(to, side ? "f" : "s", "pair", lanes[side], OPS);
        fd_json_string(json, "cat", "pair");
        fd_json_count(json, "id", to->flows);
        fd_json_count(json, "ts", slot_start + OP_START + 1 + (uint64_t)side);
        if (side) {
            fd_json_string(json, "bp", "e");
        }
        fd_json_finish(json);
    }
}

static void write_marker(timeline *to, lane on, size_t number, uint64_t slot_start) {
    const fd_finding *finding = &to->report->findings.items[number - 1];
    const char *name =
        fd_format(&to->arena, "origin %zu: %s", number, fd_cause_name(finding->cause));
    fd_json *json = begin_event(to, "i", name, on, ORIGINS);
    fd_json_string(json, "cat", "origin");
    fd_json_count(json, "ts", slot_start + OP_START);
    fd_json_string(json, "s", "t");
    fd_json_object(json, "args", FD_JSON_ONE_LINE);
    fd_json_string(json, "summary", finding->summary);
    fd_json_string(json, "next", finding->next);
    fd_json_string(json, "confidence", fd_confidence_name(finding->confidence));
    fd_json_finish(json);
    to->is_marked[number - 1] = true;
}

static void write_text_argument(fd_json *json, const char *key, const char *text) {
    if (*text) {
        fd_json_string(json, key, text);
    }
}

static void write_op(timeline *to, lane on, const fd_row *row, uint64_t slot_start) {
    const fd_glimpse *glimpse = &row->sides[on.side];
    fd_json *json = begin_slice(to, "op", glimpse->op, on, OPS, slot_start + OP_START, OP_LENGTH);
    fd_json_string(json, "cname", statuses[row->agreement].colour);
    fd_json_object(json, "args", FD_JSON_ONE_LINE);
    fd_json_string(json, "status", fd_agreement_name(row->agreement));
    if (!isnan(row->relative_error)) {
        fd_json_real(json, "relative_error", row->relative_error);
    }
    write_text_argument(json, "line", glimpse->place);
    write_text_argument(json, "result", glimpse->result);
    write_text_argument(json, "part", row->remark);
    if (glimpse->serial) {
        fd_json_count(json, "serial", glimpse->serial);
        fd_json_count(json, "clock_us", glimpse->microseconds);
    }
    fd_json_finish(json);
}

static void write_row(timeline *to, const lane lanes[2], const fd_row *row, uint64_t slot_start) {
    for (int side = 0; side < 2; side++) {
        if (row->sides[side].op) {
            write_op(to, lanes[side], row, slot_start);
            if (row->origin) {
                write_marker(to, lanes[side], row->origin, slot_start);
            }
        }
    }
    if (row->sides[0].op && row->sides[1].op) {
        write_flow(to, lanes, slot_start);
    }
}

static void write_statuses(timeline *to, lane on, const fd_passage *passage, uint64_t start) {
    const fd_row *rows = passage->rows.items;
    for (size_t first = 0, end = 0; first < passage->rows.count; first = end) {
        const fd_agreement agreement = rows[first].agreement;
        while (end < passage->rows.count && rows[end].agreement == agreement) {
            end++;
        }
        if (agreement != FD_UNCOMPARED) {
            fd_json *json = begin_slice(to, "status", statuses[agreement].name, on, STATUS,
                                        start + first * SLOT, (end - first) * SLOT - 1);
            fd_json_string(json, "cname", statuses[agreement].colour);
            fd_json_finish(json);
        }
    }
}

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
static size_t end_of_scope(const fd_passage *passage, int side, size_t first, int depth) {
    const fd_glimpse *head = &passage->rows.items[first].sides[side];
    const size_t length = prefix_length(head->module, depth);
    size_t last = first;
    for (size_t i = first + 1; i < passage->rows.count; i++) {
        const fd_glimpse *next = &passage->rows.items[i].sides[side];
        if (next->op &&
            (next->phase != head->phase || prefix_length(next->module, depth) != length ||
             strncmp(next->module, head->module, length) != 0)) {
            break;
        }
        last = next->op ? i : last;
    }
    return last;
}

static void write_scopes(timeline *to, lane on, const fd_passage *passage, uint64_t start,
                         int depth) {
    for (size_t first = 0; first < passage->rows.count; first++) {
        const fd_glimpse *head = &passage->rows.items[first].sides[on.side];
        const size_t length = head->op ? prefix_length(head->module, depth) : SIZE_MAX;
        if (length == SIZE_MAX) {
            continue;
        }
        char module[256];
        snprintf(module, sizeof module, "%.*s", (int)length, head->module);
        const size_t last = end_of_scope(passage, on.side, first, depth);
        fd_json_finish(begin_slice(to, depth > 1 ? "module" : "phase",
                                   depth > 1 ? module : fd_phase_name(head->phase), on, OPS,
                                   start + first * SLOT + (uint64_t)depth,
                                   (last - first + 1) * SLOT - 2 * (uint64_t)depth - 1));
        first = last;
    }
}

static void write_step(timeline *to, lane on, const fd_passage *passage, uint64_t start) {
    const size_t count = passage->rows.count;
    char name[96];
    const int length = snprintf(name, sizeof name, "step %" PRId64, passage->step);
    if (count < passage->length) {
        snprintf(name + length, sizeof name - (size_t)length, " (%zu of %zu ops)", count,
                 passage->length);
    }
    fd_json_finish(begin_slice(to, "step", name, on, OPS, start, count * SLOT - 1));
    for (int depth = 1; depth <= DEEPEST; depth++) {
        write_scopes(to, on, passage, start, depth);
    }
    write_statuses(to, on, passage, start);
}

static void write_passage(timeline *to, const fd_passage *passage, uint64_t start) {
    lane lanes[2] = {0};
    for (int side = 0; side < 2; side++) {
        if (passage->ranks[side] != FD_NO_RANK) {
            lanes[side] = lane_of(to, side, passage->ranks[side]);
            write_step(to, lanes[side], passage, start);
        }
    }
    for (size_t i = 0; i < passage->rows.count; i++) {
        write_row(to, lanes, &passage->rows.items[i], start + i * SLOT);
    }
}

/* Returns where the last step ends. */
static uint64_t write_passages(timeline *to, const fd_passages *passages) {
    uint64_t start = 0;
    uint64_t end = 0;
    for (size_t i = 0; i < passages->count; i++) {
        const fd_passage *passage = &passages->items[i];
        start = i && passage->step != passage[-1].step ? end : start;
        write_passage(to, passage, start);
        const uint64_t own_end = start + passage->rows.count * SLOT + STEP_GAP;
        end = own_end > end ? own_end : end;
    }
    return end;
}

static fd_glimpse glimpse_of(timeline *to, const fd_spot *spot) {
    const fd_line *line = spot->user;
    return (fd_glimpse){
        .op = spot->op,
        .place = line ? fd_format(&to->arena, "%s:%u", fd_base_name(line->file), line->line) : "",
        .result = spot->outputs.count ? spot->outputs.items[0] : ""};
}

/* For a finding whose step is not drawn, or that comes from evidence with no trace. */
static void write_lone_finding(timeline *to, size_t number, uint64_t slot_start) {
    const fd_finding *finding = &to->report->findings.items[number - 1];
    fd_row row = {.relative_error = finding->relative_error, .origin = number, .remark = ""};
    lane lanes[2] = {0};
    for (int side = 0; side < 2; side++) {
        if (finding->spots[side]) {
            row.sides[side] = glimpse_of(to, finding->spots[side]);
            lanes[side] = lane_of(to, side, finding->spots[side]->rank);
        }
    }
    if (lanes[0].pid || lanes[1].pid) {
        write_row(to, lanes, &row, slot_start);
    } else {
        write_marker(to, lane_of(to, 0, finding->rank), number, slot_start);
    }
}

static fd_status write_timeline(void *context, fd_error *error) {
    timeline *to = context;
    const fd_report *report = to->report;
    to->is_marked = FD_NEW(&to->arena, bool, report->findings.count);
    fprintf(to->out,
            FD_TIMELINE_OPENING ", \"version\": \"" FD_VERSION
                                "\", \"verdict\": \"%s\"},\n\"traceEvents\": [\n",
            fd_verdict_name(report->verdict));
    uint64_t time = report->atlas ? write_passages(to, &report->atlas->timeline) : 0;
    for (size_t number = 1; number <= report->findings.count; number++) {
        if (!to->is_marked[number - 1]) {
            write_lone_finding(to, number, time);
            time += STEP_GAP;
        }
    }
    fputs("]}\n", to->out);
    return fd_finish_output(to->out, error);
}

fd_status fd_report_write_perfetto(const fd_report *report, FILE *out, fd_error *error) {
    if (!report || !out) {
        return FD_FAIL(error, FD_INVALID, "fd_report_write_perfetto needs a report and a stream");
    }
    timeline to = {.out = out, .report = report};
    const fd_status status = fd_guard(write_timeline, &to, error);
    fd_arena_free(&to.arena);
    return status;
}
