/* Groups candidates into origins, so that one fault is reported once.
 *
 * One fault makes many candidates: in every layer, step and rank, and again in backward. Each rule
 * gives its candidate keys, which are hashes of what such candidates have in common: a source line,
 * a generator, a pair of dtypes or sizes. Candidates that share a key are one origin, and a
 * candidate with keys of two origins merges them. The earliest candidate of an origin becomes its
 * finding, and the others are its repeats.
 *
 * Say the batch size is 8 in one run and 16 in the other. The slice that cuts the batch has the
 * keys {line 10, sizes 8 and 16}, and the division of the loss {line 25, sizes 8 and 16}. They
 * share a key, so there is one finding, at line 10. */
#include "analysis/ops/origins.h"
#include "align/steps.h"
#include "analysis/ops/rules.h"
#include <inttypes.h>
#include <stdlib.h>

/* How many paired ops are looked at to place a one-sided one; and the lengths of two lists. */
enum { NEIGHBOURS = 16, MOST_WARNINGS = 3, MOST_FINDINGS = 200 };

static fd_run_position position_of(const fd_candidate *candidate) {
    const fd_node *node = fd_candidate_node(candidate);
    /* A one-sided op of run B has no place in run A's order, but the ops before it have. */
    size_t index = fd_side_of(node) ? 0 : 2 * fd_index_of(node);
    for (size_t back = fd_index_of(node), met = 0;
         fd_side_of(node) && met < NEIGHBOURS && back-- > 0;) {
        const fd_node *partner = node->graph->nodes[back].partner;
        met += partner != NULL;
        index = partner && 2 * fd_index_of(partner) >= index ? 2 * fd_index_of(partner) + 1 : index;
    }
    return (fd_run_position){candidate->step, node->graph->number < candidate->step ? 0 : index,
                             fd_rank_of(node)};
}

static int compare_positions(const fd_run_position *a, const fd_run_position *b) {
    if (a->step != b->step) {
        return a->step < b->step ? -1 : 1;
    }
    if (a->index != b->index) {
        return a->index < b->index ? -1 : 1;
    }
    return (a->rank > b->rank) - (a->rank < b->rank);
}

typedef struct placed_candidate {
    fd_run_position position;
    const fd_candidate *candidate;
    bool is_origin;
} placed_candidate;

static int earliest_first(const void *left, const void *right) {
    const placed_candidate *a = left;
    const placed_candidate *b = right;
    const int order = compare_positions(&a->position, &b->position);
    if (order || a->candidate->cause != b->candidate->cause) {
        return order ? order : (int)a->candidate->cause - (int)b->candidate->cause;
    }
    const uint64_t x = fd_candidate_node(a->candidate)->op->serial;
    const uint64_t y = fd_candidate_node(b->candidate)->op->serial;
    return (x > y) - (x < y);
}

static size_t index_of(const fd_origins *origins, const fd_origin *origin) {
    return (size_t)(origin - origins->all.items);
}

static fd_origin *origin_with(const fd_origins *origins, uint64_t key) {
    const uint64_t known = fd_map_get(&origins->by_key, key);
    return known ? &origins->all.items[fd_find_root(&origins->merged, known - 1)] : NULL;
}

bool fd_origins_have(const fd_origins *origins, uint64_t key) { return origin_with(origins, key); }

/* The earlier of the two survives. Either may be NULL. */
static fd_origin *merge(fd_origins *origins, fd_origin *a, fd_origin *b) {
    if (!a || !b || a == b) {
        return a ? a : b;
    }
    fd_origin *earlier = compare_positions(&a->position, &b->position) <= 0 ? a : b;
    fd_origin *later = earlier == a ? b : a;
    fd_union(&origins->merged, index_of(origins, earlier), index_of(origins, later));
    earlier->candidates += later->candidates;
    earlier->on_several_ranks |=
        later->on_several_ranks || later->position.rank != earlier->position.rank;
    return earlier;
}

static bool is_ignored(const fd_origins *origins, const fd_candidate *candidate) {
    return (candidate->nodes[0] &&
            fd_ignores_op(origins->options, candidate->nodes[0]->op->site)) ||
           (candidate->nodes[1] && fd_ignores_op(origins->options, candidate->nodes[1]->op->site));
}

/* Whether the candidate is the flag that made the finding's module run other ops. It then explains
 * the origin better, though it comes later. */
static bool is_behind_code_path(const fd_candidate *candidate, const fd_finding *finding) {
    return candidate->selects_ops && finding->cause == FD_CAUSE_CODE_PATH &&
           finding->step == fd_updates_before(fd_candidate_node(candidate)) &&
           fd_equal(finding->module, fd_candidate_node(candidate)->op->site->module);
}

/* Counts a candidate for the origin that its keys belong to, and merges origins that they connect.
 * The origin may be new, and then has no finding yet. NULL if there are too many. */
static fd_origin *join_origin(fd_origins *origins, fd_walk *walk, const fd_keys *keys,
                              const fd_run_position *position) {
    fd_origin *origin = NULL;
    for (size_t i = 0; i < keys->count; i++) {
        origin = merge(origins, origin, origin_with(origins, keys->items[i]));
    }
    if (!origin && origins->all.count >= MOST_FINDINGS) {
        fd_add_message(walk->report, &walk->report->warnings,
                       "Only the first %d origins are listed.", MOST_FINDINGS);
        return NULL;
    }
    if (!origin) {
        const size_t index = fd_add_set(walk->arena, &origins->merged);
        FD_ASSERT(index == origins->all.count);
        FD_PUSH(walk->arena, origins->all, (fd_origin){.position = *position});
        origin = &origins->all.items[index];
    }
    origin->on_several_ranks |= position->rank != origin->position.rank;
    origin->candidates++;
    for (size_t i = 0; i < keys->count; i++) {
        fd_map_put(walk->arena, &origins->by_key, keys->items[i], index_of(origins, origin) + 1);
    }
    return origin;
}

static bool is_first_of(const fd_origin *origin, const fd_run_position *position) {
    return origin->candidates == 1 || compare_positions(position, &origin->position) < 0;
}

static void add_origin(fd_origins *origins, fd_walk *walk, const placed_candidate *placed) {
    const fd_candidate *candidate = placed->candidate;
    fd_origin *origin = join_origin(origins, walk, &candidate->keys, &placed->position);
    const bool is_first = origin && is_first_of(origin, &placed->position);
    if (is_first || (origin && is_behind_code_path(candidate, &origin->finding))) {
        origin->position = is_first ? placed->position : origin->position;
        origin->finding = fd_finding_of(walk, candidate);
        origin->is_ignored = is_ignored(origins, candidate);
    }
}

/* Keeps the candidate as a fallback, if it is the earliest so far. Its finding is made at once,
 * since its graphs are dropped with the batch. */
static void keep_fallback(fd_origins *origins, fd_walk *walk, const placed_candidate *placed,
                          fd_fallback *fallback) {
    const fd_candidate *candidate = placed->candidate;
    if (!fallback->exists || compare_positions(&placed->position, &fallback->origin.position) < 0) {
        const size_t count = candidate->keys.count;
        *fallback = (fd_fallback){
            true,
            {.position = placed->position,
             .finding = fd_finding_of(walk, candidate),
             .is_ignored = is_ignored(origins, candidate)},
            {fd_copy(walk->arena, candidate->keys.items, count * sizeof(uint64_t)), count, count}};
    }
}

/* Makes an origin of a fallback. */
static void promote_fallback(fd_origins *origins, fd_walk *walk, const fd_fallback *fallback) {
    const fd_origin *kept = &fallback->origin;
    fd_origin *origin = join_origin(origins, walk, &fallback->keys, &kept->position);
    if (origin && is_first_of(origin, &kept->position)) {
        origin->position = kept->position;
        origin->finding = kept->finding;
        origin->is_ignored = kept->is_ignored;
    }
}

static bool has_any_key(const fd_map *map, const fd_candidate *candidate) {
    for (size_t i = 0; i < candidate->keys.count; i++) {
        if (fd_map_get(map, candidate->keys.items[i])) {
            return true;
        }
    }
    return false;
}

static void remember_keys(fd_arena *arena, fd_map *map, const fd_keys *keys) {
    for (size_t i = 0; i < keys->count; i++) {
        fd_map_put(arena, map, keys->items[i], 1);
    }
}

/* A candidate that is no origin counts as a repeat of one that shares a key. If there is none, a
 * dependent code path, or what came back from Python, may still be a fault of its own, and gets a
 * warning. */
static void add_repeat(fd_origins *origins, fd_walk *walk, const fd_candidate *candidate) {
    const fd_node *node = fd_candidate_node(candidate);
    for (size_t i = 0; i < candidate->keys.count; i++) {
        fd_origin *origin = origin_with(origins, candidate->keys.items[i]);
        if (origin) {
            origin->candidates++;
            origin->on_several_ranks |= candidate->step == origin->position.step &&
                                        candidate->cause == origin->finding.cause &&
                                        fd_rank_of(node) != origin->position.rank;
            return;
        }
    }
    if (candidate->comes_after && candidate->status == FD_DERIVED &&
        (candidate->cause == FD_CAUSE_INPUT || candidate->cause == FD_CAUSE_ARGUMENT) &&
        !origins->warned_of_feedback && !is_ignored(origins, candidate)) {
        origins->warned_of_feedback = true;
        fd_add_message(walk->report, &origins->warnings,
                       "What Python supplies at %s also differs, from step %" PRId64
                       ". That is taken for a consequence of the differing values that it read at "
                       "%s; record again once the findings are fixed.",
                       fd_place_text(walk->report, node), candidate->step,
                       fd_place_text(walk->report, candidate->comes_after));
    }
    if (candidate->status == FD_DEPENDENT && candidate->cause == FD_CAUSE_CODE_PATH &&
        node->op->site->phase != FD_BACKWARD && !(node->op->site->traits & FD_COPIES) &&
        origins->warnings.count < MOST_WARNINGS && !has_any_key(&origins->warned_keys, candidate) &&
        !is_ignored(origins, candidate)) {
        remember_keys(walk->arena, &origins->warned_keys, &candidate->keys);
        fd_add_message(
            walk->report, &origins->warnings,
            "The %s also take different code paths at %s, where the inputs already differ. That "
            "may be harmless; record again once the findings are fixed.",
            walk->report->question == FD_ASKED_REPLICAS ? "ranks" : "runs",
            fd_place_text(walk->report, node));
    }
}

static bool precedes_all(const fd_origins *origins, const fd_run_position *position) {
    for (size_t i = 0; i < origins->all.count; i++) {
        if (compare_positions(&origins->all.items[i].position, position) <= 0) {
            return false;
        }
    }
    return true;
}

/* The earliest first. It also remembers the keys of those that are derived. */
static placed_candidate *sort_candidates(fd_origins *origins, fd_walk *walk) {
    placed_candidate *candidates = FD_NEW(walk->scratch, placed_candidate, walk->candidates.count);
    for (size_t i = 0; i < walk->candidates.count; i++) {
        const fd_candidate *candidate = walk->candidates.items[i];
        candidates[i] = (placed_candidate){position_of(candidate), candidate, false};
        if (candidate->status == FD_DERIVED) {
            remember_keys(walk->arena, &origins->derived, &candidate->derived_keys);
        }
    }
    qsort(candidates, walk->candidates.count, sizeof *candidates, earliest_first);
    return candidates;
}

/* A candidate is not independent if an earlier one at its place was derived: an index that was
 * traced to a shuffle in one step comes from the same shuffle in the next, where the trace no
 * longer shows that. */
static bool is_independent(const fd_origins *origins, const fd_candidate *candidate) {
    return candidate->status == FD_INDEPENDENT &&
           (candidate->is_certain || !has_any_key(&origins->derived, candidate));
}

static void add_repeats(fd_origins *origins, fd_walk *walk, const placed_candidate *candidates) {
    for (size_t i = 0; i < walk->candidates.count; i++) {
        if (!candidates[i].is_origin) {
            add_repeat(origins, walk, candidates[i].candidate);
        }
    }
}

/* Only case 1 of fd_group_candidates can be decided from one batch. For cases 2 and 3 the best
 * candidate so far is kept as a fallback. */
void fd_group_batch_candidates(fd_origins *origins, fd_walk *walk) {
    placed_candidate *candidates = sort_candidates(origins, walk);
    for (placed_candidate *placed = candidates; placed < candidates + walk->candidates.count;
         placed++) {
        placed->is_origin = is_independent(origins, placed->candidate);
        if (placed->is_origin) {
            add_origin(origins, walk, placed);
        } else if (placed->candidate->status == FD_UNTRACEABLE &&
                   precedes_all(origins, &placed->position)) {
            keep_fallback(origins, walk, placed, &origins->earliest_untraceable);
        }
    }
    if (walk->candidates.count && !origins->all.count) {
        keep_fallback(origins, walk, candidates, &origins->earliest);
    } else {
        add_repeats(origins, walk, candidates);
    }
}

bool fd_has_any_candidate(const fd_origins *origins) {
    return origins->all.count || origins->earliest.exists;
}

/* From the earliest on, each candidate is one of these:
 * 1. Independent. It starts an origin, or joins those with which it shares a key.
 * 2. Untraceable, and earlier than every origin. It is treated likewise. After an origin it is
 *    not, since that origin is probably what lies behind it.
 * 3. The earliest of all, while there is no origin. It becomes one whatever its status, so that
 *    state which differs always has a finding.
 * 4. Any other. It is a repeat, a warning or nothing: see add_repeat. */
void fd_group_candidates(fd_origins *origins, fd_walk *walk) {
    placed_candidate *candidates = sort_candidates(origins, walk);
    const size_t count = walk->candidates.count;
    for (placed_candidate *placed = candidates; placed < candidates + count; placed++) {
        placed->is_origin = is_independent(origins, placed->candidate) ||
                            (placed->candidate->status == FD_UNTRACEABLE &&
                             precedes_all(origins, &placed->position));
        if (placed->is_origin) {
            add_origin(origins, walk, placed);
        }
    }
    const fd_fallback *untraceable = &origins->earliest_untraceable;
    if (untraceable->exists && precedes_all(origins, &untraceable->origin.position)) {
        promote_fallback(origins, walk, untraceable);
    }
    const fd_fallback *earliest = &origins->earliest;
    if (!origins->all.count && earliest->exists &&
        (!count || compare_positions(&earliest->origin.position, &candidates->position) < 0)) {
        promote_fallback(origins, walk, earliest);
    }
    if (count && !origins->all.count) {
        candidates->is_origin = true;
        add_origin(origins, walk, candidates);
    }
    add_repeats(origins, walk, candidates);
    origins->earliest = origins->earliest_untraceable = (fd_fallback){0};
}

static int by_position(const void *a, const void *b) {
    return compare_positions(&(*(const fd_origin *const *)a)->position,
                             &(*(const fd_origin *const *)b)->position);
}

size_t fd_list_findings(fd_origins *origins, fd_walk *walk) {
    fd_report *report = walk->report;
    fd_origin **listed = FD_NEW(walk->arena, fd_origin *, origins->all.count);
    size_t count = 0;
    size_t ignored = 0;
    for (size_t i = 0; i < origins->all.count; i++) {
        fd_origin *origin = &origins->all.items[i];
        const bool is_root = fd_find_root(&origins->merged, i) == i;
        ignored += is_root && origin->is_ignored;
        if (is_root && !origin->is_ignored) {
            listed[count++] = origin;
        }
    }
    qsort((void *)listed, count, sizeof(fd_origin *), by_position);
    for (size_t i = 0; i < count; i++) {
        fd_finding *finding = &listed[i]->finding;
        FD_ASSERT(listed[i]->candidates > 0);
        finding->repeats = listed[i]->candidates - 1;
        const fd_location *a =
            finding->locations[0] ? finding->locations[0] : finding->locations[1];
        const fd_location *b = finding->locations[1] ? finding->locations[1] : a;
        const bool is_local =
            finding->cause != FD_CAUSE_COLLECTIVE && finding->cause != FD_CAUSE_UPSTREAM;
        if (report->question == FD_ASKED_DIFF && report->ranks > 1 &&
            !listed[i]->on_several_ranks && is_local && a) {
            fd_add_note(report, finding,
                        (fd_remark){.type = FD_NOTE_ON_ONE_RANK, .names = {a->host, b->host}});
        }
        if (report->question == FD_ASKED_REPLICAS) {
            finding->rank = finding->ranks[0];
        }
        FD_PUSH(&report->arena, report->findings, *finding);
    }
    for (size_t i = 0; i < origins->warnings.count; i++) {
        FD_PUSH(&report->arena, report->warnings, origins->warnings.items[i]);
    }
    return ignored;
}
