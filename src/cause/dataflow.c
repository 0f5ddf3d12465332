#include "cause/dataflow.h"

#include "base/hash.h"
#include "base/text.h"

/* A buffer that gets one row in each step would otherwise load the whole run. */
enum { MOST_STEPS_BACK = 64, MOST_WRITES_TRIED = 1 << 16 };

static fd_value *last_write_before_step(const fd_value *latest, fd_sources *sources) {
    const int64_t step = latest->access->earlier_step;
    if (step < 0) {
        return NULL;
    }
    fd_track *track = fd_track_of(latest->node);
    const fd_page *page = fd_track_page(track, step + track->cohort->shift);
    const uint64_t index = page ? fd_map_get(&page->last_writes, latest->access->storage) : 0;
    sources->is_lost |= !index;
    sources->is_cut_off |= !page;
    return index ? &page->values[index - 1] : NULL;
}

/* Takes the write's bytes from those still wanted. Returns whether it had any of them. */
static bool take_bytes(fd_flow *flow, const fd_value *read, const fd_value *write, bool *is_exact) {
    if (!fd_span_overlaps(fd_access_hull(read->access), fd_access_hull(write->access))) {
        return false;
    }
    if (fd_same_view(read->access, write->access)) {
        flow->wanted.count = 0;
        return true;
    }
    const bool is_known = fd_access_spans(flow->arena, write->access, &flow->written);
    if (!fd_spans_overlap(&flow->wanted, &flow->written)) {
        return false;
    }
    *is_exact &= is_known;
    if (is_known) {
        fd_spans_subtract(flow->arena, &flow->wanted, &flow->written, &flow->rest);
        const fd_spans taken_from = flow->wanted;
        flow->wanted = flow->rest;
        flow->rest = taken_from;
    }
    return true;
}

fd_sources fd_sources_of(fd_flow *flow, fd_value *read) {
    fd_sources sources = {0};
    if (read->access->use == FD_WRITES) {
        FD_PUSH(flow->arena, sources.writes, read);
        return sources;
    }
    if (!read->access->storage) {
        sources.is_lost = true;
        return sources;
    }
    bool is_exact = fd_access_spans(flow->arena, read->access, &flow->wanted);
    const fd_value *latest = read;
    for (int steps = 0, tried = 0; flow->wanted.count; tried++) {
        fd_value *write = latest->previous_write;
        if (tried == MOST_WRITES_TRIED || (!write && steps++ == MOST_STEPS_BACK)) {
            sources.is_lost = true;
            break;
        }
        write = write ? write : last_write_before_step(latest, &sources);
        if (!write) {
            sources.has_gap = is_exact && !sources.is_lost;
            break;
        }
        if (take_bytes(flow, read, write, &is_exact)) {
            if (fd_kind_of(write->node) != FD_ALLOCATE) {
                FD_PUSH(flow->arena, sources.writes, write);
            } else if (is_exact) {
                sources.allocation = write;
            }
        }
        latest = write;
    }
    return sources;
}

bool fd_is_list_op(const fd_node *node) {
    const char *name = fd_name_of(node);
    return fd_starts_with(name, "aten::_foreach_") ||
           fd_is_one_of(name, "aten::_fused_adam_ aten::_fused_adamw_ aten::_fused_sgd_ "
                              "aten::_fused_adagrad_");
}

fd_values fd_inputs_of(fd_arena *arena, const fd_value *write) {
    const fd_node *node = write->node;
    const bool by_index = write->access->slot != FD_HIDDEN_SLOT && fd_is_list_op(node);
    fd_values inputs = {0};
    for (uint32_t i = 0; i < node->op->access_count; i += node->values[i].siblings) {
        fd_value *first = &node->values[i];
        if (first->access->use != FD_READS && first->access->use != FD_VIEW_BASE) {
            continue;
        }
        if (by_index && first->siblings == write->siblings) {
            FD_PUSH(arena, inputs, first + write->position);
            continue;
        }
        for (uint32_t k = 0; k < first->siblings; k++) {
            FD_PUSH(arena, inputs, first + k);
        }
    }
    return inputs;
}

fd_value *fd_copied_from(const fd_value *write) {
    const fd_node *node = write->node;
    if (!(node->op->site->traits & FD_COPIES) || !node->op->access_count) {
        return NULL;
    }
    fd_value *first = node->values;
    if (first->access->use != FD_READS || first->siblings != write->siblings) {
        return NULL;
    }
    fd_value *read = first + write->position;
    return fd_same_value(read->access, write->access) ? read : NULL;
}

fd_node *fd_linked(const fd_node *node) {
    return node->op->link ? fd_track_node(fd_track_of(node), node->op->link) : NULL;
}

/* Equal for all the launches of one collective, and for a send and its receive. */
static uint64_t meeting_key(const fd_collective *collective) {
    const uint64_t key = fd_mix(fd_hash_string(collective->group), collective->sequence);
    if (collective->pattern != FD_SEND && collective->pattern != FD_RECEIVE) {
        return key;
    }
    const uint32_t ends[] = {collective->group_rank, (uint32_t)collective->peer};
    const int sender = collective->pattern == FD_RECEIVE;
    return fd_mix(fd_mix(fd_mix(key, ends[sender]), ends[1 - sender]), (uint32_t)collective->tag);
}

static fd_node *find_launch(fd_track *track, int64_t step, uint64_t key) {
    const fd_step_entry *entry = fd_track_entry(track, step);
    const bool may_launch =
        entry && (entry->summary.ending == FD_CUT || entry->summary.kinds & 1U << FD_LAUNCH);
    fd_page *page = may_launch ? fd_track_page(track, step) : NULL;
    if (!page) {
        return NULL;
    }
    if (!page->launches.capacity) {
        for (size_t i = 0; i < page->step.op_count; i++) {
            const fd_collective *collective = page->nodes[i].op->collective;
            if (collective) {
                fd_map_put(&page->step.arena, &page->launches, meeting_key(collective), i + 1);
            }
        }
    }
    const uint64_t index = fd_map_get(&page->launches, key);
    return index ? &page->nodes[index - 1] : NULL;
}

fd_launches fd_contributors(fd_arena *arena, fd_node *launch, bool *is_complete) {
    /* The stages of a pipeline are not always in the same step. */
    static const int nearby_steps[] = {0, -1, 1};
    const fd_collective *collective = launch->op->collective;
    const bool has_one = collective->pattern == FD_RECEIVE || collective->pattern == FD_BROADCAST;
    const size_t expected = has_one ? 1 : collective->group_size;
    const fd_cohort *cohort = fd_track_of(launch)->cohort;
    const uint64_t key = meeting_key(collective);
    fd_launches found = {0};
    for (size_t near = 0; near < FD_COUNT(nearby_steps) && found.count < expected; near++) {
        for (size_t i = 0; i < cohort->tracks.count && found.count < expected; i++) {
            fd_node *member = find_launch(cohort->tracks.items[i],
                                          launch->page->number + nearby_steps[near], key);
            if (member &&
                (!has_one || member->op->collective->group_rank == (uint32_t)collective->peer)) {
                FD_PUSH(arena, found, member);
            }
        }
    }
    *is_complete = found.count == expected;
    return found;
}
