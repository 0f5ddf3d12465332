/* A light run has no dataflow to walk, so the finding is the first mark that differs. Collectives
 * only say on which rank: one that had already received something else is not where it began. */
#include <inttypes.h>

#include "analysis/boundaries/levels.h"
#include "base/hash.h"
#include "graph/relative_error.h"
#include "model/location.h"

/* What jobs reduce for their logs, such as timings, differs in any two runs. */
enum { LARGEST_STATISTIC = 4 };

typedef struct lookout {
    fd_arena *arena;
    const fd_options *options;
    bool forward_differs; /* else a module's output that differs has reached nothing */
} lookout;

/* What one rank shows, in the order of run A. */
typedef struct sighting {
    fd_pair first;
    const fd_value *last_agreeing;
    const fd_value *exchanged; /* the first contribution or result that differs, before `first` */
} sighting;

static bool is_initial(fd_role role) {
    return role == FD_INITIAL_PARAMETER || role == FD_INITIAL_OPTIMIZER_STATE;
}

static bool is_forward(fd_role role) {
    return role == FD_MODEL_INPUT || role == FD_MODULE_OUTPUT || role == FD_MODEL_OUTPUT;
}

static bool is_evidence(const lookout *the, const fd_value *value) {
    const fd_site *site = value->node->op->site;
    if (!fd_has_digest(value->access)) {
        return false;
    }
    if (site->kind == FD_MARK) {
        return is_forward(site->role) ? the->forward_differs
                                      : !fd_ignores_state(the->options, site);
    }
    return (site->kind == FD_LAUNCH || site->kind == FD_WAIT) &&
           value->access->layout->elements > LARGEST_STATISTIC;
}

static uint64_t place_key(const fd_value *value) {
    const fd_site *site = value->node->op->site;
    const uint64_t what = fd_mix(fd_mix(site->kind, site->role), fd_hash_string(site->name));
    const uint64_t which = fd_mix(value->position, value->access->use);
    return fd_mix(fd_mix(what, which),
                  site->kind == FD_MARK ? fd_mix(fd_hash_string(site->module), site->phase) : 0);
}

/* Counts the graph's values by place, and lists them by place and turn. */
static fd_map count_places(const lookout *the, const fd_step_graph *graph, fd_map *by_turn) {
    fd_map counts = {0};
    for (size_t i = 0; i < graph->value_count; i++) {
        if (is_evidence(the, &graph->values[i])) {
            const uint64_t key = place_key(&graph->values[i]);
            const uint64_t turn =
                fd_map_put(the->arena, &counts, key, fd_map_get(&counts, key) + 1);
            fd_map_put(the->arena, by_turn, fd_mix(key, turn), i + 1);
        }
    }
    return counts;
}

/* Only places that both runs come to equally often: an evaluation would shift the others. */
static fd_pairs pair_evidence(const lookout *the, fd_step_graph *a, fd_step_graph *b) {
    fd_map by_turn[2] = {{0}, {0}};
    const fd_map counts[] = {count_places(the, a, &by_turn[0]), count_places(the, b, &by_turn[1])};
    fd_map turns = {0};
    fd_pairs pairs = {0};
    for (size_t i = 0; i < a->value_count; i++) {
        const uint64_t key = place_key(&a->values[i]);
        if (is_evidence(the, &a->values[i]) &&
            fd_map_get(&counts[0], key) == fd_map_get(&counts[1], key)) {
            const uint64_t turn = fd_map_put(the->arena, &turns, key, fd_map_get(&turns, key) + 1);
            fd_value *other = &b->values[fd_map_get(&by_turn[1], fd_mix(key, turn)) - 1];
            FD_PUSH(the->arena, pairs, (fd_pair){{&a->values[i], other}});
        }
    }
    return pairs;
}

static sighting look_at_rank(const lookout *the, const fd_pair *state) {
    const fd_pairs pairs =
        pair_evidence(the, state->sides[0]->node->graph, state->sides[1]->node->graph);
    sighting found = {0};
    for (size_t i = 0; i < pairs.count; i++) {
        const fd_pair *pair = &pairs.items[i];
        const fd_site *site = pair->sides[0]->node->op->site;
        const bool differs = fd_values_differ(pair->sides[0]->access, pair->sides[1]->access);
        /* These are marked just before the optimizer's step, and were there all along. */
        if (differs && is_initial(site->role)) {
            return (sighting){.first = *pair};
        }
        if (found.first.sides[0] || is_initial(site->role)) {
            continue;
        }
        if (site->kind != FD_MARK) {
            /* Buffers of other sizes, as with other buckets, say nothing. */
            const bool is_alike = pair->sides[0]->access->layout->type_key ==
                                  pair->sides[1]->access->layout->type_key;
            found.exchanged =
                !found.exchanged && differs && is_alike ? pair->sides[0] : found.exchanged;
        } else if (differs) {
            found.first = *pair;
        } else {
            found.last_agreeing = pair->sides[0];
        }
    }
    return found.first.sides[0] ? found : (sighting){.first = *state};
}

static bool has_received(const sighting *found) {
    return found->exchanged && fd_kind_of(found->exchanged->node) == FD_WAIT;
}

static size_t earliest_index(const sighting *found) {
    const fd_value *value = found->exchanged ? found->exchanged : found->first.sides[0];
    return is_initial(value->node->op->site->role) ? 0 : fd_index_of(value->node);
}

static bool is_earlier(const sighting *a, const sighting *b) {
    return has_received(a) != has_received(b) ? has_received(b)
                                              : earliest_index(a) < earliest_index(b);
}

static const char *mark_title(fd_report *report, const fd_value *value) {
    const fd_site *site = value->node->op->site;
    if (!is_forward(site->role)) {
        return fd_op_title(report, value->node);
    }
    return fd_report_format(report, "%s%s of %s", site->role == FD_MODEL_INPUT ? "input" : "output",
                            site->name, *site->module ? site->module : "the model");
}

static void note_exchange(fd_report *report, fd_finding *finding, const sighting *found) {
    if (has_received(found)) {
        finding->confidence = FD_LOW;
        fd_add_quoted_related(report, finding, "differing result", found->exchanged->node);
        fd_add_quoted_note(
            report, finding,
            "Every rank had received a differing result by then, so the rank on which it is "
            "born is not known.");
    } else if (found->exchanged) {
        fd_add_quoted_related(report, finding, "differing contribution", found->exchanged->node);
    }
}

static fd_finding describe(fd_report *report, const sighting *found) {
    fd_value *const *sides = found->first.sides;
    fd_finding finding = fd_finding_at(report, FD_CAUSE_UPSTREAM, sides[0]->node);
    finding.relative_error = fd_relative_error(sides[0]->access, sides[1]->access);
    finding.error_is_exact =
        sides[0]->access->evidence == FD_BYTES && sides[1]->access->evidence == FD_BYTES;
    finding.text.summary =
        fd_report_format(report, "The first recorded value to differ is the %s: %s.",
                         mark_title(report, sides[0]), fd_both_values(report, sides[0], sides[1]));
    for (int side = 0; side < 2; side++) {
        finding.ranks[side] = finding.rank;
        finding.locations[side] = fd_location_of(report, sides[side]->node);
    }
    if (found->last_agreeing) {
        fd_add_quoted_note(report, &finding, "Before it, the %s still agrees.",
                           mark_title(report, found->last_agreeing));
    }
    note_exchange(report, &finding, found);
    fd_add_quoted_note(report, &finding, "A light run has no ops, so the cause is not known.");
    fd_advise_recording(report, &finding);
    return finding;
}

void fd_outline_step(fd_analysis *analysis, const fd_pairs *differing) {
    fd_report *report = analysis->report;
    if (!differing->count || report->findings.count) {
        return;
    }
    lookout the = {.arena = &analysis->walk.scratch, .options = analysis->options};
    for (size_t i = 0; i < differing->count; i++) {
        const fd_role role = differing->items[i].sides[0]->node->op->site->role;
        the.forward_differs |= role == FD_LOSS || role == FD_MODEL_OUTPUT;
    }
    sighting best = {0};
    uint64_t born_on = 0;
    for (size_t i = 0; i < differing->count; i++) {
        const fd_step_graph *graph = differing->items[i].sides[0]->node->graph;
        if (i == 0 || graph != differing->items[i - 1].sides[0]->node->graph) {
            const sighting found = look_at_rank(&the, &differing->items[i]);
            born_on += !has_received(&found);
            best = i == 0 || is_earlier(&found, &best) ? found : best;
        }
    }
    fd_finding finding = describe(report, &best);
    finding.repeats = born_on ? born_on - 1 : 0;
    FD_PUSH(&report->arena, report->findings, finding);
}
