/* From the ranks of OpGuard's packet to findings. Each rank has one call that differs, which
 * call.c diagnoses. Ranks share a finding if they have the same cause at the same line. All ranks
 * whose cause is upstream share one too, since nothing shows them to be independent, and it is
 * placed where the value is least likely to have come from another rank.
 *
 * If rank 0 differs in a norm that it has just computed, and rank 1 in a total that has just been
 * all-reduced, there is one finding, on rank 0, with rank 1 as a possibly received value. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/assert.h"
#include "base/hash.h"
#include "base/map.h"
#include "import/packet.h"
#include "import/provenance.h"
#include "model/location.h"

/* Reading the ranks. */

typedef struct rank_reader {
    fd_packet *packet;
    fd_code code;
} rank_reader;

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
                           fd_packet_rank *packet_rank, fd_error *error) {
    const char *operation = fd_json_text_at(entry, "operation", "");
    const fd_json_node *io = fd_json_member(entry, "io");
    if (!*operation || !io || io->type != FD_JSON_OBJECT) {
        return fd_json_reject(
            packet->name, entry, error,
            "an observation needs \"operation\", a string, and \"io\", an object; "
            "copy the evidence again");
    }
    fd_arena *arena = &packet->report->arena;
    fd_imported_call *call = &packet_rank->calls[side];
    const char *number = strrchr(operation, '#');
    call->op = fd_call_name(arena, operation);
    call->serial = number ? strtoull(number + 1, NULL, 10) : 0;
    call->hides_receiver = fd_is_method_name(operation);
    const fd_line line = read_line(packet, entry, side);
    if (*line.file && line.line) {
        FD_PUSH(arena, call->stack, line);
    }
    packet_rank->unpaired[side] = fd_json_integer_at(entry, "unaligned_before", 0);
    packet_rank->original_lines[side] = fd_json_integer_at(entry, "operator_tag_line", 0);
    const fd_json_node *tensor = fd_json_first(fd_json_member(io, "inputs"));
    tensor = tensor ? tensor : fd_json_first(fd_json_member(io, "outputs"));
    packet_rank->devices[side] = keep(packet, fd_json_text_at(tensor, "device", ""));
    FD_TRY(fd_read_signatures(packet->scratch, packet->name, fd_json_member(io, "inputs"),
                              &call->inputs, error));
    return fd_read_signatures(packet->scratch, packet->name, fd_json_member(io, "outputs"),
                              &call->outputs, error);
}

static const char *cite(fd_report *report, fd_observation *observation, const char *file,
                        uint32_t line) {
    const char *place = fd_report_format(report, "%s:%" PRIu32, file, line);
    fd_add_message(report, &observation->cites, "%s", place);
    return place;
}

/* Cites the call, and reads from the source around it whether its value came through a collective.
 */
static void read_provenance(rank_reader *reader, fd_packet_rank *packet_rank, int side) {
    fd_report *report = reader->packet->report;
    fd_imported_call *call = &packet_rank->calls[side];
    if (!call->stack.count) {
        return;
    }
    const fd_line *line = call->stack.items;
    cite(report, &packet_rank->observation, line->file, line->line);
    const fd_window *window = fd_window_at(report->excerpts, line->file, line->line);
    if (!window || !fd_read_code(&reader->code, window, line->line)) {
        return;
    }
    call->hides_receiver &= !fd_calls_function(&reader->code, call->op);
    const fd_value_history history =
        fd_trace_value(&reader->code, call->op, packet_rank->observation.is_input);
    packet_rank->observation.role =
        history.role > packet_rank->observation.role ? history.role : packet_rank->observation.role;
    for (size_t i = history.collective_count; i-- > 0;) {
        const fd_word *callee = &history.collectives[i];
        const char *place = cite(report, &packet_rank->observation, line->file, callee->line);
        if (!packet_rank->collective) {
            packet_rank->collective = fd_copy_string(&report->arena, callee->text, callee->length);
            packet_rank->collective_place = place;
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

static fd_status read_rank(rank_reader *reader, const fd_json_node *node, fd_packet_ranks *out,
                           fd_error *error) {
    fd_packet *packet = reader->packet;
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
    fd_packet_rank packet_rank = {0};
    for (size_t i = 0; i < runs[0].count && i < runs[1].count && !packet_rank.differs; i++) {
        packet_rank = (fd_packet_rank){.calls = {{.rank = rank}, {.rank = rank}}};
        FD_TRY(read_call(packet, runs[0].items[i], 0, &packet_rank, error));
        FD_TRY(read_call(packet, runs[1].items[i], 1, &packet_rank, error));
        packet_rank.differs =
            fd_observe_calls(packet->report, packet_rank.calls, &packet_rank.observation);
        packet->report->ops++;
    }
    read_provenance(reader, &packet_rank, 0);
    read_provenance(reader, &packet_rank, 1);
    FD_PUSH(packet->scratch, *out, packet_rank);
    return FD_OK;
}

static int by_rank(const void *a, const void *b) {
    const int64_t x = ((const fd_packet_rank *)a)->observation.rank;
    const int64_t y = ((const fd_packet_rank *)b)->observation.rank;
    return (x > y) - (x < y);
}

fd_status fd_read_packet_ranks(fd_packet *packet, fd_packet_ranks *out, fd_error *error) {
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
    rank_reader reader = {packet, {.arena = packet->scratch}};
    FD_JSON_EACH(rank, ranks) { FD_TRY(read_rank(&reader, rank, out, error)); }
    if (out->count) {
        qsort(out->items, out->count, sizeof *out->items, by_rank);
    }
    return FD_OK;
}

/* Making findings of them. */

enum { MOST_RANKS_RELATED = 3 }; /* shown with a finding; further ones are only counted */

typedef struct rank_candidate {
    const fd_packet_rank *packet_rank;
    fd_finding finding;
} rank_candidate;

/* As fd_add_message, without its search for a repeat, which is quadratic in the ranks. */
#define ADD_SENTENCE(report, list, ...) \
    FD_PUSH(&(report)->arena, list, fd_report_format(report, __VA_ARGS__))

static const char *size_text(fd_report *report, const fd_observation *observation) {
    const char *size = observation->size == FD_ROUNDING ? "within rounding" : "beyond rounding";
    if (isnan(observation->relative_error)) {
        return observation->size == FD_SIZE_UNKNOWN ? "" : fd_report_format(report, ", %s", size);
    }
    const double percent = 100 * observation->relative_error;
    return percent >= 0.1 && percent < 1000
               ? fd_report_format(report, ", %.*g%% apart, %s", percent < 99 ? 2 : 4, percent, size)
               : fd_report_format(report, ", a relative error of %.2g, %s",
                                  observation->relative_error, size);
}

static void add_observed(fd_report *report, const fd_packet_rank *packet_rank) {
    const fd_observation *observation = &packet_rank->observation;
    const char *place = observation->cites.count
                            ? fd_report_format(report, " at %s", observation->cites.items[0])
                            : "";
    if (packet_rank->differs) {
        ADD_SENTENCE(report, report->imported->observed,
                     "Rank %" PRId64 ": %s of %s%s differs: %s%s.", observation->rank,
                     observation->tensor, observation->op, place, observation->contrast,
                     size_text(report, observation));
    } else {
        ADD_SENTENCE(report, report->imported->observed,
                     "Rank %" PRId64 ": no signature of %s%s differs.", observation->rank,
                     observation->op, place);
    }
}

static void add_inferred(fd_report *report, const rank_candidate *candidate) {
    const fd_observation *observation = &candidate->packet_rank->observation;
    fd_strings *inferred = &report->imported->inferred;
    if (observation->role == FD_RECEIVED) {
        ADD_SENTENCE(report, *inferred,
                     "Rank %" PRId64
                     ": the value has just been through %s at %s, so the difference may merely "
                     "have been received from another rank.",
                     observation->rank, candidate->packet_rank->collective,
                     candidate->packet_rank->collective_place);
        return;
    }
    const char *origin = fd_report_format(report, "the cause that fits is `%s`",
                                          fd_cause_name(candidate->finding.cause));
    if (candidate->finding.cause == FD_CAUSE_UPSTREAM) {
        origin =
            fd_report_format(report,
                             candidate->finding.type == FD_IMPORTED_INPUT_DIFFERS
                                 ? "an input differs, so the difference is older than %s"
                                 : "not all that %s read is seen to agree, so it cannot be blamed",
                             observation->op);
    }
    ADD_SENTENCE(report, *inferred, "Rank %" PRId64 ": %s%s.", observation->rank, origin,
                 observation->role == FD_LOCAL
                     ? "; in the quoted source no collective has just written the value"
                     : "");
}

/* 0 for a call with a cause of its own. Then come local values, those of unknown provenance and
 * received ones; within each, an input that is seen to differ comes first. */
static int distance_from_origin(const rank_candidate *candidate) {
    static const int by_role[] = {[FD_LOCAL] = 0, [FD_PROVENANCE_UNKNOWN] = 1, [FD_RECEIVED] = 2};
    if (candidate->finding.cause != FD_CAUSE_UPSTREAM) {
        return 0;
    }
    return 1 + 2 * by_role[candidate->packet_rank->observation.role] +
           (candidate->finding.confidence != FD_HIGH);
}

static int earliest_first(const void *a, const void *b) {
    const fd_location *x = ((const fd_finding *)a)->locations[0];
    const fd_location *y = ((const fd_finding *)b)->locations[0];
    if (x->serial != y->serial) {
        return x->serial < y->serial ? -1 : 1;
    }
    return (x->rank > y->rank) - (x->rank < y->rank);
}

static int nearest_first(const void *a, const void *b) {
    const int order = distance_from_origin(a) - distance_from_origin(b);
    return order ? order
                 : earliest_first(&((const rank_candidate *)a)->finding,
                                  &((const rank_candidate *)b)->finding);
}

static uint64_t origin_key(const fd_finding *finding) {
    const fd_location *location = finding->locations[0];
    uint64_t key = finding->cause;
    if (finding->cause != FD_CAUSE_UPSTREAM) {
        key = fd_mix(key, fd_hash_string(location->op));
        key = location->user
                  ? fd_mix(fd_mix(key, location->user->line), fd_hash_string(location->user->file))
                  : key;
    }
    return key;
}

static void add_repeat(fd_report *report, fd_finding *origin, const rank_candidate *other) {
    const fd_observation *observation = &other->packet_rank->observation;
    if (++origin->repeats > MOST_RANKS_RELATED) {
        return;
    }
    const fd_remark label = {.type = observation->role == FD_RECEIVED ? FD_LABEL_RECEIVED_VALUE
                                                                      : FD_LABEL_OTHER_RANKS_VALUE};
    FD_PUSH(&report->arena, origin->related, (fd_related){label, other->finding.locations[0]});
}

static void group_into_findings(fd_packet *packet, rank_candidate *candidates, size_t count) {
    fd_report *report = packet->report;
    fd_map origins = {0};
    qsort(candidates, count, sizeof *candidates, nearest_first);
    for (size_t i = 0; i < count; i++) {
        fd_finding *finding = &candidates[i].finding;
        const bool is_received = finding->cause == FD_CAUSE_UPSTREAM &&
                                 candidates[i].packet_rank->observation.role == FD_RECEIVED;
        uint64_t number = fd_map_get(&origins, origin_key(finding));
        /* A received value counts as a repeat of the likeliest origin. */
        number = !number && is_received && i > 0 ? 1 : number;
        if (number) {
            add_repeat(report, &report->findings.items[number - 1], &candidates[i]);
            continue;
        }
        if (is_received) {
            const fd_packet_rank *packet_rank = candidates[i].packet_rank;
            FD_ASSERT(packet_rank->collective);
            fd_add_note(
                report, finding,
                (fd_remark){.type = FD_NOTE_THROUGH_COLLECTIVE,
                            .names = {packet_rank->collective, packet_rank->collective_place}});
        }
        FD_PUSH(&report->arena, report->findings, *finding);
        fd_map_put(packet->scratch, &origins, origin_key(finding), report->findings.count);
    }
    qsort(report->findings.items, report->findings.count, sizeof(fd_finding), earliest_first);
}

static void add_unknowns(fd_report *report, const fd_packet_ranks *packet_ranks) {
    fd_strings *unknown = &report->imported->unknown;
    for (size_t i = 0; i < report->findings.count; i++) {
        if (report->findings.items[i].cause == FD_CAUSE_UPSTREAM) {
            fd_add_message(report, unknown,
                           "At which op, and on which rank, the difference was born.");
        }
    }
    for (size_t i = 0; i < packet_ranks->count; i++) {
        const fd_packet_rank *packet_rank = &packet_ranks->items[i];
        if (packet_rank->observation.role == FD_PROVENANCE_UNKNOWN) {
            fd_add_message(
                report, unknown,
                "Whether a value came through a collective, where no source is quoted around "
                "its line.");
        }
        if (packet_rank->differs && !packet_rank->observation.values[0].count) {
            fd_add_message(
                report, unknown,
                "How large a difference is, where a signature does not hold the whole tensor.");
        }
    }
    fd_add_message(report, unknown, "The step, the runs' launch commands, and which run is right.");
}

void fd_diagnose_packet_ranks(fd_packet *packet, const fd_packet_ranks *packet_ranks) {
    fd_report *report = packet->report;
    FD_VECTOR(rank_candidate) candidates = {0};
    for (size_t i = 0; i < packet_ranks->count; i++) {
        const fd_packet_rank *packet_rank = &packet_ranks->items[i];
        report->ranks +=
            i == 0 || packet_rank[-1].observation.rank != packet_rank->observation.rank;
        FD_PUSH(&report->arena, report->imported->observations, packet_rank->observation);
        add_observed(report, packet_rank);
        if (packet_rank->differs) {
            const rank_candidate candidate = {
                packet_rank,
                fd_diagnose_calls(report, packet_rank->calls, &packet_rank->observation)};
            add_inferred(report, &candidate);
            FD_PUSH(packet->scratch, candidates, candidate);
        }
    }
    if (candidates.count) {
        group_into_findings(packet, candidates.items, candidates.count);
    } else {
        fd_add_message(report, &report->lacking, "%s",
                       packet_ranks->count
                           ? "No signature in the packet differs, but it covers only a few "
                             "calls, and equal XOR signatures do not prove equal tensors."
                           : "The packet holds no call that both runs made.");
    }
    add_unknowns(report, packet_ranks);
}
