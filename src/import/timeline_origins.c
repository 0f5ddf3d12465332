/* A timeline has no dataflow, only values. So a rank's first difference is judged by the call's own
 * signatures, and followed back only where an earlier op made the very value that differs. */
#include "import/timeline_origins.h"

#include <inttypes.h>

#include "import/timeline_calls.h"
#include "model/location.h"
#include "trace/op_classes.h"

enum { MOST_ORIGINS = 8 };

/* Fresh memory differs from launch to launch. If that matters, an op that reads it differs too. */
static bool allocates(const fd_call_site *site) { return fd_op_is(site->name, FD_CALL_ALLOCATES); }

static bool shows_a_value(const fd_timeline *timeline, const fd_timed_op *op) {
    fd_tensor_cursor cursor = fd_tensors_of(timeline, op);
    for (fd_signature tensor; fd_next_tensor(&cursor, &tensor);) {
        if (!fd_is_blind(&tensor)) {
            return true;
        }
    }
    return false;
}

static void count_unpaired(fd_lane_survey *survey, int side) {
    const fd_lane *lane = survey->lanes[side];
    for (const fd_timed_op *op = lane->ops.items; op < lane->ops.items + lane->ops.count; op++) {
        if (op->partner == FD_NO_PARTNER) {
            survey->first_unpaired[side] =
                survey->unpaired[side]++ ? survey->first_unpaired[side] : op;
            survey->unchecked[side]++;
        } else if (survey->unchecked[side] && shows_a_value(survey->timeline, op)) {
            survey->unchecked[side] = 0;
        }
    }
}

fd_lane_survey fd_survey_lanes(const fd_timeline *timeline, fd_lane *const lanes[2]) {
    fd_lane_survey survey = {.timeline = timeline, .lanes = {lanes[0], lanes[1]}};
    uint32_t earliest_partner = FD_NO_PARTNER;
    for (size_t i = lanes[0]->ops.count; i-- > 0;) {
        const fd_timed_op *op = &lanes[0]->ops.items[i];
        const fd_timed_op *partner = fd_partner_in_b(&survey, op);
        if (!partner) {
            continue;
        }
        survey.paired++;
        if (op->partner > earliest_partner) {
            survey.first_moved = op;
        } else {
            earliest_partner = op->partner;
        }
        fd_likeness io[2];
        fd_compare_ops(timeline, op, partner, io);
        if ((io[0] >= FD_OTHER_VALUE || io[1] >= FD_OTHER_VALUE) &&
            !allocates(fd_site_of_op(timeline, op))) {
            survey.differing++;
            survey.first_difference = op;
        } else if (op->scalars != partner->scalars) {
            survey.first_other_scalars = op;
        }
    }
    count_unpaired(&survey, 0);
    count_unpaired(&survey, 1);
    return survey;
}

/* Whether the op gives this value, and does not merely hand it on. */
static bool makes(const fd_timeline *timeline, const fd_timed_op *op, const fd_signature *value) {
    fd_tensor_cursor cursor = fd_tensors_of(timeline, op);
    for (fd_signature tensor; fd_next_tensor(&cursor, &tensor);) {
        if (fd_compare_signatures(&tensor, value) <= FD_SAME_SIGNATURE) {
            return cursor.is_output &&
                   !fd_op_is(fd_site_of_op(timeline, op)->name, FD_CALL_KEEPS_VALUES);
        }
    }
    return false;
}

static const fd_timed_op *maker_of(const fd_lane_survey *survey, int side,
                                   const fd_timed_op *reader, const fd_signature *value) {
    for (const fd_timed_op *op = reader; op > survey->lanes[side]->ops.items;) {
        if (makes(survey->timeline, --op, value)) {
            return op;
        }
    }
    return NULL;
}

static const fd_location *location_of(fd_report *report, const fd_lane_survey *survey, int side,
                                      const fd_timed_op *op) {
    return op ? fd_location_of_op(report, survey->timeline, survey->lanes[side], op) : NULL;
}

static void place(fd_finding *finding, const fd_location *a, const fd_location *b) {
    finding->locations[0] = a;
    finding->locations[1] = b;
    finding->step = (a ? a : b)->step;
    finding->phase = (a ? a : b)->phase;
}

static void blame_code_path(fd_report *report, const fd_lane_survey *survey,
                            const fd_timed_op *const makers[2], fd_lane_origin *origin) {
    fd_finding *finding = &origin->finding;
    const fd_timeline *timeline = survey->timeline;
    const char *reader = fd_title_of_op(report, timeline, origin->op);
    FD_PUSH(&report->arena, finding->related,
            (fd_related){fd_quoted_remark("read"), finding->locations[0]});
    place(finding, location_of(report, survey, 0, makers[0]),
          location_of(report, survey, 1, makers[1]));
    if (makers[0] && makers[1]) {
        finding->text.summary = fd_report_format(
            report, "%s makes a value through %s and %s through %s", timeline->runs[0],
            finding->locations[0]->op, timeline->runs[1], finding->locations[1]->op);
    } else {
        const int side = makers[1] != NULL;
        finding->text.summary = fd_report_format(
            report, "%s runs only in %s", finding->locations[side]->op, timeline->runs[side]);
    }
    finding->text.summary =
        fd_report_format(report, "%s, and %s reads the result, which differs (%s).",
                         finding->text.summary, reader, origin->seen.contrast);
    finding->cause = FD_CAUSE_CODE_PATH;
    finding->confidence = FD_MEDIUM;
    finding->text.next = "Find the flag, version or branch that selects this code in each run.";
}

/* Looks for what made each run's value of the first input that differs. */
static void follow_input(fd_report *report, const fd_lane_survey *survey,
                         const fd_seen_call calls[2], fd_lane_origin *origin) {
    const fd_signatures *a = &calls[0].inputs;
    const fd_signatures *b = &calls[1].inputs;
    size_t slot = 0;
    while (slot < a->count && a->count == b->count &&
           fd_compare_signatures(&a->items[slot], &b->items[slot]) < FD_OTHER_VALUE) {
        slot++;
    }
    if (slot == a->count || a->count != b->count) {
        return;
    }
    const fd_timed_op *const readers[] = {origin->op, fd_partner_in_b(survey, origin->op)};
    const fd_timed_op *makers[2];
    const fd_timed_op *one_sided[2];
    for (int side = 0; side < 2; side++) {
        makers[side] = maker_of(survey, side, readers[side], &calls[side].inputs.items[slot]);
        one_sided[side] =
            makers[side] && makers[side]->partner == FD_NO_PARTNER ? makers[side] : NULL;
    }
    if (one_sided[0] || one_sided[1]) {
        blame_code_path(report, survey, one_sided, origin);
    } else if (!makers[0] != !makers[1]) {
        const int side = makers[1] != NULL;
        fd_add_quoted_note(
            report, &origin->finding,
            "Both runs had %s's value at its %s, so in %s it was changed or replaced after "
            "that, by something that the timeline does not hold.",
            survey->timeline->runs[side], fd_title_of_op(report, survey->timeline, makers[side]),
            survey->timeline->runs[1 - side]);
    }
}

/* A packet has no scalar arguments, but a timeline does. */
static void weigh_scalars(fd_report *report, const fd_lane_survey *survey, fd_lane_origin *origin) {
    const char *const *texts = survey->timeline->texts.items;
    const char *a = texts[origin->op->scalars];
    const char *b = texts[fd_partner_in_b(survey, origin->op)->scalars];
    if (a == b) {
        return;
    }
    origin->finding.cause = FD_CAUSE_ARGUMENT;
    origin->finding.confidence = FD_MEDIUM;
    origin->finding.notes.count = 0;
    origin->finding.text.summary =
        fd_report_format(report, "%s is given (%s) against (%s), and %s differs (%s).",
                         origin->seen.op, a, b, origin->seen.tensor, origin->seen.contrast);
    origin->finding.text.next = "Find where each run takes this argument from.";
}

static fd_provenance role_of(const fd_lane_survey *survey, const fd_lane_origin *origin) {
    const fd_timed_op *op = origin->op;
    if (origin->finding.cause != FD_CAUSE_UPSTREAM) {
        return FD_LOCAL;
    }
    const bool follows_collective =
        op > survey->lanes[0]->ops.items &&
        fd_op_is(fd_site_of_op(survey->timeline, op - 1)->name, FD_CALL_COLLECTIVE);
    return follows_collective || fd_op_is(origin->seen.op, FD_CALL_COLLECTIVE)
               ? FD_RECEIVED
               : FD_PROVENANCE_UNKNOWN;
}

static fd_lane_origin origin_at(fd_report *report, const fd_lane_survey *survey,
                                const fd_timed_op *op) {
    const fd_timed_op *const ops[] = {op, fd_partner_in_b(survey, op)};
    fd_seen_call calls[2];
    for (int side = 0; side < 2; side++) {
        calls[side] = fd_call_of_op(report, survey->timeline, survey->lanes[side], ops[side]);
    }
    fd_lane_origin origin = {.op = op, .is_first = op == survey->first_difference};
    fd_observe_calls(report, calls, &origin.seen);
    origin.finding = fd_judge_calls(report, calls, &origin.seen);
    place(&origin.finding, location_of(report, survey, 0, ops[0]),
          location_of(report, survey, 1, ops[1]));
    if (fd_compare_lists(&calls[0].inputs, &calls[1].inputs) >= FD_OTHER_VALUE) {
        follow_input(report, survey, calls, &origin);
    } else {
        weigh_scalars(report, survey, &origin);
    }
    origin.seen.role = role_of(survey, &origin);
    for (int side = 0; side < 2; side++) {
        FD_PUSH(&report->arena, origin.seen.cites,
                fd_cite_op(report, survey->timeline, survey->lanes[side], ops[side]));
    }
    return origin;
}

/* After the first difference, an op that might read anything unseen could be a consequence. */
static bool is_unexplained(const fd_lane_survey *survey, const fd_timed_op *op) {
    const fd_timed_op *partner = fd_partner_in_b(survey, op);
    const fd_call_site *site = fd_site_of_op(survey->timeline, op);
    if (!partner || op->scalars != partner->scalars || !site->is_pytorch || site->hides_receiver ||
        !fd_tensors_of(survey->timeline, op).left[0] ||
        strpbrk(survey->timeline->texts.items[op->scalars], "{<")) {
        return false;
    }
    fd_likeness io[2];
    fd_compare_ops(survey->timeline, op, partner, io);
    return io[0] <= FD_SAME_SIGNATURE && io[1] == FD_OTHER_VALUE && !allocates(site) &&
           !fd_op_is(site->name, FD_CALL_COLLECTIVE);
}

void fd_find_lane_origins(fd_report *report, const fd_lane_survey *survey,
                          fd_lane_origins *origins) {
    const size_t start = origins->count;
    FD_PUSH(&report->arena, *origins, origin_at(report, survey, survey->first_difference));
    const fd_timed_op *end = survey->lanes[0]->ops.items + survey->lanes[0]->ops.count;
    uint64_t consequences = survey->differing - 1;
    for (const fd_timed_op *op = survey->first_difference + 1; op < end; op++) {
        if (!is_unexplained(survey, op)) {
            continue;
        }
        size_t known = start;
        while (known < origins->count && origins->items[known].op->site != op->site) {
            known++;
        }
        if (known < origins->count) {
            origins->items[known].finding.repeats++;
            consequences--;
        } else if (known - start < MOST_ORIGINS) {
            FD_PUSH(&report->arena, *origins, origin_at(report, survey, op));
            consequences--;
        }
    }
    origins->items[start].finding.repeats += consequences;
}
