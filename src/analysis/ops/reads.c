/* Two reads differ. Either a write that they see differs too, and the walk goes on there; or other
 * ops wrote them; or they look at different parts of the same data; or the memory changed. */
#include "analysis/ops/walk.h"

enum { LONGEST_COPY_CHAIN = 16, MOST_ANCESTORS = 4096 };

typedef struct reading {
    fd_value *reads[2];
    fd_sources sources[2];
} reading;

static fd_value *sole_write(const fd_sources *sources) {
    return sources->writes.count == 1 && !sources->allocation && !sources->has_gap
               ? sources->writes.items[0]
               : NULL;
}

/* The write that the read sees all of, unchanged. */
static fd_value *whole_write(const reading *now, int side) {
    fd_value *write = sole_write(&now->sources[side]);
    const fd_access *read = now->reads[side]->access;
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

static bool changed_unseen(const reading *now, int side) {
    const fd_value *write = sole_write(&now->sources[side]);
    const fd_access *read = now->reads[side]->access;
    return write && fd_has_digest(read) && fd_has_digest(write->access) &&
           fd_same_view(read, write->access) && read->digest != write->access->digest;
}

static bool descends_from(fd_walk *walk, fd_value *write, const fd_node *ancestor) {
    if (!ancestor || fd_trace_of(ancestor) != fd_trace_of(write->node) ||
        ancestor->op->serial >= write->node->op->serial) {
        return false;
    }
    const uint64_t stamp = ++walk->stamp;
    fd_values pending = {0};
    FD_PUSH(&walk->scratch, pending, write);
    for (size_t next = 0; next < pending.count && next < MOST_ANCESTORS; next++) {
        const fd_values inputs = fd_inputs_of(&walk->scratch, pending.items[next]);
        for (size_t i = 0; i < inputs.count; i++) {
            const fd_values writes = fd_sources_of(&walk->flow, inputs.items[i]).writes;
            for (size_t k = 0; k < writes.count; k++) {
                fd_node *node = writes.items[k]->node;
                if (node == ancestor) {
                    return true;
                }
                if (node->stamp != stamp && node->op->serial > ancestor->op->serial) {
                    node->stamp = stamp;
                    FD_PUSH(&walk->scratch, pending, writes.items[k]);
                }
            }
        }
    }
    return false;
}

static bool is_unchanged(const fd_value *write) {
    const fd_value *counterpart = fd_counterpart(write);
    return counterpart && fd_same_value(write->access, counterpart->access);
}

static bool is_same_draw(const fd_op *a, const fd_op *b) {
    return a->draw && b->draw && fd_mix_arguments(0, a) == fd_mix_arguments(0, b);
}

/* Two writes that feed the same read play the same part, whatever the alignment made of them. The
 * exception is an op that ran once more on one side, on top of its partner's result. */
static bool correspond(fd_walk *walk, fd_value *a, fd_value *b) {
    if (fd_same_value(a->access, b->access) || (fd_is_entry(a->node) && fd_is_entry(b->node)) ||
        (fd_copied_from(a) && fd_copied_from(b))) {
        return true;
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
        /* One run has gone on updating what the other left as it was. */
        return x->near == y->near && a->node->op->draw && b->node->op->draw;
    }
    /* An optimizer's ops are paired by the names of their tensors, which is as sure as can be. */
    if (a->node->op->site->phase == FD_OPTIMIZER && is_unchanged(a) && is_unchanged(b)) {
        return false;
    }
    const bool is_plausible = x->near == y->near ||
                              (!fd_sure_partner(a->node) && !fd_sure_partner(b->node)) ||
                              is_same_draw(a->node->op, b->node->op);
    return is_plausible && !descends_from(walk, b, partner_a) && !descends_from(walk, a, partner_b);
}

static void look_up(fd_walk *walk, reading *now, int side, fd_value *read) {
    now->reads[side] = read;
    now->sources[side] = fd_sources_of(&walk->flow, read);
}

/* Where a copy or a reloaded checkpoint got its values, if the read sees all of one. */
static fd_value *original_of(fd_walk *walk, const reading *now, int side, const fd_query *why) {
    const fd_value *write = whole_write(now, side);
    if (!write) {
        return NULL;
    }
    if (fd_is_entry(write->node)) {
        const fd_value *other = sole_write(&now->sources[1 - side]);
        return other && fd_is_entry(other->node) ? NULL : fd_earlier_twin(write);
    }
    fd_value *original = fd_copied_from(write);
    return original && !fd_blame_race(walk, write->node, why) ? original : NULL;
}

/* A copy that only one run makes changes nothing, so look at what it copied. */
static void skip_lone_copies(fd_walk *walk, reading *now, const fd_query *why) {
    for (int skipped = 0; skipped < LONGEST_COPY_CHAIN; skipped++) {
        fd_value *a = sole_write(&now->sources[0]);
        fd_value *b = sole_write(&now->sources[1]);
        if (a && b && correspond(walk, a, b)) {
            return;
        }
        int side = 0;
        fd_value *original = original_of(walk, now, side, why);
        original = original ? original : original_of(walk, now, ++side, why);
        if (!original) {
            return;
        }
        look_up(walk, now, side, original);
    }
}

static bool overwrites_value_of(fd_walk *walk, const fd_value *write, const fd_value *other) {
    fd_access access = *write->access;
    fd_value before = *write;
    access.use = FD_READS;
    before.access = &access;
    const fd_sources sources = fd_sources_of(&walk->flow, &before);
    const fd_value *earlier = sole_write(&sources);
    return earlier && earlier->access->digest && fd_same_value(earlier->access, other->access);
}

/* Ranks come by one value in different ways, as the two ends of a broadcast do. If one of them then
 * overwrites it, how the other got it is beside the point. */
static bool drop_shared_past(fd_walk *walk, reading *now) {
    fd_value *const writes[] = {sole_write(&now->sources[0]), sole_write(&now->sources[1])};
    for (int side = 0; side < 2 && writes[0] && writes[1]; side++) {
        if (!fd_sure_partner(writes[side]->node) &&
            fd_values_differ(writes[0]->access, writes[1]->access) &&
            overwrites_value_of(walk, writes[side], writes[1 - side])) {
            now->sources[1 - side].writes.count = 0;
            return true;
        }
    }
    return false;
}

static int64_t offset_within(const fd_value *read, const fd_value *write) {
    return read->access->offset - write->access->offset;
}

/* Pairs the writes that the two reads see, and leaves the others in `alone`. */
static fd_pairs match_writes(fd_walk *walk, const reading *now, fd_values alone[2]) {
    fd_arena *arena = &walk->scratch;
    const fd_values *a = &now->sources[0].writes;
    const fd_values *b = &now->sources[1].writes;
    fd_map by_place = {0};
    fd_map by_address = {0};
    const bool has_choice = a->count > 1 || b->count > 1;
    for (size_t k = b->count; has_choice && k-- > 0;) {
        fd_map_put(arena, &by_place, (uint64_t)offset_within(now->reads[1], b->items[k]), k + 1);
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
                          : fd_map_get(&by_place, (uint64_t)offset_within(now->reads[0], write));
        }
        if (found && !is_taken[found - 1] && correspond(walk, write, b->items[found - 1])) {
            is_taken[found - 1] = true;
            FD_PUSH(arena, pairs, (fd_pair){{write, b->items[found - 1]}});
        } else {
            FD_PUSH(arena, alone[0], write);
        }
    }
    for (size_t k = 0; k < b->count; k++) {
        if (!is_taken[k]) {
            FD_PUSH(arena, alone[1], b->items[k]);
        }
    }
    return pairs;
}

static bool sit_alike(const reading *now, const fd_pair *writes) {
    return offset_within(now->reads[0], writes->sides[0]) ==
               offset_within(now->reads[1], writes->sides[1]) &&
           fd_same_arrangement(now->reads[0]->access->layout, now->reads[1]->access->layout) &&
           fd_same_arrangement(writes->sides[0]->access->layout, writes->sides[1]->access->layout);
}

/* A gradient is a slice of a bucket, and the two runs may have filled their buckets differently. */
static bool is_part_of_reduction(const reading *now, const fd_pair *writes) {
    bool is_part = false;
    for (int side = 0; side < 2; side++) {
        const fd_value *write = writes->sides[side];
        const fd_node *launch = fd_kind_of(write->node) == FD_WAIT ? fd_linked(write->node) : NULL;
        const fd_collective *collective = launch ? launch->op->collective : NULL;
        if (!collective || !sole_write(&now->sources[side]) ||
            (collective->pattern != FD_ELEMENTWISE && collective->pattern != FD_BROADCAST)) {
            return false;
        }
        is_part |= now->reads[side]->access->layout->elements < write->access->layout->elements;
    }
    return is_part;
}

static void measure_reads(fd_walk *walk, const reading *now, fd_answer *answer) {
    answer->error = fd_relative_error(now->reads[0]->access, now->reads[1]->access);
    fd_value *a = whole_write(now, 0);
    fd_value *b = whole_write(now, 1);
    if (isnan(answer->error) && a && b) {
        answer->error = fd_error_between(walk, a, b);
    }
    answer->error_is_whole = !isnan(answer->error);
}

/* Returns whether any of the writes differ. */
static bool follow_writes(fd_walk *walk, const reading *now, const fd_pairs *pairs,
                          const fd_query *why, fd_answer *answer) {
    bool any_differs = false;
    double error = 0;
    for (size_t i = 0; i < pairs->count; i++) {
        fd_value *const *writes = pairs->items[i].sides;
        const bool is_unknown_entry =
            fd_is_entry(writes[0]->node) && !fd_has_digest(writes[0]->access) && answer->differs;
        if (!fd_values_differ(writes[0]->access, writes[1]->access) && !is_unknown_entry) {
            continue;
        }
        any_differs = true;
        error = fd_worse(error, fd_error_between(walk, writes[0], writes[1]));
        if (is_part_of_reduction(now, &pairs->items[i])) {
            fd_cross_collective(walk, writes, now->reads, why);
        } else {
            fd_follow(walk, writes[0], writes[1], why->downstream);
        }
    }
    if (any_differs && !answer->error_is_whole) {
        answer->error = error;
        /* A transpose has the error of what it transposes. */
        answer->error_is_whole = pairs->count == 1 && sit_alike(now, pairs->items) &&
                                 now->reads[0]->access->layout->elements ==
                                     pairs->items[0].sides[0]->access->layout->elements;
    }
    return any_differs;
}

/* The data differs a little, and the two runs also take different parts of it. */
static bool is_jump_by_view(const reading *now, const fd_pair *writes, const fd_query *why) {
    const fd_value *a = writes->sides[0];
    const fd_value *b = writes->sides[1];
    return why->is_sole && fd_kind_of(a->node) == FD_COMPUTE &&
           fd_same_arrangement(a->access->layout, b->access->layout) && !sit_alike(now, writes) &&
           fd_is_jump(fd_relative_error(a->access, b->access), why->effect,
                      a->access->layout->dtype);
}

static void blame_reads(fd_walk *walk, const reading *now, const fd_pairs *pairs,
                        const fd_query *why) {
    const fd_sources *sources = now->sources;
    if (sources[0].is_lost || sources[1].is_lost) {
        fd_blame_nothing(walk, now->reads, why);
        return;
    }
    if (!pairs->count || sources[0].has_gap || sources[1].has_gap) {
        fd_blame_entry(walk, now->reads, why);
        return;
    }
    for (size_t i = 0; i < pairs->count; i++) {
        if (!sit_alike(now, &pairs->items[i])) {
            fd_blame_view(walk, now->reads, pairs->items[i].sides, why);
            return;
        }
    }
    fd_blame_unseen_write(walk, now->reads, pairs->items[0].sides, -1, why);
}

fd_answer fd_explain_reads(fd_walk *walk, fd_value *a, fd_value *b, const fd_query *why) {
    fd_answer answer = {.differs = fd_values_differ(a->access, b->access)};
    if (fd_stops_at(walk, (fd_value *const[]){a, b}, why)) {
        return (fd_answer){.differs = true, .error = NAN};
    }
    reading now;
    look_up(walk, &now, 0, a);
    look_up(walk, &now, 1, b);
    measure_reads(walk, &now, &answer);
    if (!fd_dtype_is_float(a->access->layout->dtype)) {
        /* One wrong index or flag can change a result by any amount. */
        answer.error = NAN;
    }
    if (walk->report->question != FD_ASKED_REPLICAS || !drop_shared_past(walk, &now)) {
        skip_lone_copies(walk, &now, why);
    }

    fd_values alone[2] = {{0}, {0}};
    const fd_pairs pairs = match_writes(walk, &now, alone);
    const double measured = answer.error;
    const bool writes_differ = follow_writes(walk, &now, &pairs, why, &answer);
    if (!fd_dtype_is_float(a->access->layout->dtype)) {
        answer.error = NAN;
    }
    const fd_value *allocation =
        now.sources[0].allocation ? now.sources[0].allocation : now.sources[1].allocation;
    const bool changed[2] = {changed_unseen(&now, 0), changed_unseen(&now, 1)};
    if (allocation && answer.differs && now.reads[0]->access->use == FD_READS) {
        answer.unwritten = fd_unwritten_candidate(walk, now.reads, allocation, why);
        answer.error = NAN;
    } else if (changed[0] != changed[1]) {
        fd_value *const writes[] = {sole_write(&now.sources[0]), sole_write(&now.sources[1])};
        fd_blame_unseen_write(walk, now.reads, writes, changed[1], why);
        answer.error = NAN;
    } else if ((alone[0].count && now.sources[1].is_cut_off) ||
               (alone[1].count && now.sources[0].is_cut_off)) {
        fd_blame_nothing(walk, now.reads, why);
    } else if (alone[0].count || alone[1].count) {
        fd_blame_code_path(walk, now.reads, alone, measured, why);
        answer.error = measured;
    } else if (!writes_differ && answer.differs) {
        blame_reads(walk, &now, &pairs, why);
    } else if (pairs.count == 1 && is_jump_by_view(&now, pairs.items, why)) {
        fd_blame_view(walk, now.reads, pairs.items[0].sides, why);
    }
    answer.differs |= writes_differ || alone[0].count || alone[1].count;
    return answer;
}
