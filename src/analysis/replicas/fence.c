#include "analysis/replicas/fence.h"

#include "analysis/replicas/census.h"

static uint64_t storage_key(const fd_value *value) {
    return fd_mix((uint64_t)fd_rank_of(value->node), value->access->storage);
}

void fd_fence_off(fd_fence *fence, const fd_value *value, fd_plot plot) {
    fd_arena *scratch = &fence->roster->analysis->walk.scratch;
    const size_t next =
        fd_map_put(scratch, &fence->by_storage, storage_key(value), fence->posts.count + 1);
    FD_PUSH(scratch, fence->posts, (fd_post){fd_access_hull(value->access), plot, next});
}

static bool is_shared_with(const fd_holding *holding, const fd_process *other) {
    for (size_t i = 0; holding->family && i < holding->family->holdings.count; i++) {
        if (holding->family->holdings.items[i]->member->process == other) {
            return true;
        }
    }
    return false;
}

static fd_member *member_on(const fd_roster *roster, const fd_rank_trace *trace) {
    size_t index = 0;
    while (roster->members.items[index]->process != trace->process) {
        index++;
    }
    return roster->members.items[index];
}

/* A collective can take the walk to further ranks, so each is fenced when it is first reached. */
static void fence_state(fd_fence *fence, fd_rank_trace *trace, const fd_rank_trace *other) {
    fd_arena *scratch = &fence->roster->analysis->walk.scratch;
    const fd_step_graph *graph = fd_load_step(trace, fence->births->step);
    if (!graph || fd_map_put(scratch, &fence->fenced_traces, (uintptr_t)trace, 1)) {
        return;
    }
    fd_map being_explained = {0};
    for (size_t i = 0; i < fence->birth_count; i++) {
        fd_map_put(scratch, &being_explained, (uintptr_t)fence->births[i].sides[0], 1);
    }
    const fd_sightings seen = fd_sight(fence->roster, member_on(fence->roster, trace), graph, NULL);
    for (size_t i = 0; i < seen.count; i++) {
        const fd_sighting *sighting = &seen.items[i];
        if (sighting->role == FD_BUFFER ||
            fd_map_get(&being_explained, (uintptr_t)sighting->holding)) {
            continue;
        }
        if (!is_shared_with(sighting->holding, other->process)) {
            fd_fence_off(fence, sighting->mark, FD_OWN_SHARD);
        } else if (sighting->role != FD_GRADIENT) {
            fd_fence_off(fence, sighting->mark, FD_ACCOUNTED_FOR);
        }
    }
}

/* A reduce-scatter or an all-to-all is meant to give each of its members something else. */
static bool are_dealt_apart(fd_value *const values[2]) {
    const fd_node *launches[2];
    for (int side = 0; side < 2; side++) {
        const fd_node *node = values[side]->node;
        launches[side] = fd_kind_of(node) == FD_WAIT ? fd_linked(node) : NULL;
        if (!launches[side] || !launches[side]->op->collective) {
            return false;
        }
    }
    return fd_equal(launches[0]->op->collective->group, launches[1]->op->collective->group) &&
           !fd_node_is(launches[0], FD_OP_SAME_ON_ALL_RANKS);
}

static fd_plot plot_of(const fd_fence *fence, fd_value *const values[2]) {
    for (size_t next = fd_map_get(&fence->by_storage, storage_key(values[0])); next;) {
        const fd_post *post = &fence->posts.items[next - 1];
        if (fd_span_overlaps(post->bytes, fd_access_hull(values[0]->access))) {
            return post->plot;
        }
        next = post->next;
    }
    const fd_phase phase = values[0]->node->op->site->phase;
    if (fence->data_differs && (phase == FD_FORWARD || phase == FD_DATA)) {
        return FD_OWN_DATA;
    }
    return are_dealt_apart(values) ? FD_OWN_SHARD : FD_OPEN;
}

bool fd_is_fenced_off(void *context, fd_value *const values[2], const fd_query *why) {
    fd_fence *fence = context;
    fence_state(fence, fd_trace_of(values[0]->node), fd_trace_of(values[1]->node));
    const fd_plot plot = plot_of(fence, values);
    if (plot && plot != FD_ACCOUNTED_FOR && !fence->met) {
        fence->met = plot;
        fence->met_from = why->downstream;
    }
    return plot;
}
