/* Compares a step of two light runs whose state differs.
 *
 * A light run has marks and collectives but no ops, so there is no dataflow to walk, and the
 * finding is the first mark that differs. Collectives only say on which rank it began. If rank 1
 * puts another gradient into an all-reduce, every rank's gradient mark differs afterwards. But rank
 * 0 had first received a result that differs, and rank 1 had first sent something that does. */
#include "analysis/boundaries/boundaries.h"
#include "base/assert.h"
#include "base/hash.h"
#include "base/occurrence.h"
#include "graph/relative_error.h"
#include "model/details.h"
#include "model/location.h"

typedef struct light_search {
    fd_arena *arena;
    const fd_options *options;
    bool forward_differs; /* in the loss or the model's output; else modules' marks do not count */
} light_search;

/* What one rank shows, in the order of run A. */
typedef struct rank_evidence {
    fd_pair first;
    const fd_value *last_agreeing;
    const fd_value
        *exchanged; /* the first input or result of a collective to differ before `first` */
} rank_evidence;

static bool is_initial(fd_role role) {
    return role == FD_INITIAL_PARAMETER || role == FD_INITIAL_OPTIMIZER_STATE;
}

static bool is_forward(fd_role role) {
    return role == FD_MODEL_INPUT || role == FD_MODULE_OUTPUT || role == FD_MODEL_OUTPUT;
}

static bool is_evidence(const light_search *search, const fd_value *value) {
    const fd_site *site = value->node->op->site;
    /* Final and saved tensors take more than a name to pair. */
    if (!fd_has_digest(value->access) || site->role == FD_FINAL_STATE || site->role == FD_SAVED) {
        return false;
    }
    if (site->kind == FD_MARK) {
        return is_forward(site->role) ? search->forward_differs
                                      : !fd_ignores_state(search->options, site);
    }
    return (site->kind == FD_LAUNCH || site->kind == FD_WAIT) &&
           value->access->layout->elements > FD_MOST_LOGGED_ELEMENTS;
}

static uint64_t place_key(const fd_value *value) {
    const fd_site *site = value->node->op->site;
    const uint64_t what = fd_mix(fd_mix(site->kind, site->role), fd_hash_string(site->name));
    const uint64_t which = fd_mix(value->position, value->access->use);
    return fd_mix(fd_mix(what, which),
                  site->kind == FD_MARK ? fd_mix(fd_hash_string(site->module), site->phase) : 0);
}

/* Pairs only places that both runs come to equally often, since an extra pass in one of them, such
 * as an evaluation, would shift the others. */
static fd_pairs pair_evidence(const light_search *search, fd_step_graph *a, fd_step_graph *b) {
    const fd_occurrences places = fd_occurrences_for(search->arena, a->value_count, b->value_count);
    for (int side = 0; side < 2; side++) {
        const fd_step_graph *graph = side ? b : a;
        for (size_t i = 0; i < graph->value_count; i++) {
            const fd_value *value = &graph->values[i];
            places.keys[side][i] = is_evidence(search, value) ? place_key(value) : 0;
        }
    }
    fd_pair_by_occurrence(&places, a->value_count, b->value_count, true);
    fd_pairs pairs = {0};
    for (size_t i = 0; i < a->value_count; i++) {
        if (places.matches[i] != FD_NO_MATCH) {
            FD_PUSH(search->arena, pairs,
                    (fd_pair){{&a->values[i], &b->values[places.matches[i]]}});
        }
    }
    return pairs;
}

/* `state` is a pair of the rank that is known to differ, and is the answer if no earlier mark does.
 */
static rank_evidence examine_rank(const light_search *search, const fd_pair *state) {
    const fd_pairs pairs =
        pair_evidence(search, state->sides[0]->node->graph, state->sides[1]->node->graph);
    rank_evidence evidence = {0};
    for (size_t i = 0; i < pairs.count; i++) {
        const fd_pair *pair = &pairs.items[i];
        const fd_site *site = pair->sides[0]->node->op->site;
        const bool differs = fd_values_differ(pair->sides[0]->access, pair->sides[1]->access);
        /* Initial state is marked late, just before the optimizer's step, but was there first. */
        if (differs && is_initial(site->role)) {
            return (rank_evidence){.first = *pair};
        }
        if (evidence.first.sides[0] || is_initial(site->role)) {
            continue;
        }
        if (site->kind != FD_MARK) {
            /* Buffers of other sizes, as when gradients are bucketed otherwise, cannot be compared.
             */
            const bool is_alike = pair->sides[0]->access->layout->type_key ==
                                  pair->sides[1]->access->layout->type_key;
            evidence.exchanged =
                !evidence.exchanged && differs && is_alike ? pair->sides[0] : evidence.exchanged;
        } else if (differs) {
            evidence.first = *pair;
        } else {
            evidence.last_agreeing = pair->sides[0];
        }
    }
    return evidence.first.sides[0] ? evidence : (rank_evidence){.first = *state};
}

static bool has_received(const rank_evidence *evidence) {
    return evidence->exchanged && fd_kind_of(evidence->exchanged->node) == FD_WAIT;
}

static size_t earliest_index(const rank_evidence *evidence) {
    const fd_value *value = evidence->exchanged ? evidence->exchanged : evidence->first.sides[0];
    return is_initial(value->node->op->site->role) ? 0 : fd_index_of(value->node);
}

static bool is_earlier(const rank_evidence *a, const rank_evidence *b) {
    return has_received(a) != has_received(b) ? has_received(b)
                                              : earliest_index(a) < earliest_index(b);
}

static fd_light_mark copy_mark(fd_report *report, const fd_value *value) {
    const fd_site *site = value->node->op->site;
    return (fd_light_mark){{site->role, fd_report_format(report, "%s", site->module),
                            fd_report_format(report, "%s", site->name)},
                           fd_op_title(report, value->node)};
}

static fd_finding light_finding(fd_report *report, const rank_evidence *evidence) {
    fd_value *const *sides = evidence->first.sides;
    FD_ASSERT(sides[0] && sides[1]);
    fd_finding finding = fd_new_finding(report, FD_LIGHT_FIRST_MARK, sides[0]->node);
    fd_boundary_details *details = FD_NEW(&report->arena, fd_boundary_details, 1);
    finding.details.boundary = details;
    finding.relative_error = fd_relative_error(sides[0]->access, sides[1]->access);
    finding.error_is_exact =
        sides[0]->access->evidence == FD_BYTES && sides[1]->access->evidence == FD_BYTES;
    for (int side = 0; side < 2; side++) {
        finding.ranks[side] = finding.rank;
        finding.locations[side] = fd_location_of(report, sides[side]->node);
        details->light.tensors[side] = fd_summarize_tensor(report, sides[side]);
    }
    finding.shows_not_finite = fd_shows_not_finite(details->light.tensors);
    details->light.first = copy_mark(report, sides[0]);
    if (evidence->last_agreeing) {
        details->light.last_agreeing = copy_mark(report, evidence->last_agreeing);
    }
    /* Ranks that have received nothing wrong sort first, so if this one has, all have. */
    if (has_received(evidence)) {
        details->light.all_ranks_received = true;
        finding.confidence = FD_LOW;
    }
    if (evidence->exchanged) {
        const fd_remark label = {.type = has_received(evidence) ? FD_LABEL_LIGHT_RESULT
                                                                : FD_LABEL_LIGHT_CONTRIBUTION};
        fd_add_related(report, &finding, label, evidence->exchanged->node);
    }
    fd_advise_recording(report, &finding);
    return finding;
}

void fd_outline_step(fd_analysis *analysis, const fd_pairs *differing) {
    fd_report *report = analysis->report;
    if (!differing->count || report->findings.count) {
        return;
    }
    light_search search = {.arena = &analysis->scratch, .options = analysis->options};
    for (size_t i = 0; i < differing->count; i++) {
        const fd_role role = differing->items[i].sides[0]->node->op->site->role;
        search.forward_differs |= role == FD_LOSS || role == FD_MODEL_OUTPUT;
    }
    rank_evidence earliest = {0};
    uint64_t born_on = 0;
    for (size_t i = 0; i < differing->count; i++) {
        const fd_step_graph *graph = differing->items[i].sides[0]->node->graph;
        if (i == 0 || graph != differing->items[i - 1].sides[0]->node->graph) {
            const rank_evidence evidence = examine_rank(&search, &differing->items[i]);
            born_on += !has_received(&evidence);
            earliest = i == 0 || is_earlier(&evidence, &earliest) ? evidence : earliest;
        }
    }
    fd_finding finding = light_finding(report, &earliest);
    finding.repeats = born_on ? born_on - 1 : 0;
    FD_PUSH(&report->arena, report->findings, finding);
}
