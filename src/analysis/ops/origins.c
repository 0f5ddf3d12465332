#include "analysis/ops/origins.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/assert.h"

enum { NEIGHBOURS = 16, MOST_DOUBTS = 3, MOST_FINDINGS = 200 };

static fd_run_position moment_of(const fd_candidate *candidate) {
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

static int compare_moments(const fd_run_position *a, const fd_run_position *b) {
    if (a->step != b->step) {
        return a->step < b->step ? -1 : 1;
    }
    if (a->index != b->index) {
        return a->index < b->index ? -1 : 1;
    }
    return (a->rank > b->rank) - (a->rank < b->rank);
}

typedef struct timed_candidate {
    fd_run_position moment;
    const fd_candidate *candidate;
    bool is_origin;
} timed_candidate;

static int earliest_first(const void *left, const void *right) {
    const timed_candidate *a = left;
    const timed_candidate *b = right;
    const int order = compare_moments(&a->moment, &b->moment);
    if (order || a->candidate->cause != b->candidate->cause) {
        return order ? order : (int)a->candidate->cause - (int)b->candidate->cause;
    }
    const uint64_t x = fd_candidate_node(a->candidate)->op->serial;
    const uint64_t y = fd_candidate_node(b->candidate)->op->serial;
    return (x > y) - (x < y);
}

static fd_origin *root_of(const fd_origins *origins, size_t index) {
    while (origins->all.items[index].merged_into != index) {
        index = origins->all.items[index].merged_into;
    }
    return &origins->all.items[index];
}

static fd_origin *origin_with(const fd_origins *origins, uint64_t key) {
    const uint64_t known = fd_map_get(&origins->by_key, key);
    return known ? root_of(origins, known - 1) : NULL;
}

bool fd_origins_have(const fd_origins *origins, uint64_t key) { return origin_with(origins, key); }

static fd_origin *merge(fd_origin *a, fd_origin *b) {
    if (!a || !b || a == b) {
        return a ? a : b;
    }
    fd_origin *earlier = compare_moments(&a->moment, &b->moment) <= 0 ? a : b;
    fd_origin *later = earlier == a ? b : a;
    later->merged_into = earlier->merged_into;
    earlier->candidates += later->candidates;
    earlier->on_several_ranks |=
        later->on_several_ranks || later->moment.rank != earlier->moment.rank;
    return earlier;
}

static bool is_ignored(const fd_origins *origins, const fd_candidate *candidate) {
    return (candidate->nodes[0] &&
            fd_ignores_op(origins->options, candidate->nodes[0]->op->site)) ||
           (candidate->nodes[1] && fd_ignores_op(origins->options, candidate->nodes[1]->op->site));
}

static bool is_behind_code_path(const fd_candidate *candidate, const fd_finding *finding) {
    return candidate->steers_call && finding->cause == FD_CAUSE_CODE_PATH &&
           finding->step == candidate->step &&
           fd_equal(finding->module, fd_candidate_node(candidate)->op->site->module);
}

/* The origin that these keys belong to, which may be a new one with no finding yet; or NULL. */
static fd_origin *join_origin(fd_origins *origins, fd_walk *walk, const fd_keys *keys,
                              const fd_run_position *moment) {
    fd_origin *origin = NULL;
    for (size_t i = 0; i < keys->count; i++) {
        origin = merge(origin, origin_with(origins, keys->items[i]));
    }
    if (!origin && origins->all.count >= MOST_FINDINGS) {
        fd_add_message(walk->report, &walk->report->warnings,
                       "Only the first %d origins are listed.", MOST_FINDINGS);
        return NULL;
    }
    if (!origin) {
        FD_PUSH(walk->arena, origins->all,
                (fd_origin){.merged_into = origins->all.count, .moment = *moment});
        origin = &origins->all.items[origins->all.count - 1];
    }
    origin->on_several_ranks |= moment->rank != origin->moment.rank;
    origin->candidates++;
    for (size_t i = 0; i < keys->count; i++) {
        fd_map_put(walk->arena, &origins->by_key, keys->items[i], origin->merged_into + 1);
    }
    return origin;
}

static bool is_first_of(const fd_origin *origin, const fd_run_position *moment) {
    return origin->candidates == 1 || compare_moments(moment, &origin->moment) < 0;
}

static void add_origin(fd_origins *origins, fd_walk *walk, const timed_candidate *timed) {
    const fd_candidate *candidate = timed->candidate;
    fd_origin *origin = join_origin(origins, walk, &candidate->keys, &timed->moment);
    const bool is_first = origin && is_first_of(origin, &timed->moment);
    if (is_first || (origin && is_behind_code_path(candidate, &origin->finding))) {
        origin->moment = is_first ? timed->moment : origin->moment;
        origin->finding = fd_finding_of(walk, candidate);
        origin->is_ignored = is_ignored(origins, candidate);
    }
}

/* Its finding is made now, since its graphs will be gone. */
static void nominate(fd_origins *origins, fd_walk *walk, const timed_candidate *timed,
                     fd_fallback *fallback) {
    const fd_candidate *candidate = timed->candidate;
    if (!fallback->exists || compare_moments(&timed->moment, &fallback->origin.moment) < 0) {
        const size_t count = candidate->keys.count;
        *fallback = (fd_fallback){
            true,
            {.moment = timed->moment,
             .finding = fd_finding_of(walk, candidate),
             .is_ignored = is_ignored(origins, candidate)},
            {fd_copy(walk->arena, candidate->keys.items, count * sizeof(uint64_t)), count, count}};
    }
}

static void elect(fd_origins *origins, fd_walk *walk, const fd_fallback *fallback) {
    const fd_origin *drafted = &fallback->origin;
    fd_origin *origin = join_origin(origins, walk, &fallback->keys, &drafted->moment);
    if (origin && is_first_of(origin, &drafted->moment)) {
        origin->moment = drafted->moment;
        origin->finding = drafted->finding;
        origin->is_ignored = drafted->is_ignored;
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

/* A candidate that is no origin counts as a repeat of one, or else is mentioned as a doubt. */
static void add_repeat(fd_origins *origins, fd_walk *walk, const fd_candidate *candidate) {
    for (size_t i = 0; i < candidate->keys.count; i++) {
        fd_origin *origin = origin_with(origins, candidate->keys.items[i]);
        if (origin) {
            origin->candidates++;
            return;
        }
    }
    const fd_node *node = fd_candidate_node(candidate);
    if (candidate->status == FD_DEPENDENT && candidate->cause == FD_CAUSE_CODE_PATH &&
        node->op->site->phase != FD_BACKWARD && !(node->op->site->traits & FD_COPIES) &&
        origins->doubted.count < MOST_DOUBTS && !has_any_key(&origins->doubts, candidate) &&
        !is_ignored(origins, candidate)) {
        remember_keys(walk->arena, &origins->doubts, &candidate->keys);
        fd_add_message(
            walk->report, &origins->doubted,
            "The runs also take different code paths at %s, where the inputs already differ. That "
            "may be harmless; record again once the findings are fixed.",
            fd_place_text(walk->report, node));
    }
}

static bool precedes_all(const fd_origins *origins, const fd_run_position *moment) {
    for (size_t i = 0; i < origins->all.count; i++) {
        if (compare_moments(&origins->all.items[i].moment, moment) <= 0) {
            return false;
        }
    }
    return true;
}

static timed_candidate *sort_candidates(fd_origins *origins, fd_walk *walk) {
    timed_candidate *candidates = FD_NEW(&walk->scratch, timed_candidate, walk->candidates.count);
    for (size_t i = 0; i < walk->candidates.count; i++) {
        const fd_candidate *candidate = walk->candidates.items[i];
        candidates[i] = (timed_candidate){moment_of(candidate), candidate, false};
        if (candidate->status == FD_DERIVED) {
            remember_keys(walk->arena, &origins->derived, &candidate->lasting_keys);
        }
    }
    qsort(candidates, walk->candidates.count, sizeof *candidates, earliest_first);
    return candidates;
}

/* An index that was traced to a shuffle in one step is the same shuffle's in the next. */
static bool stands_alone(const fd_origins *origins, const fd_candidate *candidate) {
    return candidate->status == FD_INDEPENDENT &&
           (candidate->is_certain || !has_any_key(&origins->derived, candidate));
}

static void add_repeats(fd_origins *origins, fd_walk *walk, const timed_candidate *candidates) {
    for (size_t i = 0; i < walk->candidates.count; i++) {
        if (!candidates[i].is_origin) {
            add_repeat(origins, walk, candidates[i].candidate);
        }
    }
}

void fd_group_batch_candidates(fd_origins *origins, fd_walk *walk) {
    timed_candidate *candidates = sort_candidates(origins, walk);
    for (timed_candidate *timed = candidates; timed < candidates + walk->candidates.count;
         timed++) {
        timed->is_origin = stands_alone(origins, timed->candidate);
        if (timed->is_origin) {
            add_origin(origins, walk, timed);
        } else if (timed->candidate->status == FD_BLIND && precedes_all(origins, &timed->moment)) {
            nominate(origins, walk, timed, &origins->earliest_blind);
        }
    }
    if (walk->candidates.count && !origins->all.count) {
        nominate(origins, walk, candidates, &origins->earliest);
    } else {
        add_repeats(origins, walk, candidates);
    }
}

bool fd_has_any_candidate(const fd_origins *origins) {
    return origins->all.count || origins->earliest.exists;
}

void fd_group_candidates(fd_origins *origins, fd_walk *walk) {
    timed_candidate *candidates = sort_candidates(origins, walk);
    const size_t count = walk->candidates.count;
    for (timed_candidate *timed = candidates; timed < candidates + count; timed++) {
        /* Behind a blind location lies an earlier origin, if there is one. */
        timed->is_origin =
            stands_alone(origins, timed->candidate) ||
            (timed->candidate->status == FD_BLIND && precedes_all(origins, &timed->moment));
        if (timed->is_origin) {
            add_origin(origins, walk, timed);
        }
    }
    const fd_fallback *blind = &origins->earliest_blind;
    if (blind->exists && precedes_all(origins, &blind->origin.moment)) {
        elect(origins, walk, blind);
    }
    const fd_fallback *earliest = &origins->earliest;
    if (!origins->all.count && earliest->exists &&
        (!count || compare_moments(&earliest->origin.moment, &candidates->moment) < 0)) {
        elect(origins, walk, earliest);
    }
    if (count && !origins->all.count) {
        candidates->is_origin = true;
        add_origin(origins, walk, candidates);
    }
    add_repeats(origins, walk, candidates);
    origins->earliest = origins->earliest_blind = (fd_fallback){0};
}

static int by_moment(const void *a, const void *b) {
    return compare_moments(&(*(const fd_origin *const *)a)->moment,
                           &(*(const fd_origin *const *)b)->moment);
}

size_t fd_list_findings(fd_origins *origins, fd_walk *walk) {
    fd_report *report = walk->report;
    fd_origin **status = FD_NEW(walk->arena, fd_origin *, origins->all.count);
    size_t count = 0;
    size_t ignored = 0;
    for (size_t i = 0; i < origins->all.count; i++) {
        fd_origin *origin = &origins->all.items[i];
        ignored += origin->merged_into == i && origin->is_ignored;
        if (origin->merged_into == i && !origin->is_ignored) {
            status[count++] = origin;
        }
    }
    qsort((void *)status, count, sizeof(fd_origin *), by_moment);
    for (size_t i = 0; i < count; i++) {
        fd_finding *finding = &status[i]->finding;
        finding->repeats = status[i]->candidates - 1;
        const fd_location *a =
            finding->locations[0] ? finding->locations[0] : finding->locations[1];
        const fd_location *b = finding->locations[1] ? finding->locations[1] : a;
        const bool is_local =
            finding->cause != FD_CAUSE_COLLECTIVE && finding->cause != FD_CAUSE_UPSTREAM;
        if (report->question == FD_ASKED_DIFF && report->ranks > 1 &&
            !status[i]->on_several_ranks && is_local && a) {
            fd_add_note(report, finding,
                        (fd_remark){.type = FD_NOTE_ON_ONE_RANK, .names = {a->host, b->host}});
        }
        if (report->question == FD_ASKED_REPLICAS) {
            finding->rank = finding->ranks[0];
        }
        FD_PUSH(&report->arena, report->findings, *finding);
    }
    for (size_t i = 0; i < origins->doubted.count; i++) {
        FD_PUSH(&report->arena, report->warnings, origins->doubted.items[i]);
    }
    return ignored;
}
