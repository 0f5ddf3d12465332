/* A number that is only packed beside a result is no part of it.
 *
 *     figures = torch.stack([loss, torch.tensor(seconds)])
 *     dist.all_reduce(figures)
 *     print((figures / world_size).tolist())
 *
 * What is printed was computed from weights, and differs in any two runs. To see that the clock is
 * all there is to it, this follows the difference back through ops that keep the figures apart.
 * Every path must end where a few numbers that no weight has touched are laid beside the rest.
 * Whatever else it meets, the read-out counts as differing. */
#include "analysis/ops/results.h"

/* These bound the time that one read-out takes, and the ranks that it loads. */
enum { MOST_PAIRS_FOLLOWED = 1 << 14, MOST_RANKS_FOLLOWED = 16 };

typedef struct packing_search {
    fd_flow *flow;
    fd_pairs reads; /* that differ, and must be explained in turn */
    fd_map seen;
} packing_search;

static bool is_from_weights(const fd_value *write) {
    const fd_node *node = fd_kind_of(write->node) == FD_WAIT ? fd_linked(write->node) : write->node;
    return !node || node->op->reads_weights;
}

static bool is_plain_number(fd_flow *flow, fd_value *value) {
    const fd_sources sources = fd_sources_of(flow, value);
    for (size_t i = 0; i < sources.writes.count; i++) {
        if (is_from_weights(sources.writes.items[i])) {
            return false;
        }
    }
    return sources.writes.count && value->access->layout->elements <= FD_MOST_PACKED_NUMBERS;
}

/* `logits[0] = -1e9` is not beside a result: it changes one. */
static bool overwrites_result(fd_arena *arena, const fd_value *write, const fd_values *writes) {
    fd_spans own = {0};
    fd_spans other = {0};
    fd_access_spans(arena, write->access, &own);
    for (size_t i = 0; i < writes->count; i++) {
        if (writes->items[i]->node->op->serial < write->node->op->serial &&
            is_from_weights(writes->items[i])) {
            fd_access_spans(arena, writes->items[i]->access, &other);
            if (fd_spans_overlap(&own, &other)) {
                return true;
            }
        }
    }
    return false;
}

/* Returns how many of the inputs differ, or -1 if that is not by packed numbers. */
static int follow_inputs(packing_search *search, const fd_node *a, const fd_node *b) {
    if (!a || !b || a->op->access_count != b->op->access_count ||
        fd_mix_arguments(0, a->op) != fd_mix_arguments(0, b->op)) {
        return -1;
    }
    int differing = 0;
    for (uint32_t i = 0; i < a->op->access_count; i++) {
        fd_value *const reads[] = {&a->values[i], &b->values[i]};
        if (reads[0]->access->use != FD_READS ||
            !fd_values_differ(reads[0]->access, reads[1]->access)) {
            continue;
        }
        differing++;
        if (!is_plain_number(search->flow, reads[0]) || !is_plain_number(search->flow, reads[1])) {
            FD_PUSH(search->flow->arena, search->reads, (fd_pair){{reads[0], reads[1]}});
        } else if (!fd_node_is(a, FD_OP_JOINS) && fd_kind_of(a) != FD_LAUNCH) {
            return -1;
        }
    }
    return differing;
}

/* In a wide collective, the first few ranks stand for all. */
static bool follow_collective(packing_search *search, fd_value *const results[2]) {
    const fd_node *const launches[] = {fd_linked(results[0]->node), fd_linked(results[1]->node)};
    if (!launches[0] || !launches[1] || !launches[0]->op->extras->collective ||
        !launches[1]->op->extras->collective) {
        return false;
    }
    const fd_rank_traces members = fd_sources_of_launch(launches[0]);
    bool has_source = false;
    for (size_t i = 0; i < members.count && i < MOST_RANKS_FOLLOWED; i++) {
        fd_rank_trace *member = members.items[i];
        const int differing = member->partner
                                  ? follow_inputs(search, fd_contribution(launches[0], member),
                                                  fd_contribution(launches[1], member->partner))
                                  : -1;
        if (differing < 0) {
            return false;
        }
        has_source |= differing > 0;
    }
    return has_source;
}

static bool follow_writes(packing_search *search, fd_value *const writes[2], const fd_values *all) {
    const fd_node *a = writes[0]->node;
    const fd_node *b = writes[1]->node;
    if (!is_from_weights(writes[0]) && !is_from_weights(writes[1])) {
        return writes[0]->access->layout->elements <= FD_MOST_PACKED_NUMBERS &&
               !overwrites_result(search->flow->arena, writes[0], all);
    }
    if (fd_keys_of(a)->name != fd_keys_of(b)->name) {
        return false;
    }
    if (fd_kind_of(a) == FD_WAIT) {
        return follow_collective(search, writes);
    }
    return ((a->op->site->traits & FD_COPIES) || fd_node_is(a, FD_OP_JOINS) ||
            fd_node_is(a, FD_OP_AVERAGES)) &&
           follow_inputs(search, a, b) > 0;
}

static bool follow_reads(packing_search *search, const fd_pair *reads) {
    const fd_values a = fd_sources_of(search->flow, reads->sides[0]).writes;
    const fd_values b = fd_sources_of(search->flow, reads->sides[1]).writes;
    if (a.count != b.count ||
        reads->sides[0]->access->layout->type_key != reads->sides[1]->access->layout->type_key) {
        return false;
    }
    bool has_source = false;
    for (size_t i = 0; i < a.count; i++) {
        fd_value *const writes[] = {a.items[i], b.items[i]};
        if (!fd_values_differ(writes[0]->access, writes[1]->access)) {
            continue;
        }
        has_source = true;
        const uint64_t key = fd_mix((uintptr_t)writes[0], (uintptr_t)writes[1]);
        if (!fd_map_put(search->flow->arena, &search->seen, key, 1) &&
            !follow_writes(search, writes, &a)) {
            return false;
        }
    }
    return has_source;
}

bool fd_differs_only_by_packed_numbers(fd_flow *flow, const fd_pair *read_out) {
    packing_search search = {.flow = flow};
    FD_PUSH(flow->arena, search.reads, *read_out);
    for (size_t next = 0; next < search.reads.count; next++) {
        const fd_pair reads = search.reads.items[next];
        if (next == MOST_PAIRS_FOLLOWED || !follow_reads(&search, &reads)) {
            return false;
        }
    }
    return true;
}

bool fd_stops_at_packed_numbers(void *context, fd_value *const reads[2], const fd_query *query) {
    (void)query;
    fd_walk *walk = context;
    const fd_op *op = reads[0]->node->op;
    return op->reads_weights && fd_node_is(reads[0]->node, FD_OP_JOINS) &&
           op->accesses[op->access_count - 1].layout->elements <= FD_MOST_PACKED_NUMBERS &&
           fd_values_differ(reads[0]->access, reads[1]->access) &&
           is_plain_number(&walk->flow, reads[0]) && is_plain_number(&walk->flow, reads[1]);
}

bool fd_holds_packed_number(fd_walk *walk, const fd_pair *read_out) {
    const fd_values a = fd_sources_of(&walk->flow, read_out->sides[0]).writes;
    const fd_values b = fd_sources_of(&walk->flow, read_out->sides[1]).writes;
    if (a.count != 1 || b.count != 1) {
        return false;
    }
    const fd_node *const joins[] = {a.items[0]->node, b.items[0]->node};
    for (uint32_t i = 0; i < joins[0]->op->access_count && i < joins[1]->op->access_count; i++) {
        fd_value *const reads[] = {&joins[0]->values[i], &joins[1]->values[i]};
        if (reads[0]->access->use == FD_READS && reads[1]->access->use == FD_READS &&
            fd_stops_at_packed_numbers(walk, reads, NULL)) {
            return true;
        }
    }
    return false;
}
