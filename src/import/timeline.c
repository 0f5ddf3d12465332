/* Compares a timeline rank by rank, merges the ranks' origins into findings, and says what the
 * evidence does and does not show. Collectives spread a difference, so a rank's origin is a finding
 * of its own only if it has its own cause, or comes before the others. */
#include <inttypes.h>
#include <stdlib.h>

#include "import/timeline.h"

enum {
    MOST_RANKS = 4096,       /* merging the origins of ranks is quadratic */
    MOST_RANKS_DESCRIBED = 8 /* ranks tend to say the same */
};

typedef struct timeline_import {
    fd_timeline timeline;
    fd_input_stream *input;
    fd_report *report;
    fd_import_result *result;
    fd_timeline_origins origins;
    size_t ranks_seen;

} timeline_import;

static const char *op_title(fd_report *report, const fd_timeline *timeline,
                            const fd_timeline_op *op) {
    const fd_numbered_op numbered = fd_numbered_op_of(report, timeline, op);
    return fd_numbered_op_text(&report->arena, &numbered);
}

/* A later rank is described only if the list would else stay empty. */
static void add_rank_sentence(timeline_import *import, fd_strings *list, int64_t rank,
                              const char *sentence) {
    if (import->ranks_seen <= MOST_RANKS_DESCRIBED || list->count == 0) {
        fd_add_message(import->report, list, "On rank %" PRId64 ", %s.", rank, sentence);
    }
}

static void describe_unpaired(timeline_import *import, const fd_rank_comparison *comparison,
                              int side) {
    fd_report *report = import->report;
    const fd_timeline_op *first = comparison->first_unpaired[side];
    const fd_timeline_op *difference = comparison->first_difference;
    if (!first) {
        return;
    }
    const char *sentence = fd_report_format(
        report, "%" PRIu64 " op%s only in %s, from its %s on", comparison->unpaired[side],
        comparison->unpaired[side] > 1 ? "s run" : " runs", import->timeline.runs[side],
        op_title(report, &import->timeline, first));
    fd_strings *list = &report->imported->observed;
    if (difference) {
        /* An unpaired op before the difference suggests other code or settings. */
        import->result->setups_differ |=
            first < (side ? fd_partner_in_b(comparison, difference) : difference);
    } else if (comparison->unchecked[side]) {
        list = &report->lacking;
        sentence = fd_report_format(
            report,
            "%s, and nothing after the last of them can be compared: a run was cut "
            "short, or ends in other code",
            sentence);
    } else {
        list = &report->warnings;
        sentence = fd_report_format(report, "%s, and no signature differs afterwards", sentence);
    }
    add_rank_sentence(import, list, comparison->processes[0]->rank, sentence);
}

static void describe_comparison(timeline_import *import, const fd_rank_comparison *comparison) {
    fd_report *report = import->report;
    const fd_timeline *timeline = &import->timeline;
    const int64_t rank = comparison->processes[0]->rank;
    fd_strings *observed = &report->imported->observed;
    const char *differences = "none differs";
    if (comparison->first_difference) {
        differences = fd_report_format(report, "%" PRIu64 " differ%s, first %s",
                                       comparison->differing, comparison->differing > 1 ? "" : "s",
                                       op_title(report, timeline, comparison->first_difference));
    }
    add_rank_sentence(import, observed, rank,
                      fd_report_format(report, "%" PRIu64 " ops are paired and %s",
                                       comparison->paired, differences));
    if (comparison->first_moved) {
        import->result->is_reordered = true;
        add_rank_sentence(import, observed, rank,
                          fd_report_format(report, "the runs are in another order from %s on",
                                           op_title(report, timeline, comparison->first_moved)));
    }
    const fd_timeline_op *other = comparison->first_other_scalars;
    if (other && (!comparison->first_difference || other < comparison->first_difference)) {
        add_rank_sentence(
            import, &report->warnings, rank,
            fd_report_format(report, "%s is given (%s) against (%s), though no signature shows it",
                             op_title(report, timeline, other),
                             timeline->texts.items[other->scalars],
                             timeline->texts.items[fd_partner_in_b(comparison, other)->scalars]));
    }
    describe_unpaired(import, comparison, 0);
    describe_unpaired(import, comparison, 1);
}

static void compare_rank(timeline_import *import, fd_timeline_process *const processes[2]) {
    fd_report *report = import->report;
    fd_pair_timeline_ops(&import->timeline, processes);
    const fd_rank_comparison comparison = fd_compare_timeline_rank(&import->timeline, processes);
    report->ranks++;
    report->ops += comparison.paired;
    describe_comparison(import, &comparison);
    if (comparison.first_difference) {
        const size_t first = import->origins.count;
        fd_find_timeline_origins(report, &comparison, &import->origins);
        FD_PUSH(&report->arena, report->imported->observations,
                import->origins.items[first].observation);
    }
}

static void compare_ranks(timeline_import *import) {
    const fd_timeline *timeline = &import->timeline;
    for (size_t i = 0; i < timeline->processes.count; i++) {
        fd_timeline_process *const *processes = &timeline->processes.items[i];
        import->ranks_seen++;
        if (i + 1 < timeline->processes.count && processes[0]->rank == processes[1]->rank) {
            compare_rank(import, processes);
            i++;
        } else {
            add_rank_sentence(
                import, &import->report->lacking, processes[0]->rank,
                fd_report_format(import->report,
                                 "the timeline holds ops of %s alone; export it with both runs",
                                 timeline->runs[processes[0]->side]));
        }
    }
}

static bool may_be_the_source(const fd_timeline_origin *origin) {
    return origin->is_first && origin->observation.role != FD_RECEIVED;
}

/* Ranks count their ops alike, so the counter is the best clock that they share. */
static int likeliest_source_first(const void *left, const void *right) {
    const fd_timeline_origin *a = left;
    const fd_timeline_origin *b = right;
    if (may_be_the_source(a) != may_be_the_source(b)) {
        return may_be_the_source(a) ? -1 : 1;
    }
    if (a->op->counter != b->op->counter) {
        return a->op->counter < b->op->counter ? -1 : 1;
    }
    return (a->observation.rank > b->observation.rank) -
           (a->observation.rank < b->observation.rank);
}

/* Whether the origin repeats the earlier one: it has the same site and cause, or it has no cause of
 * its own and is no earlier than another rank's first difference. */
static bool repeats_origin(const fd_timeline_origin *origin, const fd_timeline_origin *earlier) {
    if (origin->op->site == earlier->op->site && origin->finding.cause == earlier->finding.cause) {
        return true;
    }
    return origin->finding.cause == FD_CAUSE_UPSTREAM && earlier->is_first &&
           earlier->op->counter <= origin->op->counter;
}

static void merge_origins_of_ranks(timeline_import *import) {
    fd_report *report = import->report;
    fd_timeline_origin *origins = import->origins.items;
    if (import->origins.count) {
        qsort(origins, import->origins.count, sizeof *origins, likeliest_source_first);
    }
    size_t kept = 0;
    for (size_t i = 0; i < import->origins.count; i++) {
        size_t known = 0;
        while (known < kept && !repeats_origin(&origins[i], &origins[known])) {
            known++;
        }
        if (known < kept) {
            origins[known].finding.repeats += 1 + origins[i].finding.repeats;
        } else {
            origins[kept++] = origins[i];
        }
    }
    for (size_t i = 0; i < kept; i++) {
        FD_PUSH(&report->arena, report->findings, origins[i].finding);
    }
    if (kept && report->imported->observations.count > 1) {
        fd_add_message(
            report, &report->imported->inferred,
            "Rank %" PRId64 " shows it first. Another rank's difference is counted with it if "
            "it is the same, or is later and has no cause of its own: collectives spread one.",
            origins[0].observation.rank);
    }
}

static void describe_blind_signatures(timeline_import *import) {
    fd_report *report = import->report;
    const fd_timeline *timeline = &import->timeline;
    if (!timeline->tensors) {
        fd_add_message(report, &report->lacking, "No op in the timeline has a tensor to compare.");
    }
    if (!timeline->blind_tensors) {
        return;
    }
    const bool is_mostly_blind =
        (double)timeline->blind_tensors > FD_MOST_BLIND_SHARE * (double)timeline->tensors;
    fd_add_message(
        report, is_mostly_blind && !report->findings.count ? &report->lacking : &report->warnings,
        "%" PRIu64 " of %" PRIu64 " signatures (%.0f%%) are 0 or absent. XOR cancels repeated "
        "values, so the signatures are blind there: they are no evidence of equality.",
        timeline->zero_tensors, timeline->tensors,
        100.0 * (double)timeline->zero_tensors / (double)timeline->tensors);
}

static fd_status import_timeline(void *context, fd_error *error) {
    timeline_import *import = context;
    fd_report *report = import->report;
    fd_timeline *timeline = &import->timeline;
    FD_TRY(fd_read_timeline(timeline, import->input, error));
    if (timeline->processes.count > 2 * (size_t)MOST_RANKS) {
        return FD_FAIL(error, FD_INVALID, "%s: it is over the limit of %d ranks; export fewer",
                       import->input->name, MOST_RANKS);
    }
    for (int side = 0; side < 2; side++) {
        report->runs[side] =
            fd_report_format(report, "%s", timeline->runs[side] ? timeline->runs[side] : "");
    }
    compare_ranks(import);
    merge_origins_of_ranks(import);
    describe_blind_signatures(import);
    /* Where nothing was paired, the reason that is already given says enough. */
    if (!report->findings.count && (report->ops || !report->lacking.count)) {
        fd_add_message(
            report, &report->lacking,
            "No signature in the timeline differs, but OpGuard leaves out large tensors and calls "
            "that it did not wrap, so the runs may still differ; record both with `firstdiff "
            "record` and compare them with `firstdiff diff`.");
    }
    fd_add_message(
        report, &report->imported->unknown,
        "What happened in calls that OpGuard did not wrap, and which versions and settings the "
        "runs had: a timeline holds neither.");

    return FD_OK;
}

fd_status fd_import_timeline(fd_input_stream *input, fd_report *report, fd_import_result *result,
                             fd_error *error) {
    timeline_import import = {.input = input, .report = report, .result = result};
    const fd_status status = fd_catch_oom(import_timeline, &import, error);
    fd_arena_free(&import.timeline.scratch);
    fd_arena_free(&import.timeline.arena);
    return status;
}
