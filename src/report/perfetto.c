/* The report as a timeline, in Chrome's trace event format. Each run's rank is a process.
 *
 * Time is the order of ops, not the clock: every row has one slot, so that paired ops stand one
 * above the other and a step starts at the same place on all ranks. */
#include <inttypes.h>

#include "base/text.h"
#include "firstdiff/firstdiff.h"
#include "model/imported_evidence.h"
#include "model/names.h"
#include "report/openings.h"
#include "report/perfetto_events.h"
#include "report/printer.h"
#include "report/wording/wording.h"
#include "trace/describe.h"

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
        fd_json_finish(fd_begin_slice(to, depth > 1 ? "module" : "phase",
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
    fd_json_finish(fd_begin_slice(to, "step", name, on, FD_OPS_TRACK, start, count * FD_SLOT - 1));
    for (int depth = 1; depth <= DEEPEST; depth++) {
        write_scopes(to, on, op_table, start, depth);
    }
    fd_draw_statuses(to, on, op_table, start);
}

static void write_op_table(fd_timeline_writer *to, const fd_op_table *op_table, uint64_t start) {
    fd_perfetto_track lanes[2] = {0};
    for (int side = 0; side < 2; side++) {
        if (op_table->ranks[side] != FD_NO_RANK) {
            lanes[side] = fd_perfetto_track_of(to, side, op_table->ranks[side]);
            write_step(to, lanes[side], op_table, start);
        }
    }
    for (size_t i = 0; i < op_table->rows.count; i++) {
        fd_draw_row(to, lanes, &op_table->rows.items[i], start + i * FD_SLOT);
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
            lanes[side] = fd_perfetto_track_of(to, side, finding->locations[side]->rank);
        }
    }
    if (lanes[0].pid || lanes[1].pid) {
        fd_draw_row(to, lanes, &row, slot_start);
    } else {
        fd_draw_marker(to, fd_perfetto_track_of(to, 0, finding->rank), number, slot_start);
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
            lanes[side] = fd_perfetto_track_of(to, side, seen->rank);
            fd_draw_statuses(to, lanes[side], &op_table, slot_start);
        }
        fd_draw_row(to, lanes, &row, slot_start);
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
