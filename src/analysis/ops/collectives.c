/* Takes the walk across ranks: a collective's result differs because some member's contribution
 * does. If none does, the cause is `collective`. */
#include <inttypes.h>

#include "analysis/ops/ancestry.h"
#include "analysis/ops/deferred_collectives.h"

static fd_values reads_of(fd_walk *walk, const fd_node *launch) {
    fd_values reads = {0};
    for (uint32_t i = 0; i < launch->op->access_count; i++) {
        if (launch->values[i].access->use == FD_READS) {
            FD_PUSH(&walk->scratch, reads, &launch->values[i]);
        }
    }
    return reads;
}

/* The bytes of a member's buffer that become the part of the result that was read. */
static fd_value *slice_of(fd_walk *walk, const fd_value *buffer, const fd_value *result,
                          const fd_value *part) {
    fd_access *access = fd_copy(&walk->scratch, buffer->access, sizeof *access);
    access->layout = part->access->layout;
    access->offset += part->access->offset - result->access->offset;
    access->evidence = FD_NOT_READ;
    fd_value *slice = fd_copy(&walk->scratch, buffer, sizeof *slice);
    slice->access = access;
    return slice;
}

/* FSDP and ZeRO pack many tensors into one, and another wrapping or bucket size packs others. */
static bool is_bucket(const fd_value *given) {
    const fd_value *write = given->previous_write;
    return given->access->layout->ndim == 1 && write && !fd_is_entry(write->node) &&
           fd_dtype_is_float(given->access->layout->dtype);
}

bool fd_explain_member(fd_walk *walk, const fd_crossing *cross, fd_node *const member[2]) {
    const fd_values reads[] = {reads_of(walk, member[0]), reads_of(walk, member[1])};
    const fd_pattern pattern = member[0]->op->collective->pattern;
    const bool by_index = pattern == FD_ELEMENTWISE || pattern == FD_BROADCAST;
    const fd_query why = {cross->why->downstream, cross->why->effect, false};
    bool differs = false;
    for (size_t i = 0; i < (by_index ? 1 : reads[0].count); i++) {
        const size_t at[] = {by_index ? cross->results[0]->position : i,
                             by_index ? cross->results[1]->position : i};
        if (at[0] >= reads[0].count || at[1] >= reads[1].count) {
            continue;
        }
        fd_value *given[] = {reads[0].items[at[0]], reads[1].items[at[1]]};
        if (fd_same_value(given[0]->access, given[1]->access)) {
            continue;
        }
        if (!cross->parts &&
            given[0]->access->layout->elements != given[1]->access->layout->elements &&
            is_bucket(given[0]) && is_bucket(given[1])) {
            differs |= fd_is_fed_a_difference(walk, given[0], &why);
            differs |= fd_is_fed_a_difference(walk, given[1], &why);
            continue;
        }
        for (int side = 0; cross->parts && side < 2; side++) {
            given[side] = slice_of(walk, given[side], cross->results[side], cross->parts[side]);
        }
        const fd_answer answer = fd_explain_reads(walk, given[0], given[1], &why);
        if (answer.unwritten) {
            /* Buckets are padded with whatever their memory held. */
            answer.unwritten->status = FD_DEPENDENT;
            fd_add_candidate(walk, answer.unwritten);
        }
        differs |= answer.differs;
    }
    return differs;
}

static fd_collective_call call_of(fd_walk *walk, const fd_op *op) {
    fd_report *report = walk->report;
    fd_collective_call call = {.group_size = op->collective->group_size,
                               .sequence = op->collective->sequence};
    for (uint32_t i = 0; i < op->argument_count; i++) {
        const uint32_t slot = op->arguments[i].slot;
        if (!i || slot != op->arguments[i - 1].slot) {
            const char *name =
                fd_report_format(report, "%s", fd_slot_name(&walk->scratch, op->site, slot));
            const char *value =
                fd_report_format(report, "%s", fd_argument_text(&walk->scratch, op, slot));
            FD_PUSH(&report->arena, call.argument_names, name);
            FD_PUSH(&report->arena, call.argument_values, value);
        }
    }
    return call;
}

static void add_call_details(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    fd_op_details *details = fd_new_op_details(walk, candidate, finding);
    for (int side = 0; side < 2; side++) {
        const fd_value *result = candidate->values[side];
        details->calls[side] = call_of(walk, candidate->nodes[side]->op);
        details->calls[side].elements = result ? result->access->layout->elements : 0;
    }
    finding->shows_not_finite =
        candidate->type == FD_OTHER_COLLECTIVE_RESULT && fd_shows_not_finite(details->tensors);
}

static bool requests_differ(const fd_op *a, const fd_op *b) {
    return fd_mix_arguments(a->collective->group_size, a) !=
           fd_mix_arguments(b->collective->group_size, b);
}

static void blame(fd_walk *walk, const fd_crossing *cross, fd_finding_type type,
                  fd_candidate_status status) {
    fd_candidate *candidate =
        fd_make_candidate(walk, type, cross->launches[0], cross->launches[1], cross->why);
    candidate->add_details = add_call_details;
    candidate->status = status;
    candidate->values[0] = cross->results[0];
    candidate->values[1] = cross->results[1];
    fd_add_candidate(walk, candidate);
}

/* Every member reads the same part of an all-reduce, and one look behind it serves them all. Any
 * result of an exchange candidates to all that was given. */
uint64_t fd_question_key(const fd_crossing *cross) {
    uint64_t key = fd_hash_string("crossed");
    for (int side = 0; side < 2; side++) {
        const fd_collective *collective = cross->launches[side]->op->collective;
        const fd_value *part = cross->parts ? cross->parts[side] : cross->results[side];
        key = fd_mix(fd_mix(key, fd_hash_string(collective->group)), collective->sequence);
        if (collective->pattern != FD_EXCHANGE) {
            key = fd_mix(key,
                         (uint64_t)(part->access->offset - cross->results[side]->access->offset));
            key =
                fd_mix(fd_mix(key, part->access->layout->type_key), cross->results[side]->position);
        }
    }
    return key;
}

static bool is_bytewise(const fd_node *launch) {
    const fd_pattern pattern = launch->op->collective->pattern;
    return pattern == FD_ELEMENTWISE || pattern == FD_BROADCAST;
}

static bool was_crossed(fd_walk *walk, const fd_crossing *cross) {
    return is_bytewise(cross->launches[0]) && is_bytewise(cross->launches[1]) &&
           fd_map_put(&walk->scratch, &walk->memo, fd_question_key(cross), 1);
}

static fd_node *member_on(const fd_launches *members, size_t hint, const fd_rank_trace *trace) {
    for (size_t i = 0; i < members->count; i++) {
        fd_node *member = members->items[(hint + i) % members->count];
        if (fd_trace_of(member) == trace) {
            return member;
        }
    }
    return NULL;
}

static bool blame_order(fd_walk *walk, const fd_crossing *cross) {
    const fd_collective *a = cross->launches[0]->op->collective;
    const fd_collective *b = cross->launches[1]->op->collective;
    if (!fd_equal(a->group, b->group) || a->sequence == b->sequence || a->pattern == FD_RECEIVE) {
        return false;
    }
    fd_candidate *candidate = fd_make_candidate(walk, FD_OTHER_COLLECTIVE_ORDER, cross->launches[0],
                                                cross->launches[1], cross->why);
    candidate->add_details = add_call_details;
    fd_add_candidate(walk, candidate);
    return true;
}

/* Two ranks of one run are in two groups, whose members correspond in order. If they are in one,
 * each member gave both the same. */
static bool explain_peers(fd_walk *walk, const fd_crossing *cross, const fd_launches members[2]) {
    if (blame_order(walk, cross)) {
        return true;
    }
    bool any_differs = false;
    for (size_t i = 0; i < members[0].count && i < members[1].count; i++) {
        fd_node *const member[] = {members[0].items[i], members[1].items[i]};
        if (fd_rank_of(member[0]) != fd_rank_of(member[1])) {
            any_differs |= !fd_pair_ranks(fd_trace_of(member[0]), fd_trace_of(member[1])) ||
                           fd_explain_member(walk, cross, member);
        }
    }
    return any_differs;
}

void fd_judge_collective(fd_walk *walk, const fd_crossing *cross, const fd_answers *said) {
    const bool is_whole = said->counts[0] == fd_contributor_count(cross->launches[0]) &&
                          said->counts[1] == fd_contributor_count(cross->launches[1]);
    if (requests_differ(cross->launches[0]->op, cross->launches[1]->op) ||
        (is_whole && said->has_other_members)) {
        /* Split sizes follow from the data, as in a mixture of experts. */
        const bool may_follow =
            said->any_differs && cross->launches[0]->op->collective->pattern == FD_EXCHANGE;
        blame(walk, cross, FD_OTHER_COLLECTIVE_CALL, may_follow ? FD_DEPENDENT : FD_INDEPENDENT);
    } else if (!said->any_differs && is_whole) {
        blame(walk, cross, FD_OTHER_COLLECTIVE_RESULT, FD_INDEPENDENT);
    } else if (!said->any_differs) {
        fd_blame_nothing(walk, cross->results, cross->why);
    }
}

static void ask_all_members(fd_walk *walk, const fd_crossing *cross) {
    fd_launches members[2];
    fd_answers said = {.has_race = false};
    for (int side = 0; side < 2; side++) {
        bool is_complete = false;
        members[side] = fd_contributors(&walk->scratch, cross->launches[side], &is_complete);
        said.counts[side] = members[side].count;
        said.has_race |= fd_blame_race(walk, cross->launches[side], cross->why);
        for (size_t i = 0; i < members[side].count; i++) {
            said.has_race |= fd_blame_race(walk, members[side].items[i], cross->why);
        }
    }
    if (said.has_race) {
        return;
    }
    const bool is_one_run = walk->report->question == FD_ASKED_REPLICAS;
    said.any_differs = is_one_run && explain_peers(walk, cross, members);
    for (size_t i = 0; !is_one_run && i < members[0].count; i++) {
        fd_node *const member[] = {
            members[0].items[i],
            member_on(&members[1], i, fd_trace_of(members[0].items[i])->partner)};
        said.has_other_members |= !member[1];
        said.any_differs |= member[1] && fd_explain_member(walk, cross, member);
    }
    fd_judge_collective(walk, cross, &said);
}

void fd_cross_collective(fd_walk *walk, fd_value *const results[2], fd_value *const parts[2],
                         const fd_query *why) {
    const fd_crossing cross = {
        results, parts, {fd_linked(results[0]->node), fd_linked(results[1]->node)}, why};
    if (!cross.launches[0] || !cross.launches[1] || !cross.launches[0]->op->collective ||
        !cross.launches[1]->op->collective) {
        fd_blame_nothing(walk, results, why);
    } else if (fd_is_too_wide(walk, &cross)) {
        fd_postpone(walk, &cross);
    } else if (!was_crossed(walk, &cross)) {
        ask_all_members(walk, &cross);
    }
}
