/* Takes a timeline rank by rank, joins the ranks' origins into findings, and says what the evidence
 * does and does not show. */
#include "import/timeline.h"

#include <inttypes.h>
#include <stdlib.h>

#include "catalogue/catalogue.h"
#include "import/sightings.h"
#include "import/timeline_calls.h"
#include "import/timeline_origins.h"
#include "model/location.h"

enum { MOST_RANKS = 4096, MOST_RANKS_TOLD = 8 };

typedef struct inquiry {
    fd_timeline timeline;
    fd_input_stream *input;
    const fd_options *options;
    fd_report *report;
    fd_lane_origins origins;
    size_t ranks_seen;
    bool has_early_unpaired; /* an op of one run alone comes before a difference */
    bool is_reordered;
} inquiry;

/* Ranks tend to say the same, so only the first few are quoted. */
static void tell_of_rank(inquiry *asked, fd_strings *list, int64_t rank, const char *sentence) {
    if (asked->ranks_seen <= MOST_RANKS_TOLD || list->count == 0) {
        fd_add_message(asked->report, list, "On rank %" PRId64 ", %s.", rank, sentence);
    }
}

static void tell_unpaired(inquiry *asked, const fd_lane_survey *survey, int side) {
    fd_report *report = asked->report;
    const fd_timed_op *first = survey->first_unpaired[side];
    const fd_timed_op *difference = survey->first_difference;
    if (!first) {
        return;
    }
    const char *sentence = fd_report_format(
        report, "%" PRIu64 " op%s only in %s, from its %s on", survey->unpaired[side],
        survey->unpaired[side] > 1 ? "s run" : " runs", asked->timeline.runs[side],
        fd_title_of_op(report, &asked->timeline, first));
    fd_strings *list = &report->imported->observed;
    if (difference) {
        asked->has_early_unpaired |=
            first < (side ? fd_partner_in_b(survey, difference) : difference);
    } else if (survey->unchecked[side]) {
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
    tell_of_rank(asked, list, survey->lanes[0]->rank, sentence);
}

static void tell_survey(inquiry *asked, const fd_lane_survey *survey) {
    fd_report *report = asked->report;
    const fd_timeline *timeline = &asked->timeline;
    const int64_t rank = survey->lanes[0]->rank;
    fd_strings *observed = &report->imported->observed;
    const char *differences = "none differs";
    if (survey->first_difference) {
        differences = fd_report_format(report, "%" PRIu64 " differ%s, first %s", survey->differing,
                                       survey->differing > 1 ? "" : "s",
                                       fd_title_of_op(report, timeline, survey->first_difference));
    }
    tell_of_rank(
        asked, observed, rank,
        fd_report_format(report, "%" PRIu64 " ops are paired and %s", survey->paired, differences));
    if (survey->first_moved) {
        asked->is_reordered = true;
        tell_of_rank(asked, observed, rank,
                     fd_report_format(report, "the runs are in another order from %s on",
                                      fd_title_of_op(report, timeline, survey->first_moved)));
    }
    const fd_timed_op *other = survey->first_other_scalars;
    if (other && (!survey->first_difference || other < survey->first_difference)) {
        tell_of_rank(
            asked, &report->warnings, rank,
            fd_report_format(report, "%s is given (%s) against (%s), though no signature shows it",
                             fd_title_of_op(report, timeline, other),
                             timeline->texts.items[other->scalars],
                             timeline->texts.items[fd_partner_in_b(survey, other)->scalars]));
    }
    tell_unpaired(asked, survey, 0);
    tell_unpaired(asked, survey, 1);
}

static void compare_rank(inquiry *asked, fd_lane *const lanes[2]) {
    fd_report *report = asked->report;
    fd_pair_lanes(&asked->timeline, lanes);
    const fd_lane_survey survey = fd_survey_lanes(&asked->timeline, lanes);
    report->ranks++;
    report->ops += survey.paired;
    tell_survey(asked, &survey);
    if (survey.first_difference) {
        const size_t first = asked->origins.count;
        fd_find_lane_origins(report, &survey, &asked->origins);
        FD_PUSH(&report->arena, report->imported->observations, asked->origins.items[first].seen);
    }
}

static void compare_ranks(inquiry *asked) {
    const fd_timeline *timeline = &asked->timeline;
    for (size_t i = 0; i < timeline->lanes.count; i++) {
        fd_lane *const *lanes = &timeline->lanes.items[i];
        asked->ranks_seen++;
        if (i + 1 < timeline->lanes.count && lanes[0]->rank == lanes[1]->rank) {
            compare_rank(asked, lanes);
            i++;
        } else {
            tell_of_rank(
                asked, &asked->report->lacking, lanes[0]->rank,
                fd_report_format(asked->report,
                                 "the timeline holds ops of %s alone; export it with both runs",
                                 timeline->runs[lanes[0]->side]));
        }
    }
}

static bool may_be_the_source(const fd_lane_origin *origin) {
    return origin->is_first && origin->seen.role != FD_RECEIVED;
}

/* Ranks count their ops alike, so the counter is the best clock that they share. */
static int by_age(const void *left, const void *right) {
    const fd_lane_origin *a = left;
    const fd_lane_origin *b = right;
    if (may_be_the_source(a) != may_be_the_source(b)) {
        return may_be_the_source(a) ? -1 : 1;
    }
    if (a->op->counter != b->op->counter) {
        return a->op->counter < b->op->counter ? -1 : 1;
    }
    return (a->seen.rank > b->seen.rank) - (a->seen.rank < b->seen.rank);
}

/* A difference that came from nowhere that we see may have come from another rank's. */
static bool follows_from(const fd_lane_origin *origin, const fd_lane_origin *earlier) {
    if (origin->op->site == earlier->op->site && origin->finding.cause == earlier->finding.cause) {
        return true;
    }
    return origin->finding.cause == FD_CAUSE_UPSTREAM && earlier->is_first &&
           earlier->op->counter <= origin->op->counter;
}

static void join_ranks(inquiry *asked) {
    fd_report *report = asked->report;
    fd_lane_origin *origins = asked->origins.items;
    if (asked->origins.count) {
        qsort(origins, asked->origins.count, sizeof *origins, by_age);
    }
    size_t kept = 0;
    for (size_t i = 0; i < asked->origins.count; i++) {
        size_t known = 0;
        while (known < kept && !follows_from(&origins[i], &origins[known])) {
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
            origins[0].seen.rank);
    }
}

static void tell_blindness(inquiry *asked) {
    fd_report *report = asked->report;
    const fd_timeline *timeline = &asked->timeline;
    if (!timeline->tensors) {
        fd_add_message(report, &report->lacking, "No op in the timeline has a tensor to compare.");
    }
    if (!timeline->blind_tensors) {
        return;
    }
    const bool is_mostly_blind = timeline->blind_tensors > timeline->tensors / 2;
    fd_add_message(
        report, is_mostly_blind && !report->findings.count ? &report->lacking : &report->warnings,
        "%" PRIu64 " of %" PRIu64 " signatures (%.0f%%) are 0 or absent. XOR cancels repeated "
        "values, so the signatures are blind there: they are no evidence of equality.",
        timeline->zero_tensors, timeline->tensors,
        100.0 * (double)timeline->zero_tensors / (double)timeline->tensors);
}

static void add_hypotheses(const inquiry *asked) {
    fd_report *report = asked->report;
    if (asked->is_reordered && report->findings.count &&
        report->findings.items[0].cause == FD_CAUSE_UPSTREAM) {
        const fd_hypothesis order = {
            .summary = "Unproven: the runs schedule their work differently, and the result depends "
                       "on the order, as it does in a race or a regrouped sum.",
            .test = "Rerun both with the same bucket and overlap settings, and with "
                    "CUDA_LAUNCH_BLOCKING=1: the difference goes if this is it.",
            .source = "",
            .workaround = ""};
        FD_PUSH(&report->arena, report->hypotheses, order);
    }
    fd_add_general_hypotheses(report, asked->has_early_unpaired);
}

static fd_status explain(void *context, fd_error *error) {
    inquiry *asked = context;
    fd_report *report = asked->report;
    fd_timeline *timeline = &asked->timeline;
    FD_TRY(fd_read_timeline(timeline, asked->input, error));
    if (timeline->lanes.count > 2 * (size_t)MOST_RANKS) {
        return FD_FAIL(error, FD_INVALID, "%s: it is over the limit of %d ranks; export fewer",
                       asked->input->name, MOST_RANKS);
    }
    for (int side = 0; side < 2; side++) {
        report->runs[side] =
            fd_report_format(report, "%s", timeline->runs[side] ? timeline->runs[side] : "");
    }
    compare_ranks(asked);
    join_ranks(asked);
    tell_blindness(asked);
    fd_add_message(
        report, &report->imported->unknown,
        "What happened in calls that OpGuard did not wrap, and which versions and settings the "
        "runs had: a timeline holds neither.");
    FD_TRY(fd_consult_catalogue(report, asked->options, &(fd_clues){0}, error));
    add_hypotheses(asked);
    return FD_OK;
}

fd_status fd_explain_timeline(fd_input_stream *input, const fd_options *options, fd_report *report,
                              fd_error *error) {
    inquiry asked = {.input = input, .options = options, .report = report};
    const fd_status status = fd_catch_oom(explain, &asked, error);
    fd_arena_free(&asked.timeline.scratch);
    fd_arena_free(&asked.timeline.arena);
    return status;
}
