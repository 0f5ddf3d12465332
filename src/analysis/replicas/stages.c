/* A pipeline is a chain of ranks that send each other messages, of which some start their backward
 * pass from a gradient and not from a loss. That tells it from a ring, whose ranks are all alike.
 */
#include "analysis/replicas/stages.h"

void fd_note_links(fd_roster *roster, fd_member *member, const fd_step_graph *graph) {
    fd_map known = {0};
    for (size_t i = 0; i < graph->step.op_count; i++) {
        const fd_op *op = &graph->step.ops[i];
        const fd_collective *message = op->collective;
        if (op->site->role == FD_LOSS && op->access_count) {
            member->has_scalar_loss |= op->accesses->layout->elements == 1;
        }
        if (!message || (message->pattern != FD_SEND && message->pattern != FD_RECEIVE)) {
            continue;
        }
        const uint64_t ends[] = {message->group_rank, (uint32_t)message->peer};
        const uint64_t link =
            fd_mix(fd_mix(fd_hash_string(message->group), ends[0] + ends[1]), ends[0] * ends[1]);
        if (!fd_map_put(&roster->analysis->walk.scratch, &known, link, 1)) {
            FD_PUSH(roster->arena, member->links, link);
        }
    }
}

static size_t first_of(const size_t *earlier, size_t index) {
    while (earlier[index] != index) {
        index = earlier[index];
    }
    return index;
}

/* For each member, a link towards the first member of its chain. */
static const size_t *find_chains(const fd_roster *roster, fd_arena *scratch) {
    size_t *earlier = FD_NEW(scratch, size_t, roster->members.count);
    fd_map other_ends = {0};
    for (size_t i = 0; i < roster->members.count; i++) {
        const fd_member *member = roster->members.items[i];
        earlier[i] = i;
        for (size_t k = 0; k < member->links.count; k++) {
            const uint64_t other = fd_map_put(scratch, &other_ends, member->links.items[k], i + 1);
            const size_t firsts[] = {first_of(earlier, i),
                                     first_of(earlier, other ? other - 1 : i)};
            earlier[firsts[firsts[0] < firsts[1]]] = firsts[firsts[0] >= firsts[1]];
        }
    }
    return earlier;
}

void fd_find_stages(fd_roster *roster) {
    fd_arena *scratch = &roster->analysis->walk.scratch;
    const size_t count = roster->members.count;
    const size_t *earlier = find_chains(roster, scratch);
    bool *is_pipeline = FD_NEW(scratch, bool, count);
    uint64_t *stages_given = FD_NEW(scratch, uint64_t, count);
    uint64_t *seats_given = FD_NEW(scratch, uint64_t, count);
    for (size_t i = 0; i < count; i++) {
        is_pipeline[first_of(earlier, i)] |= !roster->members.items[i]->has_scalar_loss;
    }
    for (size_t i = 0; i < count; i++) {
        fd_member *member = roster->members.items[i];
        const size_t chain = first_of(earlier, i);
        member->stage = is_pipeline[chain] ? stages_given[chain]++ : 0;
        member->seat = seats_given[member->stage]++;
    }
}
