/* Where one rank's two runs part, once their ops are paired. The first pair that differs is an
 * origin, which call.c diagnoses. A timeline then adds two things that a packet lacks:
 *
 * - If an input differs, the earlier ops may show who produced it. There is no dataflow, so the
 *   producer is the latest op that gave that very signature. If it is unpaired, as a `dropout` that
 *   only one run calls, the cause is the code path.
 * - If the inputs agree, a scalar argument may differ.
 *
 * Later differences count as repeats of the first, unless it cannot explain them. */
#include "base/assert.h"
#include "import/provenance.h"
#include "import/timeline.h"
#include "model/location.h"
#include "trace/op_classes.h"

enum { MOST_ORIGINS = 8 }; /* on one rank; further ones count as repeats of the first */

/* Fresh memory differs from launch to launch. If that matters, an op that reads it differs too. */
static bool allocates(const fd_call_site *site) { return fd_op_is(site->name, FD_CALL_ALLOCATES); }

static bool shows_a_value(const fd_timeline *timeline, const fd_timeline_op *op) {
    fd_tensor_cursor cursor = fd_tensors_of(timeline, op);
    for (fd_signature tensor; fd_next_tensor(&cursor, &tensor);) {
        if (!fd_is_blind(&tensor)) {
            return true;
        }
    }
    return false;
}

static void count_unpaired(fd_rank_comparison *comparison, int side) {
    const fd_timeline_process *process = comparison->processes[side];
    for (const fd_timeline_op *op = process->ops.items;
         op < process->ops.items + process->ops.count; op++) {
        if (op->partner == FD_NO_PARTNER) {
            comparison->first_unpaired[side] =
                comparison->unpaired[side]++ ? comparison->first_unpaired[side] : op;
            comparison->unchecked[side]++;
        } else if (comparison->unchecked[side] && shows_a_value(comparison->timeline, op)) {
            comparison->unchecked[side] = 0;
        }
    }
}

fd_rank_comparison fd_compare_timeline_rank(const fd_timeline *timeline,
                                            fd_timeline_process *const processes[2]) {
    fd_rank_comparison comparison = {.timeline = timeline,
                                     .processes = {processes[0], processes[1]}};
    uint32_t earliest_partner = FD_NO_PARTNER;
    for (size_t i = processes[0]->ops.count; i-- > 0;) {
        const fd_timeline_op *op = &processes[0]->ops.items[i];
        const fd_timeline_op *partner = fd_partner_in_b(&comparison, op);
        if (!partner) {
            continue;
        }
        FD_ASSERT(partner->partner == i);
        comparison.paired++;
        if (op->partner > earliest_partner) {
            comparison.first_moved = op;
        } else {
            earliest_partner = op->partner;
        }
        fd_agreement io[2];
        fd_compare_ops(timeline, op, partner, io);
        if ((io[0] >= FD_OTHER_VALUE || io[1] >= FD_OTHER_VALUE) &&
            !allocates(fd_site_of_op(timeline, op))) {
            comparison.differing++;
            comparison.first_difference = op;
        } else if (op->scalars != partner->scalars) {
            comparison.first_other_scalars = op;
        }
    }
    count_unpaired(&comparison, 0);
    count_unpaired(&comparison, 1);
    return comparison;
}

/* Whether the op gives this value, and does not merely hand it on. */
static bool produces(const fd_timeline *timeline, const fd_timeline_op *op,
                     const fd_signature *value) {
    fd_tensor_cursor cursor = fd_tensors_of(timeline, op);
    for (fd_signature tensor; fd_next_tensor(&cursor, &tensor);) {
        if (fd_compare_signatures(&tensor, value) <= FD_SAME_SIGNATURE) {
            return cursor.is_output &&
                   !fd_op_is(fd_site_of_op(timeline, op)->name, FD_CALL_KEEPS_VALUES);
        }
    }
    return false;
}

static const fd_timeline_op *producer_of(const fd_rank_comparison *comparison, int side,
                                         const fd_timeline_op *reader, const fd_signature *value) {
    for (const fd_timeline_op *op = reader; op > comparison->processes[side]->ops.items;) {
        if (produces(comparison->timeline, --op, value)) {
            return op;
        }
    }
    return NULL;
}

static const fd_location *location_of(fd_report *report, const fd_rank_comparison *comparison,
                                      int side, const fd_timeline_op *op) {
    return op ? fd_location_of_op(report, comparison->timeline, comparison->processes[side], op)
              : NULL;
}

static void set_locations(fd_finding *finding, const fd_location *a, const fd_location *b) {
    FD_ASSERT(a || b);
    finding->locations[0] = a;
    finding->locations[1] = b;
    finding->step = (a ? a : b)->step;
    finding->phase = (a ? a : b)->phase;
}

/* Replaces what the call's own signatures said by what the rest of the timeline shows. */
static void change_type(fd_finding *finding, fd_finding_type type) {
    finding->type = type;
    finding->cause = fd_cause_of(type);
    finding->confidence = FD_MEDIUM;
}

/* Moves the finding from the reader to the unpaired producers, of which one may be NULL. */
static void blame_code_path(fd_report *report, const fd_rank_comparison *comparison,
                            const fd_timeline_op *const producers[2], fd_timeline_origin *origin) {
    fd_finding *finding = &origin->finding;
    origin->details->reader = fd_numbered_op_of(report, comparison->timeline, origin->op);
    FD_PUSH(&report->arena, finding->related,
            (fd_related){{.type = FD_LABEL_IMPORTED_READER}, finding->locations[0]});
    set_locations(finding, location_of(report, comparison, 0, producers[0]),
                  location_of(report, comparison, 1, producers[1]));
    change_type(finding, FD_IMPORTED_UNPAIRED_PRODUCER);
}

/* Looks for what made each run's value of the first input that differs. */
static void follow_input(fd_report *report, const fd_rank_comparison *comparison,
                         const fd_imported_call calls[2], fd_timeline_origin *origin) {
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
    const fd_timeline_op *const readers[] = {origin->op, fd_partner_in_b(comparison, origin->op)};
    const fd_timeline_op *producers[2];
    const fd_timeline_op *one_sided[2];
    for (int side = 0; side < 2; side++) {
        producers[side] =
            producer_of(comparison, side, readers[side], &calls[side].inputs.items[slot]);
        one_sided[side] =
            producers[side] && producers[side]->partner == FD_NO_PARTNER ? producers[side] : NULL;
    }
    if (one_sided[0] || one_sided[1]) {
        blame_code_path(report, comparison, one_sided, origin);
    } else if (!producers[0] != !producers[1]) {
        const int side = producers[1] != NULL;
        origin->details->producer =
            fd_numbered_op_of(report, comparison->timeline, producers[side]);
        fd_add_note(report, &origin->finding,
                    (fd_remark){.type = FD_NOTE_VALUE_REPLACED, .side = side});
    }
}

/* Texts are stored once, so equal scalars are one pointer. */
static void compare_scalars(fd_report *report, const fd_rank_comparison *comparison,
                            fd_timeline_origin *origin) {
    const char *const *texts = comparison->timeline->texts.items;
    const char *a = texts[origin->op->scalars];
    const char *b = texts[fd_partner_in_b(comparison, origin->op)->scalars];
    if (a == b) {
        return;
    }
    change_type(&origin->finding, FD_IMPORTED_OTHER_SCALARS);
    origin->finding.notes.count = 0;
    origin->finding.shows_not_finite |= fd_mentions_not_finite(a) || fd_mentions_not_finite(b);
    origin->details->scalars[0] = fd_report_format(report, "%s", a);
    origin->details->scalars[1] = fd_report_format(report, "%s", b);
}

static fd_provenance provenance_in_source(fd_report *report, const fd_timeline *timeline,
                                          const fd_timeline_origin *origin) {
    const fd_embedded_source *source = fd_source_of_op(timeline, origin->op);
    const uint32_t line = fd_site_of_op(timeline, origin->op)->line;
    fd_code code = {.arena = &report->arena};
    return fd_source_has_line(source, line) && fd_read_code(&code, &source->original, line)
               ? fd_trace_value(&code, origin->observation.op, origin->observation.is_input).role
               : FD_PROVENANCE_UNKNOWN;
}

static fd_provenance provenance_of(fd_report *report, const fd_rank_comparison *comparison,
                                   const fd_timeline_origin *origin) {
    const fd_timeline_op *op = origin->op;
    if (origin->finding.cause != FD_CAUSE_UPSTREAM) {
        return FD_LOCAL;
    }
    const bool follows_collective =
        op > comparison->processes[0]->ops.items &&
        fd_op_is(fd_site_of_op(comparison->timeline, op - 1)->name, FD_CALL_COLLECTIVE);
    return follows_collective || fd_op_is(origin->observation.op, FD_CALL_COLLECTIVE)
               ? FD_RECEIVED
               : provenance_in_source(report, comparison->timeline, origin);
}

/* The op's own line in each run, and then the user's line above it if its source is there. */
static void add_cites(fd_report *report, const fd_timeline *timeline,
                      const fd_timeline_op *const ops[2], fd_timeline_origin *origin) {
    fd_strings *cites = &origin->observation.cites;
    for (int side = 0; side < 2; side++) {
        const fd_call_site *site = fd_site_of_op(timeline, ops[side]);
        FD_PUSH(&report->arena, *cites,
                fd_cite_line(report, timeline->runs[side], site->file, site->line));
    }
    for (int side = 0; side < 2; side++) {
        const fd_line *user = origin->finding.locations[side]->user;
        if (user && *user->text) {
            fd_add_once(&report->arena, cites,
                        fd_cite_line(report, timeline->runs[side], user->file, user->line));
        }
    }
}

static fd_timeline_origin origin_at(fd_report *report, const fd_rank_comparison *comparison,
                                    const fd_timeline_op *op) {
    const fd_timeline_op *const ops[] = {op, fd_partner_in_b(comparison, op)};
    fd_imported_call calls[2];
    for (int side = 0; side < 2; side++) {
        calls[side] =
            fd_call_of_op(report, comparison->timeline, comparison->processes[side], ops[side]);
    }
    fd_timeline_origin origin = {.op = op, .is_first = op == comparison->first_difference};
    fd_observe_calls(report, calls, &origin.observation);
    origin.finding = fd_diagnose_calls(report, calls, &origin.observation);
    origin.details =
        fd_copy(&report->arena, origin.finding.details.imported, sizeof *origin.details);
    origin.finding.details.imported = origin.details;
    set_locations(&origin.finding, location_of(report, comparison, 0, ops[0]),
                  location_of(report, comparison, 1, ops[1]));
    add_cites(report, comparison->timeline, ops, &origin);
    if (fd_compare_lists(&calls[0].inputs, &calls[1].inputs) >= FD_OTHER_VALUE) {
        follow_input(report, comparison, calls, &origin);
    } else {
        compare_scalars(report, comparison, &origin);
    }
    origin.observation.role = provenance_of(report, comparison, &origin);
    return origin;
}

/* Whether a later op is an origin of its own: its output differs though all that it can read is
 * recorded and agrees. A user's function, a method, or an argument that is an object ("<") or a
 * dict ("{") may carry the first difference in unseen. */
static bool is_unexplained(const fd_rank_comparison *comparison, const fd_timeline_op *op) {
    const fd_timeline_op *partner = fd_partner_in_b(comparison, op);
    const fd_call_site *site = fd_site_of_op(comparison->timeline, op);
    if (!partner || op->scalars != partner->scalars || !site->is_pytorch || site->hides_receiver ||
        !fd_tensors_of(comparison->timeline, op).left[0] ||
        strpbrk(comparison->timeline->texts.items[op->scalars], "{<")) {
        return false;
    }
    fd_agreement io[2];
    fd_compare_ops(comparison->timeline, op, partner, io);
    return io[0] <= FD_SAME_SIGNATURE && io[1] == FD_OTHER_VALUE && !allocates(site) &&
           !fd_op_is(site->name, FD_CALL_COLLECTIVE);
}

void fd_find_timeline_origins(fd_report *report, const fd_rank_comparison *comparison,
                              fd_timeline_origins *origins) {
    FD_ASSERT(comparison->first_difference && comparison->differing > 0);
    const size_t start = origins->count;
    FD_PUSH(&report->arena, *origins, origin_at(report, comparison, comparison->first_difference));
    const fd_timeline_op *end =
        comparison->processes[0]->ops.items + comparison->processes[0]->ops.count;
    uint64_t consequences = comparison->differing - 1;
    for (const fd_timeline_op *op = comparison->first_difference + 1; op < end; op++) {
        if (!is_unexplained(comparison, op)) {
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
            FD_PUSH(&report->arena, *origins, origin_at(report, comparison, op));
            consequences--;
        }
    }
    origins->items[start].finding.repeats += consequences;
}
