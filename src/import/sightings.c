#include "import/sightings.h"

#include <inttypes.h>
#include <stdlib.h>

#include "import/provenance.h"
#include "model/location.h"

typedef struct reading {
    fd_packet *packet;
    fd_code code;
} reading;

static const char *keep(const fd_packet *packet, const char *text) {
    return fd_single_spaced(&packet->report->arena, text, strnlen(text, FD_LONGEST_LINE));
}

static fd_line read_line(const fd_packet *packet, const fd_json_node *entry, int side) {
    const fd_json_node *quoted = fd_json_member(entry, "source_at_observation");
    const int64_t number = fd_json_integer_at(entry, "captured_source_line",
                                              fd_json_integer_at(fd_json_first(quoted), "line", 0));
    fd_line line = {.file = keep(packet, fd_json_text_at(entry, "source_file", "")),
                    .function = keep(packet, fd_json_text_at(entry, "function", "")),
                    .text = "",
                    .line = number > 0 && number <= UINT32_MAX ? (uint32_t)number : 0};
    const fd_window *window = fd_window_at(packet->report->excerpts, line.file, line.line);
    if (!window && *line.file && !fd_starts_with(line.file, "run1/") &&
        !fd_starts_with(line.file, "run2/")) {
        line.file =
            fd_report_format(packet->report, "run%d/%s", side + 1, line.file + (*line.file == '/'));
        window = fd_window_at(packet->report->excerpts, line.file, line.line);
    }
    if (window) {
        line.text = keep(packet, window->lines.items[line.line - window->first]);
    }
    FD_JSON_EACH(row, quoted) {
        if (fd_json_integer_at(row, "line", -1) == number) {
            line.text = keep(packet, fd_json_text_at(row, "text", ""));
        }
    }
    return line;
}

static fd_status read_call(const fd_packet *packet, const fd_json_node *entry, int side,
                           fd_rank_report *sighting, fd_error *error) {
    const char *operation = fd_json_text_at(entry, "operation", "");
    const fd_json_node *io = fd_json_member(entry, "io");
    if (!*operation || !io || io->type != FD_JSON_OBJECT) {
        return fd_json_reject(
            packet->name, entry, error,
            "an observation needs \"operation\", a string, and \"io\", an object; "
            "copy the evidence again");
    }
    fd_arena *arena = &packet->report->arena;
    fd_seen_call *call = &sighting->calls[side];
    const char *number = strrchr(operation, '#');
    call->op = fd_call_name(arena, operation);
    call->serial = number ? strtoull(number + 1, NULL, 10) : 0;
    call->hides_receiver = fd_is_method_name(operation);
    const fd_line line = read_line(packet, entry, side);
    if (*line.file && line.line) {
        FD_PUSH(arena, call->stack, line);
    }
    sighting->unpaired[side] = fd_json_integer_at(entry, "unaligned_before", 0);
    sighting->original_lines[side] = fd_json_integer_at(entry, "operator_tag_line", 0);
    const fd_json_node *tensor = fd_json_first(fd_json_member(io, "inputs"));
    tensor = tensor ? tensor : fd_json_first(fd_json_member(io, "outputs"));
    sighting->devices[side] = keep(packet, fd_json_text_at(tensor, "device", ""));
    FD_TRY(fd_read_signatures(packet->scratch, packet->name, fd_json_member(io, "inputs"),
                              &call->inputs, error));
    return fd_read_signatures(packet->scratch, packet->name, fd_json_member(io, "outputs"),
                              &call->outputs, error);
}

static const char *cite(fd_report *report, fd_observation *seen, const char *file, uint32_t line) {
    const char *place = fd_report_format(report, "%s:%" PRIu32, file, line);
    fd_add_message(report, &seen->cites, "%s", place);
    return place;
}

static void consult_source(reading *at, fd_rank_report *sighting, int side) {
    fd_report *report = at->packet->report;
    fd_seen_call *call = &sighting->calls[side];
    if (!call->stack.count) {
        return;
    }
    const fd_line *line = call->stack.items;
    cite(report, &sighting->seen, line->file, line->line);
    const fd_window *window = fd_window_at(report->excerpts, line->file, line->line);
    if (!window || !fd_read_code(&at->code, window, line->line)) {
        return;
    }
    call->hides_receiver &= !fd_calls_function(&at->code, call->op);
    const fd_history history =
        fd_trace_value(&at->code, call->op, fd_starts_with(sighting->seen.tensor, "input"));
    sighting->seen.role = history.role > sighting->seen.role ? history.role : sighting->seen.role;
    for (size_t i = history.collective_count; i-- > 0;) {
        const fd_word *callee = &history.collectives[i];
        const char *place = cite(report, &sighting->seen, line->file, callee->line);
        if (!*sighting->collective) {
            sighting->collective =
                fd_report_format(report, "%.*s at %s", (int)callee->length, callee->text, place);
        }
    }
}

typedef FD_VECTOR(const fd_json_node *) entries;

/* Runs with other names than "run1" and "run2" are numbered as they come. */
static fd_status sort_by_run(const fd_packet *packet, const fd_json_node *list, entries runs[2],
                             fd_error *error) {
    const char *first_name = fd_json_text_at(fd_json_first(list), "run", "");
    FD_JSON_EACH(entry, list) {
        const char *name = fd_json_text_at(entry, "run", "");
        if (!*name) {
            return fd_json_reject(packet->name, entry, error,
                                  "an observation needs \"run\", such as \"run1\"");
        }
        const int side =
            fd_is_one_of(name, "run1 run2") ? fd_equal(name, "run2") : !fd_equal(name, first_name);
        FD_PUSH(packet->scratch, runs[side], entry);
    }
    return FD_OK;
}

static void note_lone_rank(fd_report *report, int64_t rank, const entries runs[2]) {
    FD_PUSH(&report->arena, report->lacking,
            fd_report_format(
                report, "Rank %" PRId64 " has no observation of %s, so nothing to compare.", rank,
                runs[0].count   ? "run 2"
                : runs[1].count ? "run 1"
                                : "either run"));
}

static fd_status read_rank(reading *at, const fd_json_node *node, fd_rank_reports *out,
                           fd_error *error) {
    fd_packet *packet = at->packet;
    const int64_t rank = fd_json_integer_at(node, "rank", -1);
    const fd_json_node *list = fd_json_member(node, "observations");
    if (rank < 0 || !list || list->type != FD_JSON_ARRAY) {
        return fd_json_reject(packet->name, node, error,
                              "each of \"ranks\" needs \"rank\", a whole number from 0, and "
                              "\"observations\", a list");
    }
    entries runs[2] = {{0}, {0}};
    FD_TRY(sort_by_run(packet, list, runs, error));
    if (!runs[0].count || !runs[1].count) {
        note_lone_rank(packet->report, rank, runs);
        return FD_OK;
    }
    fd_rank_report sighting = {0};
    for (size_t i = 0; i < runs[0].count && i < runs[1].count && !sighting.differs; i++) {
        sighting = (fd_rank_report){.calls = {{.rank = rank}, {.rank = rank}}, .collective = ""};
        FD_TRY(read_call(packet, runs[0].items[i], 0, &sighting, error));
        FD_TRY(read_call(packet, runs[1].items[i], 1, &sighting, error));
        sighting.differs = fd_observe_calls(packet->report, sighting.calls, &sighting.seen);
        packet->report->ops++;
    }
    consult_source(at, &sighting, 0);
    consult_source(at, &sighting, 1);
    FD_PUSH(packet->scratch, *out, sighting);
    return FD_OK;
}

static int by_rank(const void *a, const void *b) {
    const int64_t x = ((const fd_rank_report *)a)->seen.rank;
    const int64_t y = ((const fd_rank_report *)b)->seen.rank;
    return (x > y) - (x < y);
}

fd_status fd_read_sightings(fd_packet *packet, fd_rank_reports *out, fd_error *error) {
    const fd_json_node *ranks = fd_json_member(packet->observations, "ranks");
    if (!ranks || ranks->type != FD_JSON_ARRAY) {
        return fd_json_reject(packet->name, ranks ? ranks : packet->observations, error,
                              "the observations need \"ranks\", a list; check that this is an "
                              "evidence packet");
    }
    if (ranks->count > FD_MOST_PACKET_RANKS) {
        return fd_json_reject(packet->name, ranks, error,
                              "\"ranks\" is over the limit of %d; leave some of them out",
                              FD_MOST_PACKET_RANKS);
    }
    reading at = {packet, {.arena = packet->scratch}};
    FD_JSON_EACH(rank, ranks) { FD_TRY(read_rank(&at, rank, out, error)); }
    if (out->count) {
        qsort(out->items, out->count, sizeof *out->items, by_rank);
    }
    return FD_OK;
}
