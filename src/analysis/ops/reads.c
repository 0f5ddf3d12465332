/* Why two reads differ.
 *
 * A read sees the earlier writes to its bytes: one for an ordinary tensor, many for a bucket or a
 * tensor that was filled in pieces. The writes that the two reads see are paired. Usually a pair
 * differs, and the walk goes on there. If some write has no counterpart, the code path differs. If
 * all pairs agree, the difference arose between the write and the read: the reads look at different
 * parts of the data, or the memory changed. fd_explain_reads lists the cases. */
#include "align/steps.h"
#include "analysis/ops/rules.h"

/* Both bound the time that one read takes. */
enum { LONGEST_COPY_CHAIN = 16, MOST_ANCESTORS = 4096 };

typedef struct read_pair {
    fd_value *reads[2];
    fd_sources sources[2];
} read_pair;

/* The one write that accounts for all of the read, or NULL. */
static fd_value *sole_write(const fd_sources *sources) {
    return sources->writes.count == 1 && !sources->allocation && !sources->has_gap
               ? sources->writes.items[0]
               : NULL;
}

/* The write that the read sees all of, unchanged. */
static fd_value *whole_write(const read_pair *pair, int side) {
    fd_value *write = sole_write(&pair->sources[side]);
    const fd_access *read = pair->reads[side]->access;
    if (!write) {
        return NULL;
    }
    if (read->layout->global_shape) {
        return read->offset == write->access->offset &&
                       fd_same_arrangement(read->layout, write->access->layout)
                   ? write
                   : NULL;
    }
    return fd_same_view(read, write->access) &&
                   (!fd_has_digest(read) || read->digest == write->access->digest)
               ? write
               : NULL;
}

/* Whether a read has other contents than the write of the very same elements. */
static bool changed_unseen(const read_pair *pair, int side) {
    const fd_value *write = sole_write(&pair->sources[side]);
    const fd_access *read = pair->reads[side]->access;
    return write && fd_has_digest(read) && fd_has_digest(write->access) &&
           fd_same_view(read, write->access) && read->digest != write->access->digest;
}

/* A read stands for itself, and a checkpoint for what was saved. */
static fd_values reads_behind(fd_walk *walk, fd_value *value) {
    const bool is_write = value->access->use == FD_WRITES;
    if (is_write && !fd_is_entry(value->node)) {
        return fd_feeding_reads(walk, value);
    }
    fd_value *read = is_write ? fd_earlier_copy(value) : value;
    fd_values reads = {0};
    if (read) {
        FD_PUSH(walk->scratch, reads, read);
    }
    return reads;
}

fd_descent fd_descent_of(fd_walk *walk, fd_value *value, const fd_node *ancestor) {
    if (!ancestor || fd_trace_of(ancestor) != fd_trace_of(value->node) ||
        ancestor->op->serial >= value->node->op->serial) {
        return FD_DOES_NOT_DESCEND;
    }
    const uint32_t stamp = ++walk->stamp;
    fd_values pending = {0};
    FD_PUSH(walk->scratch, pending, value);
    size_t next = 0;
    for (; next < pending.count && next < MOST_ANCESTORS; next++) {
        const fd_values inputs = reads_behind(walk, pending.items[next]);
        for (size_t i = 0; i < inputs.count; i++) {
            const fd_values writes = fd_sources_of(&walk->flow, inputs.items[i]).writes;
            for (size_t k = 0; k < writes.count; k++) {
                fd_node *node = writes.items[k]->node;
                if (node == ancestor) {
                    return FD_DESCENDS;
                }
                if (node->stamp != stamp && node->op->serial > ancestor->op->serial) {
                    /* Each result of a list op has inputs of its own. */
                    node->stamp = fd_is_list_op(node) ? node->stamp : stamp;
                    FD_PUSH(walk->scratch, pending, writes.items[k]);
                }
            }
        }
    }
    return next < pending.count ? FD_MAY_DESCEND : FD_DOES_NOT_DESCEND;
}

/* Whether the write agrees with its aligned counterpart. */
static bool is_unchanged(const fd_value *write) {
    const fd_value *counterpart = fd_counterpart(write);
    return counterpart && fd_same_value(write->access, counterpart->access);
}

/* If the other side loads the same tensor from a file, the file is not what differs. */
static bool is_loaded_by_both(const fd_value *entry) {
    return fd_node_is(entry->node, FD_OP_FROM_WORKER) && entry->node->op->site->phase != FD_DATA &&
           is_unchanged(entry);
}

/* Whether neither of two entries brings in other data: one repeats an earlier value of its run, and
 * both runs have the other. */
static bool is_only_reloaded(const fd_value *entry, const fd_value *other) {
    return is_unchanged(other) && !fd_earlier_copy(other) && fd_earlier_copy(entry);
}

/* Whether the op lies in a step that ended late, and the other op in the next. */
static bool is_parted_from(const fd_node *node, const fd_node *other) {
    const int64_t step = node->graph->number;
    const fd_phase phase = node->op->site->phase;
    return (phase == FD_OTHER || phase == FD_FORWARD) && other->graph->number == step + 1 &&
           fd_ended_late(fd_trace_of(node), step);
}

static bool is_same_draw(const fd_op *a, const fd_op *b) {
    return a->extras->draw && b->extras->draw && fd_mix_arguments(0, a) == fd_mix_arguments(0, b);
}

/* Whether two calls of one line, each of which agrees with its own partner, feed the reads in
 * opposite orders. In later steps the values differ anyway, so the two calls are remembered. */
static bool are_swapped(fd_walk *walk, fd_value *a, fd_value *b) {
    const uint32_t calls[] = {fd_call_number(a->node), fd_call_number(b->node)};
    const uint64_t key =
        fd_mix(fd_keys_of(a->node)->full + calls[0], fd_keys_of(b->node)->full + calls[1]);
    if (is_unchanged(a) && is_unchanged(b) && calls[0] == fd_call_number(fd_partner(a->node)) &&
        calls[1] == fd_call_number(fd_partner(b->node))) {
        fd_map_put(walk->arena, &walk->reordered, key, 1);
    }
    return fd_map_get(&walk->reordered, key);
}

/* Whether two writes that feed the two reads are to be compared with each other. Feeding the same
 * read is better evidence than the alignment, so two ops of one name usually correspond even if
 * they are not partners. They do not if one side ran the op once more, on top of the result of the
 * other's partner. */
static bool correspond(fd_walk *walk, fd_value *a, fd_value *b) {
    if (fd_same_value(a->access, b->access) || (fd_copied_from(a) && fd_copied_from(b))) {
        return true;
    }
    if (fd_is_entry(a->node) && fd_is_entry(b->node)) {
        return (!is_loaded_by_both(a) || !is_loaded_by_both(b)) && !is_only_reloaded(a, b) &&
               !is_only_reloaded(b, a);
    }
    const fd_site_keys *x = fd_keys_of(a->node);
    const fd_site_keys *y = fd_keys_of(b->node);
    if (x->name != y->name) {
        return false;
    }
    const bool is_same_output = a->access->slot == b->access->slot &&
                                (a->position == b->position || fd_is_list_op(a->node));
    fd_node *partner_a = fd_partner(a->node);
    fd_node *partner_b = fd_partner(b->node);
    if (fd_kind_of(a->node) == FD_WAIT || (partner_a == b->node && is_same_output)) {
        return true;
    }
    if (partner_a == b->node) {
        /* An op that threw, or was given `out`, has its result in another slot. */
        return a->access->slot != b->access->slot &&
               (a->access->slot >= FD_RESULT_SLOT || b->access->slot >= FD_RESULT_SLOT);
    }
    if (a->node->graph->number != b->node->graph->number && fd_partner_graph(a->node->graph) &&
        fd_partner_graph(b->node->graph)) {
        /* The writes are of different steps: one side went on updating a tensor that the other left
         * alone. Only two draws at one place still correspond, and two ops that a late end of a
         * step has parted. */
        return (x->near == y->near && a->node->op->extras->draw && b->node->op->extras->draw) ||
               (x->near == y->near &&
                (is_parted_from(a->node, b->node) || is_parted_from(b->node, a->node)));
    }
    /* An optimizer's ops are aligned by the names of their tensors, which is reliable. If each
     * write agrees with its own partner, these two belong to different parameters. */
    if (a->node->op->site->phase == FD_OPTIMIZER ? is_unchanged(a) && is_unchanged(b)
                                                 : are_swapped(walk, a, b)) {
        return false;
    }
    /* In a loop over tokens, the alignment may have paired other turns whose values are equal by
     * chance. */
    if (x->full == y->full && fd_call_number(a->node) == fd_call_number(b->node)) {
        return true;
    }
    const bool is_plausible = x->near == y->near ||
                              (!fd_sure_partner(a->node) && !fd_sure_partner(b->node)) ||
                              is_same_draw(a->node->op, b->node->op);
    return is_plausible && fd_descent_of(walk, b, partner_a) != FD_DESCENDS &&
           fd_descent_of(walk, a, partner_b) != FD_DESCENDS;
}

static void find_sources(fd_walk *walk, read_pair *pair, int side, fd_value *read) {
    pair->reads[side] = read;
    pair->sources[side] = fd_sources_of(&walk->flow, read);
}

/* Where a copy or a reloaded checkpoint got its values, if the read sees all of one. */
static fd_value *original_of(fd_walk *walk, const read_pair *pair, int side,
                             const fd_query *query) {
    const fd_value *write = whole_write(pair, side);
    if (!write) {
        return NULL;
    }
    if (fd_is_entry(write->node)) {
        const fd_value *other = sole_write(&pair->sources[1 - side]);
        return other && fd_is_entry(other->node) && !is_only_reloaded(write, other)
                   ? NULL
                   : fd_earlier_copy(write);
    }
    fd_value *original = fd_copied_from(write);
    return original && !fd_blame_race(walk, write->node, query) ? original : NULL;
}

/* A copy that only one run makes changes nothing, so look at what it copied. */
static void skip_lone_copies(fd_walk *walk, read_pair *pair, const fd_query *query) {
    for (int skipped = 0; skipped < LONGEST_COPY_CHAIN; skipped++) {
        fd_value *a = sole_write(&pair->sources[0]);
        fd_value *b = sole_write(&pair->sources[1]);
        if (a && b && correspond(walk, a, b)) {
            return;
        }
        int side = 0;
        fd_value *original = original_of(walk, pair, side, query);
        original = original ? original : original_of(walk, pair, ++side, query);
        if (!original) {
            return;
        }
        find_sources(walk, pair, side, original);
    }
}

/* Whether the memory held the value of `other` just before `write`. */
static bool overwrites_value_of(fd_walk *walk, const fd_value *write, const fd_value *other) {
    fd_access access = *write->access;
    fd_value before = *write;
    access.use = FD_READS;
    before.access = &access;
    const fd_sources sources = fd_sources_of(&walk->flow, &before);
    const fd_value *earlier = sole_write(&sources);
    /* Zeros are equal by chance, unless one op of both sides made them. */
    return earlier && (earlier->access->digest || fd_counterpart(other) == earlier) &&
           fd_same_value(earlier->access, other->access);
}

/* Two ranks can get one value through different ops, as the two ends of a broadcast do. If one rank
 * then overwrites it, that write is the difference. Forget the other rank's write, so that it is
 * not taken for another code path. Returns whether it did. */
static bool drop_overwritten_source(fd_walk *walk, read_pair *pair) {
    fd_value *const writes[] = {sole_write(&pair->sources[0]), sole_write(&pair->sources[1])};
    for (int side = 0; side < 2 && writes[0] && writes[1]; side++) {
        if (!fd_sure_partner(writes[side]->node) &&
            fd_values_differ(writes[0]->access, writes[1]->access) &&
            overwrites_value_of(walk, writes[side], writes[1 - side])) {
            pair->sources[1 - side].writes.count = 0;
            return true;
        }
    }
    return false;
}

/* Both runs set a tensor up alike, and only one then copies other values into it, as when the other
 * forgets to load a state. That copy is the difference, and not what set the tensor up. */
static bool drop_unrestored_source(fd_walk *walk, read_pair *pair) {
    fd_value *const writes[] = {sole_write(&pair->sources[0]), sole_write(&pair->sources[1])};
    for (int side = 0; side < 2 && writes[0] && writes[1]; side++) {
        if (fd_copied_from(writes[side]) && !fd_sure_partner(writes[side]->node) &&
            is_unchanged(writes[!side]) && fd_values_differ(writes[0]->access, writes[1]->access) &&
            overwrites_value_of(walk, writes[side], writes[!side])) {
            pair->sources[!side].writes.count = 0;
            return true;
        }
    }
    return false;
}

static int64_t offset_within(const fd_value *read, const fd_value *write) {
    return read->access->offset - write->access->offset;
}

/* Pairs the writes that the two reads see, and leaves the others in `alone`. */
static fd_pairs match_writes(fd_walk *walk, const read_pair *pair, fd_values unpaired[2]) {
    fd_arena *arena = walk->scratch;
    const fd_values *a = &pair->sources[0].writes;
    const fd_values *b = &pair->sources[1].writes;
    fd_map by_place = {0};
    fd_map by_address = {0};
    const bool has_choice = a->count > 1 || b->count > 1;
    for (size_t k = b->count; has_choice && k-- > 0;) {
        fd_map_put(arena, &by_place, (uint64_t)offset_within(pair->reads[1], b->items[k]), k + 1);
        fd_map_put(arena, &by_address, (uintptr_t)b->items[k], k + 1);
    }
    bool *is_taken = FD_NEW(arena, bool, b->count);
    fd_pairs pairs = {0};
    for (size_t i = 0; i < a->count; i++) {
        fd_value *write = a->items[i];
        size_t found = b->count;
        if (has_choice) {
            found = fd_map_get(&by_address, (uintptr_t)fd_counterpart(write));
            found = found ? found
                          : fd_map_get(&by_place, (uint64_t)offset_within(pair->reads[0], write));
        }
        if (found && !is_taken[found - 1] && correspond(walk, write, b->items[found - 1])) {
            is_taken[found - 1] = true;
            FD_PUSH(arena, pairs, (fd_pair){{write, b->items[found - 1]}});
        } else {
            FD_PUSH(arena, unpaired[0], write);
        }
    }
    for (size_t k = 0; k < b->count; k++) {
        if (!is_taken[k]) {
            FD_PUSH(arena, unpaired[1], b->items[k]);
        }
    }
    return pairs;
}

/* Whether the two reads take the same elements of the two writes. */
static bool reads_same_part(const read_pair *pair, const fd_pair *writes) {
    return offset_within(pair->reads[0], writes->sides[0]) ==
               offset_within(pair->reads[1], writes->sides[1]) &&
           fd_same_arrangement(pair->reads[0]->access->layout, pair->reads[1]->access->layout) &&
           fd_same_arrangement(writes->sides[0]->access->layout, writes->sides[1]->access->layout);
}

/* A gradient is a slice of a bucket, and the two runs may have filled their buckets differently. */
static bool is_part_of_reduction(const read_pair *pair, const fd_pair *writes) {
    bool is_part = false;
    for (int side = 0; side < 2; side++) {
        const fd_value *write = writes->sides[side];
        const fd_node *launch = fd_kind_of(write->node) == FD_WAIT ? fd_linked(write->node) : NULL;
        const fd_collective *collective = launch ? launch->op->extras->collective : NULL;
        if (!collective || !sole_write(&pair->sources[side]) ||
            (collective->pattern != FD_ELEMENTWISE && collective->pattern != FD_BROADCAST)) {
            return false;
        }
        is_part |= pair->reads[side]->access->layout->elements < write->access->layout->elements;
    }
    return is_part;
}

static void measure_reads(fd_walk *walk, const read_pair *pair, fd_read_diff *diff) {
    diff->error = fd_relative_error(pair->reads[0]->access, pair->reads[1]->access);
    fd_value *a = whole_write(pair, 0);
    fd_value *b = whole_write(pair, 1);
    if (isnan(diff->error) && a && b) {
        diff->error = fd_error_between(walk, a, b);
    }
    diff->error_is_whole = !isnan(diff->error);
}

/* Sends the walk on to the pairs of writes that differ, and returns whether there are any. */
static bool follow_writes(fd_walk *walk, const read_pair *pair, const fd_pairs *pairs,
                          const fd_query *query, fd_read_diff *diff) {
    bool any_differs = false;
    double error = 0;
    for (size_t i = 0; i < pairs->count; i++) {
        fd_value *const *writes = pairs->items[i].sides;
        const bool is_unknown_entry =
            fd_is_entry(writes[0]->node) && !fd_has_digest(writes[0]->access) && diff->differs;
        if (!fd_values_differ(writes[0]->access, writes[1]->access) && !is_unknown_entry) {
            continue;
        }
        any_differs = true;
        error = fd_worse(error, fd_error_between(walk, writes[0], writes[1]));
        if (is_part_of_reduction(pair, &pairs->items[i])) {
            fd_explain_collective(walk, writes, pair->reads, query);
        } else {
            fd_follow(walk, writes[0], writes[1], query->downstream);
        }
    }
    if (any_differs && !diff->error_is_whole) {
        diff->error = error;
        /* The error of the writes is that of the reads only if they read all of them, in the same
         * way. */
        diff->error_is_whole = pairs->count == 1 && reads_same_part(pair, pairs->items) &&
                               pair->reads[0]->access->layout->elements ==
                                   pairs->items[0].sides[0]->access->layout->elements;
    }
    return any_differs;
}

/* Whether the writes differ too little to explain the effect, and the reads also take different
 * parts of them. */
static bool is_jump_by_view(const read_pair *pair, const fd_pair *writes, const fd_query *query) {
    const fd_value *a = writes->sides[0];
    const fd_value *b = writes->sides[1];
    return query->is_sole && fd_kind_of(a->node) == FD_COMPUTE &&
           fd_same_arrangement(a->access->layout, b->access->layout) &&
           !reads_same_part(pair, writes) &&
           fd_is_jump(fd_relative_error(a->access, b->access), query->effect,
                      a->access->layout->dtype);
}

/* The reads differ, though the writes that they see agree. */
static void blame_reads(fd_walk *walk, const read_pair *pair, const fd_pairs *pairs,
                        const fd_query *query) {
    const fd_sources *sources = pair->sources;
    if (sources[0].is_lost || sources[1].is_lost) {
        fd_add_dead_end(walk, pair->reads, query);
        return;
    }
    if (!pairs->count || sources[0].has_gap || sources[1].has_gap) {
        fd_blame_entry(walk, pair->reads, query);
        return;
    }
    for (size_t i = 0; i < pairs->count; i++) {
        if (!reads_same_part(pair, &pairs->items[i])) {
            fd_blame_view(walk, pair->reads, pairs->items[i].sides, query);
            return;
        }
    }
    fd_blame_unseen_write(walk, pair->reads, pairs->items[0].sides, -1, query);
}

/* Pairs of writes that differ are always followed. Besides that, the first of these cases holds:
 * 1. Some of the bytes were never written. The caller decides whether that matters.
 * 2. On one side only, the read is not what the last write left: an unseen write.
 * 3. A write has no counterpart, but the other side's search ended at a lost step: a dead end.
 * 4. A write has no counterpart: another code path.
 * 5. All writes agree, and the reads differ. Then, in this order,
 *    a. the search for the writes gave up: a dead end;
 *    b. some bytes are older than any write: the data differed when it entered;
 *    c. the reads take different parts of the writes: another view;
 *    d. the memory changed, on a side that is not known yet: an unseen write.
 * 6. The writes differ slightly, the effect is large, and the views differ: another view.
 * 7. Otherwise the writes that differ explain the reads, and there is no candidate. */
fd_read_diff fd_explain_reads(fd_walk *walk, fd_value *a, fd_value *b, const fd_query *query) {
    fd_read_diff diff = {.differs = fd_values_differ(a->access, b->access)};
    if (fd_stops_at(walk, (fd_value *const[]){a, b}, query)) {
        return (fd_read_diff){.differs = true, .error = NAN};
    }
    if (fd_follow_plain_reads(walk, a, b, query, &diff)) {
        return diff;
    }
    read_pair pair;
    find_sources(walk, &pair, 0, a);
    find_sources(walk, &pair, 1, b);
    measure_reads(walk, &pair, &diff);
    if (!fd_dtype_is_float(a->access->layout->dtype)) {
        /* One wrong index or flag can change a result by any amount. */
        diff.error = NAN;
    }
    if (walk->report->question == FD_ASKED_REPLICAS ? !drop_overwritten_source(walk, &pair)
                                                    : !drop_unrestored_source(walk, &pair)) {
        skip_lone_copies(walk, &pair, query);
    }

    fd_values unpaired[2] = {{0}, {0}};
    const fd_pairs pairs = match_writes(walk, &pair, unpaired);
    const double measured = diff.error;
    const bool writes_differ = follow_writes(walk, &pair, &pairs, query, &diff);
    if (!fd_dtype_is_float(a->access->layout->dtype)) {
        diff.error = NAN;
    }
    const fd_value *allocation =
        pair.sources[0].allocation ? pair.sources[0].allocation : pair.sources[1].allocation;
    const bool changed[2] = {changed_unseen(&pair, 0), changed_unseen(&pair, 1)};
    if (allocation && diff.differs && pair.reads[0]->access->use == FD_READS) {
        diff.unwritten = fd_unwritten_candidate(walk, pair.reads, allocation, query);
        diff.error = NAN;
    } else if (changed[0] != changed[1]) {
        fd_value *const writes[] = {sole_write(&pair.sources[0]), sole_write(&pair.sources[1])};
        fd_blame_unseen_write(walk, pair.reads, writes, changed[1], query);
        diff.error = NAN;
    } else if ((unpaired[0].count && pair.sources[1].is_cut_off) ||
               (unpaired[1].count && pair.sources[0].is_cut_off)) {
        fd_add_dead_end(walk, pair.reads, query);
    } else if (unpaired[0].count || unpaired[1].count) {
        fd_blame_code_path(walk, pair.reads, unpaired, measured, query);
        diff.error = measured;
    } else if (!writes_differ && diff.differs) {
        blame_reads(walk, &pair, &pairs, query);
    } else if (pairs.count == 1 && is_jump_by_view(&pair, pairs.items, query)) {
        fd_blame_view(walk, pair.reads, pairs.items[0].sides, query);
    }
    diff.differs |= writes_differ || unpaired[0].count || unpaired[1].count;
    return diff;
}
