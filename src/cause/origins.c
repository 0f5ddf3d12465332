#include "cause/origins.h"

#include <inttypes.h>
#include <stdlib.h>

enum { NEIGHBOURS = 16, MOST_DOUBTS = 3, MOST_FINDINGS = 200 };

static fd_moment moment_of(const fd_lead *lead) {
    const fd_node *node = fd_lead_node(lead);
    /* A one-sided op of run B has no place in run A's order, but the ops before it have. */
    size_t index = fd_side_of(node) ? 0 : 2 * fd_index_of(node);
    for (size_t back = fd_index_of(node), met = 0;
         fd_side_of(node) && met < NEIGHBOURS && back-- > 0;) {
        const fd_node *partner = node->page->nodes[back].partner;
        met += partner != NULL;
        index = partner && 2 * fd_index_of(partner) >= index ? 2 * fd_index_of(partner) + 1 : index;
    }
    return (fd_moment){lead->step, node->page->number < lead->step ? 0 : index, fd_rank_of(node)};
}

static int compare_moments(const fd_moment *a, const fd_moment *b) {
    if (a->step != b->step) {
        return a->step < b->step ? -1 : 1;
    }
    if (a->index != b->index) {
        return a->index < b->index ? -1 : 1;
    }
    return (a->rank > b->rank) - (a->rank < b->rank);
}

typedef struct timed_lead {
    fd_moment moment;
    const fd_lead *lead;
    bool is_origin;
} timed_lead;

static int earliest_first(const void *left, const void *right) {
    const timed_lead *a = left;
    const timed_lead *b = right;
    const int order = compare_moments(&a->moment, &b->moment);
    if (order || a->lead->cause != b->lead->cause) {
        return order ? order : (int)a->lead->cause - (int)b->lead->cause;
    }
    const uint64_t x = fd_lead_node(a->lead)->op->serial;
    const uint64_t y = fd_lead_node(b->lead)->op->serial;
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
    earlier->leads += later->leads;
    earlier->on_several_ranks |=
        later->on_several_ranks || later->moment.rank != earlier->moment.rank;
    return earlier;
}

static bool is_ignored(const fd_origins *origins, const fd_lead *lead) {
    return (lead->nodes[0] && fd_ignores_op(origins->options, lead->nodes[0]->op->site)) ||
           (lead->nodes[1] && fd_ignores_op(origins->options, lead->nodes[1]->op->site));
}

static bool is_behind_code_path(const fd_lead *lead, const fd_finding *finding) {
    return lead->steers_call && finding->cause == FD_CAUSE_CODE_PATH &&
           finding->step == lead->step &&
           fd_equal(finding->module, fd_lead_node(lead)->op->site->module);
}

/* The origin that these keys belong to, which may be a new one with no finding yet; or NULL. */
static fd_origin *join_origin(fd_origins *origins, fd_walk *walk, const fd_keys *keys,
                              const fd_moment *moment) {
    fd_origin *origin = NULL;
    for (size_t i = 0; i < keys->count; i++) {
        origin = merge(origin, origin_with(origins, keys->items[i]));
    }
    if (!origin && origins->all.count >= MOST_FINDINGS) {
        fd_tell(walk->report, &walk->report->warnings, "Only the first %d origins are listed.",
                MOST_FINDINGS);
        return NULL;
    }
    if (!origin) {
        FD_PUSH(walk->arena, origins->all,
                (fd_origin){.merged_into = origins->all.count, .moment = *moment});
        origin = &origins->all.items[origins->all.count - 1];
    }
    origin->on_several_ranks |= moment->rank != origin->moment.rank;
    origin->leads++;
    for (size_t i = 0; i < keys->count; i++) {
        fd_map_put(walk->arena, &origins->by_key, keys->items[i], origin->merged_into + 1);
    }
    return origin;
}

static bool is_first_of(const fd_origin *origin, const fd_moment *moment) {
    return origin->leads == 1 || compare_moments(moment, &origin->moment) < 0;
}

static void add_origin(fd_origins *origins, fd_walk *walk, const timed_lead *timed) {
    const fd_lead *lead = timed->lead;
    fd_origin *origin = join_origin(origins, walk, &lead->keys, &timed->moment);
    const bool is_first = origin && is_first_of(origin, &timed->moment);
    if (is_first || (origin && is_behind_code_path(lead, &origin->finding))) {
        origin->moment = is_first ? timed->moment : origin->moment;
        origin->finding = fd_finding_of(walk, lead);
        origin->is_ignored = is_ignored(origins, lead);
    }
}

/* Its finding is made now, since its pages will be gone. */
static void nominate(fd_origins *origins, fd_walk *walk, const timed_lead *timed,
                     fd_candidate *candidate) {
    const fd_lead *lead = timed->lead;
    if (!candidate->exists || compare_moments(&timed->moment, &candidate->origin.moment) < 0) {
        const size_t count = lead->keys.count;
        *candidate = (fd_candidate){
            true,
            {.moment = timed->moment,
             .finding = fd_finding_of(walk, lead),
             .is_ignored = is_ignored(origins, lead)},
            {fd_copy(walk->arena, lead->keys.items, count * sizeof(uint64_t)), count, count}};
    }
}

static void elect(fd_origins *origins, fd_walk *walk, const fd_candidate *candidate) {
    const fd_origin *drafted = &candidate->origin;
    fd_origin *origin = join_origin(origins, walk, &candidate->keys, &drafted->moment);
    if (origin && is_first_of(origin, &drafted->moment)) {
        origin->moment = drafted->moment;
        origin->finding = drafted->finding;
        origin->is_ignored = drafted->is_ignored;
    }
}

static bool has_any_key(const fd_map *map, const fd_lead *lead) {
    for (size_t i = 0; i < lead->keys.count; i++) {
        if (fd_map_get(map, lead->keys.items[i])) {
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

/* A lead that is no origin counts as a repeat of one, or else is mentioned as a doubt. */
static void add_repeat(fd_origins *origins, fd_walk *walk, const fd_lead *lead) {
    for (size_t i = 0; i < lead->keys.count; i++) {
        fd_origin *origin = origin_with(origins, lead->keys.items[i]);
        if (origin) {
            origin->leads++;
            return;
        }
    }
    const fd_node *node = fd_lead_node(lead);
    if (lead->standing == FD_DEPENDENT && lead->cause == FD_CAUSE_CODE_PATH &&
        node->op->site->phase != FD_BACKWARD && !(node->op->site->traits & FD_COPIES) &&
        origins->doubted.count < MOST_DOUBTS && !has_any_key(&origins->doubts, lead) &&
        !is_ignored(origins, lead)) {
        remember_keys(walk->arena, &origins->doubts, &lead->keys);
        fd_tell(
            walk->report, &origins->doubted,
            "The runs also take different code paths at %s, where the inputs already differ. That "
            "may be harmless; record again once the findings are fixed.",
            fd_place_text(walk->report, node));
    }
}

static bool precedes_all(const fd_origins *origins, const fd_moment *moment) {
    for (size_t i = 0; i < origins->all.count; i++) {
        if (compare_moments(&origins->all.items[i].moment, moment) <= 0) {
            return false;
        }
    }
    return true;
}

static timed_lead *sort_leads(fd_origins *origins, fd_walk *walk) {
    timed_lead *leads = FD_NEW(&walk->scratch, timed_lead, walk->leads.count);
    for (size_t i = 0; i < walk->leads.count; i++) {
        const fd_lead *lead = walk->leads.items[i];
        leads[i] = (timed_lead){moment_of(lead), lead, false};
        if (lead->standing == FD_DERIVED) {
            remember_keys(walk->arena, &origins->derived, &lead->lasting_keys);
        }
    }
    qsort(leads, walk->leads.count, sizeof *leads, earliest_first);
    return leads;
}

/* An index that was traced to a shuffle in one step is the same shuffle's in the next. */
static bool stands_alone(const fd_origins *origins, const fd_lead *lead) {
    return lead->standing == FD_INDEPENDENT &&
           (lead->is_certain || !has_any_key(&origins->derived, lead));
}

static void add_repeats(fd_origins *origins, fd_walk *walk, const timed_lead *leads) {
    for (size_t i = 0; i < walk->leads.count; i++) {
        if (!leads[i].is_origin) {
            add_repeat(origins, walk, leads[i].lead);
        }
    }
}

void fd_absorb_some_leads(fd_origins *origins, fd_walk *walk) {
    timed_lead *leads = sort_leads(origins, walk);
    for (timed_lead *timed = leads; timed < leads + walk->leads.count; timed++) {
        timed->is_origin = stands_alone(origins, timed->lead);
        if (timed->is_origin) {
            add_origin(origins, walk, timed);
        } else if (timed->lead->standing == FD_BLIND && precedes_all(origins, &timed->moment)) {
            nominate(origins, walk, timed, &origins->earliest_blind);
        }
    }
    if (walk->leads.count && !origins->all.count) {
        nominate(origins, walk, leads, &origins->earliest);
    } else {
        add_repeats(origins, walk, leads);
    }
}

bool fd_has_any_lead(const fd_origins *origins) {
    return origins->all.count || origins->earliest.exists;
}

void fd_absorb_leads(fd_origins *origins, fd_walk *walk) {
    timed_lead *leads = sort_leads(origins, walk);
    const size_t count = walk->leads.count;
    for (timed_lead *timed = leads; timed < leads + count; timed++) {
        /* Behind a blind spot lies an earlier origin, if there is one. */
        timed->is_origin =
            stands_alone(origins, timed->lead) ||
            (timed->lead->standing == FD_BLIND && precedes_all(origins, &timed->moment));
        if (timed->is_origin) {
            add_origin(origins, walk, timed);
        }
    }
    const fd_candidate *blind = &origins->earliest_blind;
    if (blind->exists && precedes_all(origins, &blind->origin.moment)) {
        elect(origins, walk, blind);
    }
    const fd_candidate *earliest = &origins->earliest;
    if (!origins->all.count && earliest->exists &&
        (!count || compare_moments(&earliest->origin.moment, &leads->moment) < 0)) {
        elect(origins, walk, earliest);
    }
    if (count && !origins->all.count) {
        leads->is_origin = true;
        add_origin(origins, walk, leads);
    }
    add_repeats(origins, walk, leads);
    origins->earliest = origins->earliest_blind = (fd_candidate){0};
}

static int by_moment(const void *a, const void *b) {
    return compare_moments(&(*(const fd_origin *const *)a)->moment,
                           &(*(const fd_origin *const *)b)->moment);
}

size_t fd_list_findings(fd_origins *origins, fd_walk *walk) {
    fd_report *report = walk->report;
    fd_origin **standing = FD_NEW(walk->arena, fd_origin *, origins->all.count);
    size_t count = 0;
    size_t ignored = 0;
    for (size_t i = 0; i < origins->all.count; i++) {
        fd_origin *origin = &origins->all.items[i];
        ignored += origin->merged_into == i && origin->is_ignored;
        if (origin->merged_into == i && !origin->is_ignored) {
            standing[count++] = origin;
        }
    }
    qsort((void *)standing, count, sizeof(fd_origin *), by_moment);
    for (size_t i = 0; i < count; i++) {
        fd_finding *finding = &standing[i]->finding;
        finding->repeats = standing[i]->leads - 1;
        const fd_spot *a = finding->spots[0] ? finding->spots[0] : finding->spots[1];
        const fd_spot *b = finding->spots[1] ? finding->spots[1] : a;
        const bool is_local =
            finding->cause != FD_CAUSE_COLLECTIVE && finding->cause != FD_CAUSE_UPSTREAM;
        if (report->question == FD_ASKED_DIFF && report->ranks > 1 &&
            !standing[i]->on_several_ranks && is_local && a) {
            fd_note(report, finding, "It is born on rank %" PRId64 " alone, on host %s%s%s.",
                    finding->rank, a->host, fd_equal(a->host, b->host) ? "" : " against ",
                    fd_equal(a->host, b->host) ? "" : b->host);
        }
        FD_PUSH(&report->arena, report->findings, *finding);
    }
    for (size_t i = 0; i < origins->doubted.count; i++) {
        FD_PUSH(&report->arena, report->warnings, origins->doubted.items[i]);
    }
    return ignored;
}
