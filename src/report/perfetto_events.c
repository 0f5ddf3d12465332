#include "report/perfetto_events.h"

#include <inttypes.h>
#include <math.h>

#include "model/names.h"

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

fd_json *fd_begin_slice(fd_timeline_writer *to, const char *category, const char *name,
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

fd_perfetto_track fd_perfetto_track_of(fd_timeline_writer *to, int side, int64_t rank) {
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

void fd_draw_marker(fd_timeline_writer *to, fd_perfetto_track on, size_t number,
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
    fd_json *json = fd_begin_slice(to, "op", op_summary->op, on, FD_OPS_TRACK,
                                   slot_start + OP_START, OP_LENGTH);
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

void fd_draw_row(fd_timeline_writer *to, const fd_perfetto_track lanes[2], const fd_row *row,
                 uint64_t slot_start) {
    for (int side = 0; side < 2; side++) {
        if (row->sides[side].op) {
            write_op(to, lanes[side], row, slot_start);
            if (row->origin) {
                fd_draw_marker(to, lanes[side], row->origin, slot_start);
            }
        }
    }
    if (row->sides[0].op && row->sides[1].op) {
        write_flow(to, lanes, slot_start);
    }
}

void fd_draw_statuses(fd_timeline_writer *to, fd_perfetto_track on, const fd_op_table *op_table,
                      uint64_t start) {
    const fd_row *rows = op_table->rows.items;
    for (size_t first = 0, end = 0; first < op_table->rows.count; first = end) {
        const fd_agreement agreement = rows[first].agreement;
        while (end < op_table->rows.count && rows[end].agreement == agreement) {
            end++;
        }
        if (agreement != FD_UNCOMPARED) {
            fd_json *json =
                fd_begin_slice(to, "status", statuses[agreement].name, on, FD_STATUS_TRACK,
                               start + first * FD_SLOT, (end - first) * FD_SLOT - 1);
            fd_json_string(json, "cname", statuses[agreement].colour);
            fd_json_finish(json);
        }
    }
}
