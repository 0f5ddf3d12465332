/* From ranks to findings. Ranks whose difference is older than the packet cannot be shown to be
 * independent, so they make one finding, placed where the value is least likely to have come from
 * another rank. Other ranks share a finding if they have the same cause at the same line. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/hash.h"
#include "base/map.h"
#include "import/sightings.h"
#include "model/location.h"

enum { MOST_RANKS_RELATED = 3 };

typedef struct candidate {
    const fd_rank_report *sighting;
    fd_finding finding;
} candidate;

#define SAY(report, list, ...) \
    FD_PUSH(&(report)->arena, list, fd_report_format(report, __VA_ARGS__))

static const char *size_text(fd_report *report, const fd_observation *seen) {
    const char *size = seen->size == FD_ROUNDING ? "within rounding" : "beyond rounding";
    if (isnan(seen->relative_error)) {
        return seen->size == FD_SIZE_UNKNOWN ? "" : fd_report_format(report, ", %s", size);
    }
    const double percent = 100 * seen->relative_error;
    return percent >= 0.1 && percent < 1000
               ? fd_report_format(report, ", %.*g%% apart, %s", percent < 99 ? 2 : 4, percent, size)
               : fd_report_format(report, ", a relative error of %.2g, %s", seen->relative_error,
                                  size);
}

static void state_observation(fd_report *report, const fd_rank_report *sighting) {
    const fd_observation *seen = &sighting->seen;
    const char *place =
        seen->cites.count ? fd_report_format(report, " at %s", seen->cites.items[0]) : "";
    if (sighting->differs) {
        SAY(report, report->imported->observed, "Rank %" PRId64 ": %s of %s%s differs: %s%s.",
            seen->rank, seen->tensor, seen->op, place, seen->contrast, size_text(report, seen));
    } else {
        SAY(report, report->imported->observed, "Rank %" PRId64 ": no signature of %s%s differs.",
            seen->rank, seen->op, place);
    }
}

static void state_inference(fd_report *report, const candidate *one) {
    const fd_observation *seen = &one->sighting->seen;
    fd_strings *inferred = &report->imported->inferred;
    if (seen->role == FD_RECEIVED) {
        SAY(report, *inferred,
            "Rank %" PRId64 ": the value has just been through %s, so the difference may merely "
            "have been received from another rank.",
            seen->rank, one->sighting->collective);
        return;
    }
    const char *origin =
        fd_report_format(report, "the cause that fits is `%s`", fd_cause_name(one->finding.cause));
    if (one->finding.cause == FD_CAUSE_UPSTREAM) {
        origin =
            fd_report_format(report,
                             one->finding.confidence == FD_HIGH
                                 ? "an input differs, so the difference is older than %s"
                                 : "not all that %s read is seen to agree, so it cannot be blamed",
                             seen->op);
    }
    SAY(report, *inferred, "Rank %" PRId64 ": %s%s.", seen->rank, origin,
        seen->role == FD_LOCAL ? "; in the quoted source no collective has just written the value"
                               : "");
}

static int distance_from_origin(const candidate *one) {
    static const int by_role[] = {[FD_LOCAL] = 0, [FD_PROVENANCE_UNKNOWN] = 1, [FD_RECEIVED] = 2};
    if (one->finding.cause != FD_CAUSE_UPSTREAM) {
        return 0;
    }
    return 1 + 2 * by_role[one->sighting->seen.role] + (one->finding.confidence != FD_HIGH);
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
    return order
               ? order
               : earliest_first(&((const candidate *)a)->finding, &((const candidate *)b)->finding);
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

static void fold(fd_report *report, fd_finding *origin, const candidate *other) {
    const fd_observation *seen = &other->sighting->seen;
    if (++origin->repeats > MOST_RANKS_RELATED) {
        return;
    }
    const char *label =
        seen->role == FD_RECEIVED ? "possibly received value" : "another differing value";
    FD_PUSH(&report->arena, origin->related,
            (fd_related){fd_quoted_remark(label), other->finding.locations[0]});
}

static void group(fd_packet *packet, candidate *candidates, size_t count) {
    fd_report *report = packet->report;
    fd_map origins = {0};
    qsort(candidates, count, sizeof *candidates, nearest_first);
    for (size_t i = 0; i < count; i++) {
        fd_finding *finding = &candidates[i].finding;
        const bool is_received =
            finding->cause == FD_CAUSE_UPSTREAM && candidates[i].sighting->seen.role == FD_RECEIVED;
        uint64_t number = fd_map_get(&origins, origin_key(finding));
        number = !number && is_received && i > 0 ? 1 : number;
        if (number) {
            fold(report, &report->findings.items[number - 1], &candidates[i]);
            continue;
        }
        if (is_received) {
            fd_add_quoted_note(report, finding,
                               "The value has just been through %s, so any rank may have made "
                               "the difference.",
                               candidates[i].sighting->collective);
        }
        FD_PUSH(&report->arena, report->findings, *finding);
        fd_map_put(packet->scratch, &origins, origin_key(finding), report->findings.count);
    }
    qsort(report->findings.items, report->findings.count, sizeof(fd_finding), earliest_first);
}

static void state_unknowns(fd_report *report, const fd_rank_reports *sightings) {
    fd_strings *unknown = &report->imported->unknown;
    for (size_t i = 0; i < report->findings.count; i++) {
        if (report->findings.items[i].cause == FD_CAUSE_UPSTREAM) {
            fd_add_message(report, unknown,
                           "At which op, and on which rank, the difference was born.");
        }
    }
    for (size_t i = 0; i < sightings->count; i++) {
        const fd_rank_report *sighting = &sightings->items[i];
        if (sighting->seen.role == FD_PROVENANCE_UNKNOWN) {
            fd_add_message(
                report, unknown,
                "Whether a value came through a collective, where no source is quoted around "
                "its line.");
        }
        if (sighting->differs && !sighting->seen.values[0].count) {
            fd_add_message(
                report, unknown,
                "How large a difference is, where a signature does not hold the whole tensor.");
        }
    }
    fd_add_message(report, unknown, "The step, the runs' launch commands, and which run is right.");
}

void fd_diagnose_sightings(fd_packet *packet, const fd_rank_reports *sightings) {
    fd_report *report = packet->report;
    FD_VECTOR(candidate) candidates = {0};
    for (size_t i = 0; i < sightings->count; i++) {
        const fd_rank_report *sighting = &sightings->items[i];
        report->ranks += i == 0 || sighting[-1].seen.rank != sighting->seen.rank;
        FD_PUSH(&report->arena, report->imported->observations, sighting->seen);
        state_observation(report, sighting);
        if (sighting->differs) {
            const candidate one = {sighting,
                                   fd_judge_calls(report, sighting->calls, &sighting->seen)};
            state_inference(report, &one);
            FD_PUSH(packet->scratch, candidates, one);
        }
    }
    if (candidates.count) {
        group(packet, candidates.items, candidates.count);
    } else {
        fd_add_message(report, &report->lacking, "%s",
                       sightings->count
                           ? "No signature in the packet differs, but it covers only a few "
                             "calls, and equal XOR signatures do not prove equal tensors."
                           : "The packet holds no call that both runs made.");
    }
    state_unknowns(report, sightings);
}
