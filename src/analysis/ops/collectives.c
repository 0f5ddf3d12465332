/* Takes the walk across ranks.
 *
 * A collective's result differs because some member's contribution does, so the walk goes on at
 * each member's launch. All-reduce and broadcast keep elements in place. There only the bytes that
 * were read are followed, so that one gradient in a bucket leads back to that gradient alone. If
 * all members gave the same, the collective itself is to blame.
 *
 * When a step is searched in batches of ranks (see rank_batches.c), the members of a wide
 * collective are not all loaded. The query is then deferred: each member is looked at when its
 * batch comes, and the collective is judged after the last. */
#include "analysis/boundaries/boundaries.h"
#include "analysis/ops/rules.h"

/* Why do the results of these two collectives differ? */
typedef struct collective_query {
    fd_value *const *results;
    fd_value *const *parts; /* the reads of a part of them, or NULL */
    fd_node *launches[2];
    const fd_query *query;
} collective_query;

/* What the members that have been looked at show. */
typedef struct member_results {
    size_t counts[2];
    bool any_differs;
    bool has_other_members; /* a rank is a member on one side only */
    bool has_race;
} member_results;

static fd_values reads_of(fd_walk *walk, const fd_node *launch) {
    fd_values reads = {0};
    for (uint32_t i = 0; i < launch->op->access_count; i++) {
        if (launch->values[i].access->use == FD_READS) {
            FD_PUSH(walk->scratch, reads, &launch->values[i]);
        }
    }
    return reads;
}

/* The bytes of a member's buffer that become the part of the result that was read. */
static fd_value *slice_of(fd_walk *walk, const fd_value *buffer, const fd_value *result,
                          const fd_value *part) {
    fd_access *access = fd_copy(walk->scratch, buffer->access, sizeof *access);
    access->layout = part->access->layout;
    access->offset += part->access->offset - result->access->offset;
    access->evidence = FD_NOT_READ;
    fd_value *slice = fd_copy(walk->scratch, buffer, sizeof *slice);
    slice->access = access;
    return slice;
}

/* Whether a contribution may be many tensors packed into one, as FSDP and ZeRO make them. With
 * another wrapping or bucket size, two of these hold different tensors and cannot be compared. */
static bool is_bucket(const fd_value *contributions) {
    const fd_value *write = contributions->previous_write;
    return contributions->access->layout->ndim == 1 && write && !fd_is_entry(write->node) &&
           fd_dtype_is_float(contributions->access->layout->dtype);
}

/* Returns whether what this member gave differs between the sides, and sends the walk on there. */
static bool explain_member(fd_walk *walk, const collective_query *request,
                           fd_node *const member[2]) {
    const fd_values reads[] = {reads_of(walk, member[0]), reads_of(walk, member[1])};
    const fd_pattern pattern = member[0]->op->extras->collective->pattern;
    const bool by_index = pattern == FD_ELEMENTWISE || pattern == FD_BROADCAST;
    const fd_query query = {request->query->downstream, request->query->effect, false};
    bool differs = false;
    for (size_t i = 0; i < (by_index ? 1 : reads[0].count); i++) {
        const size_t indices[] = {by_index ? request->results[0]->position : i,
                                  by_index ? request->results[1]->position : i};
        if (indices[0] >= reads[0].count || indices[1] >= reads[1].count) {
            continue;
        }
        fd_value *contributions[] = {reads[0].items[indices[0]], reads[1].items[indices[1]]};
        if (fd_same_value(contributions[0]->access, contributions[1]->access)) {
            continue;
        }
        if (fd_is_light_rank(walk->report, fd_trace_of(member[0]))) {
            return walk->met_light_rank = true;
        }
        if (!request->parts &&
            contributions[0]->access->layout->elements !=
                contributions[1]->access->layout->elements &&
            is_bucket(contributions[0]) && is_bucket(contributions[1])) {
            differs |= fd_has_differing_source(walk, contributions[0], &query);
            differs |= fd_has_differing_source(walk, contributions[1], &query);
            continue;
        }
        for (int side = 0; request->parts && side < 2; side++) {
            contributions[side] =
                slice_of(walk, contributions[side], request->results[side], request->parts[side]);
        }
        const fd_read_diff diff =
            fd_explain_reads(walk, contributions[0], contributions[1], &query);
        if (diff.unwritten) {
            /* Buckets are padded with whatever their memory held. */
            diff.unwritten->status = FD_DEPENDENT;
            fd_add_candidate(walk, diff.unwritten);
        }
        differs |= diff.differs;
    }
    return differs;
}

static fd_collective_call call_of(fd_walk *walk, const fd_op *op) {
    fd_report *report = walk->report;
    fd_collective_call call = {.group_size = op->extras->collective->group_size,
                               .sequence = op->extras->collective->sequence};
    for (uint32_t i = 0; i < op->argument_count; i++) {
        const uint32_t slot = op->arguments[i].slot;
        if (!i || slot != op->arguments[i - 1].slot) {
            const char *name =
                fd_report_format(report, "%s", fd_slot_name(walk->scratch, op->site, slot));
            const char *value =
                fd_report_format(report, "%s", fd_argument_text(walk->scratch, op, slot));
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

static bool calls_differ(const fd_op *a, const fd_op *b) {
    return fd_mix_arguments(a->extras->collective->group_size, a) !=
           fd_mix_arguments(b->extras->collective->group_size, b);
}

static void blame_collective(fd_walk *walk, const collective_query *request, fd_finding_type type,
                             fd_candidate_status status) {
    fd_candidate *candidate =
        fd_new_candidate(walk, type, request->launches[0], request->launches[1], request->query);
    candidate->add_details = add_call_details;
    candidate->status = status;
    candidate->values[0] = request->results[0];
    candidate->values[1] = request->results[1];
    fd_add_candidate(walk, candidate);
}

/* Equal for queries that ask the same of the members. All ranks read the same part of an
 * all-reduce, so one look behind it serves them all. Any result of an exchange may depend on all
 * that was given, so there the part does not count. */
static uint64_t query_key(const collective_query *request) {
    uint64_t key = fd_hash_string("crossed");
    for (int side = 0; side < 2; side++) {
        const fd_collective *collective = request->launches[side]->op->extras->collective;
        const fd_value *part = request->parts ? request->parts[side] : request->results[side];
        key = fd_mix(fd_mix(key, fd_hash_string(collective->group)), collective->sequence);
        if (collective->pattern != FD_EXCHANGE) {
            key = fd_mix(key,
                         (uint64_t)(part->access->offset - request->results[side]->access->offset));
            key = fd_mix(fd_mix(key, part->access->layout->type_key),
                         request->results[side]->position);
        }
    }
    return key;
}

static bool is_bytewise(const fd_node *launch) {
    const fd_pattern pattern = launch->op->extras->collective->pattern;
    return pattern == FD_ELEMENTWISE || pattern == FD_BROADCAST;
}

/* Remembers the query, and returns whether it has been made before. */
static bool was_queried(fd_walk *walk, const collective_query *request) {
    return is_bytewise(request->launches[0]) && is_bytewise(request->launches[1]) &&
           fd_map_put(walk->scratch, &walk->memo, query_key(request), 1);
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

/* Two ranks of one group took these results from different collectives of it. */
static bool blame_order(fd_walk *walk, const collective_query *request) {
    const fd_collective *a = request->launches[0]->op->extras->collective;
    const fd_collective *b = request->launches[1]->op->extras->collective;
    if (!fd_equal(a->group, b->group) || a->sequence == b->sequence || a->pattern == FD_RECEIVE) {
        return false;
    }
    fd_candidate *candidate =
        fd_new_candidate(walk, FD_OTHER_COLLECTIVE_ORDER, request->launches[0],
                         request->launches[1], request->query);
    candidate->add_details = add_call_details;
    fd_add_candidate(walk, candidate);
    return true;
}

/* Compares two ranks of one run. If they are in different groups, the members of those correspond
 * in order. A member of both gave the same to both. Returns whether anything differs. */
static bool explain_peers(fd_walk *walk, const collective_query *request,
                          const fd_launches members[2]) {
    if (blame_order(walk, request)) {
        return true;
    }
    bool any_differs = false;
    for (size_t i = 0; i < members[0].count && i < members[1].count; i++) {
        fd_node *const member[] = {members[0].items[i], members[1].items[i]};
        if (fd_rank_of(member[0]) != fd_rank_of(member[1])) {
            any_differs |= !fd_pair_ranks(fd_trace_of(member[0]), fd_trace_of(member[1])) ||
                           explain_member(walk, request, member);
        }
    }
    return any_differs;
}

/* Files a candidate if the collective itself is to blame, or if not all members could be seen. */
static void judge_collective(fd_walk *walk, const collective_query *request,
                             const member_results *members_seen) {
    const bool is_whole = members_seen->counts[0] == fd_contributor_count(request->launches[0]) &&
                          members_seen->counts[1] == fd_contributor_count(request->launches[1]);
    if (calls_differ(request->launches[0]->op, request->launches[1]->op) ||
        (is_whole && members_seen->has_other_members)) {
        /* Split sizes follow from the data, as in a mixture of experts. */
        const bool may_follow =
            members_seen->any_differs &&
            request->launches[0]->op->extras->collective->pattern == FD_EXCHANGE;
        blame_collective(walk, request, FD_OTHER_COLLECTIVE_CALL,
                         may_follow ? FD_DEPENDENT : FD_INDEPENDENT);
    } else if (!members_seen->any_differs && is_whole) {
        blame_collective(walk, request, FD_OTHER_COLLECTIVE_RESULT, FD_INDEPENDENT);
    } else if (!members_seen->any_differs) {
        fd_add_dead_end(walk, request->results, request->query);
    }
}

static void explain_all_members(fd_walk *walk, const collective_query *request) {
    fd_launches members[2];
    member_results members_seen = {.has_race = false};
    for (int side = 0; side < 2; side++) {
        bool is_complete = false;
        members[side] = fd_contributors(walk->scratch, request->launches[side], &is_complete);
        members_seen.counts[side] = members[side].count;
        members_seen.has_race |= fd_blame_race(walk, request->launches[side], request->query);
        for (size_t i = 0; i < members[side].count; i++) {
            members_seen.has_race |= fd_blame_race(walk, members[side].items[i], request->query);
        }
    }
    if (members_seen.has_race) {
        return;
    }
    const bool is_one_run = walk->report->question == FD_ASKED_REPLICAS;
    members_seen.any_differs = is_one_run && explain_peers(walk, request, members);
    for (size_t i = 0; !is_one_run && i < members[0].count; i++) {
        fd_node *const member[] = {
            members[0].items[i],
            member_on(&members[1], i, fd_trace_of(members[0].items[i])->partner)};
        members_seen.has_other_members |= !member[1];
        members_seen.any_differs |= member[1] && explain_member(walk, request, member);
    }
    judge_collective(walk, request, &members_seen);
}

/* Deferred queries. */

/* A query that outlasts its batch of ranks. Its graphs are pinned, and it has its own copies of
 * what lay in the walk's scratch memory. */
typedef struct fd_deferred_query {
    collective_query request;
    fd_value *results[2];
    fd_value *parts[2];
    fd_query query;
    fd_rank_traces members;
    member_results members_seen;
} fd_deferred_query;

static fd_value *copy_value(fd_arena *arena, const fd_value *value) {
    fd_value *copy = fd_copy(arena, value, sizeof *value);
    copy->access = fd_copy(arena, value->access, sizeof *value->access);
    return copy;
}

static void defer_query(fd_walk *walk, const collective_query *request) {
    fd_deferred_collectives *deferred = walk->deferred;
    FD_ASSERT(deferred);
    fd_arena *arena = &deferred->arena;
    bool has_race = fd_blame_race(walk, request->launches[0], request->query);
    has_race |= fd_blame_race(walk, request->launches[1], request->query);
    if (has_race || fd_map_put(arena, &deferred->known, query_key(request), 1)) {
        return;
    }
    fd_deferred_query *pending = FD_NEW(arena, fd_deferred_query, 1);
    pending->query = *request->query;
    pending->members = fd_sources_of_launch(request->launches[0]);
    pending->request = (collective_query){pending->results,
                                          request->parts ? pending->parts : NULL,
                                          {request->launches[0], request->launches[1]},
                                          &pending->query};
    for (int side = 0; side < 2; side++) {
        pending->results[side] = request->results[side];
        pending->parts[side] = request->parts ? copy_value(arena, request->parts[side]) : NULL;
        fd_pin(fd_trace_of(request->launches[side]));
    }
    if (pending->query.downstream) {
        fd_pin(fd_trace_of(pending->query.downstream->node));
    }
    FD_PUSH(arena, deferred->queries, pending);
}

static bool is_too_wide(const fd_walk *walk, const collective_query *request) {
    const fd_node *launch = request->launches[0];
    const fd_pattern pattern = launch->op->extras->collective->pattern;
    return walk->deferred && (pattern == FD_ELEMENTWISE || pattern == FD_EXCHANGE) &&
           fd_sources_of_launch(launch).count > walk->deferred->most_members;
}

static bool has_member(const fd_deferred_query *pending, const fd_rank_trace *trace) {
    return fd_find_rank(&pending->members, trace->process->rank);
}

bool fd_has_deferred_queries(const fd_deferred_collectives *deferred, size_t first,
                             const fd_rank_trace *trace) {
    for (size_t i = first; i < deferred->queries.count; i++) {
        if (has_member(deferred->queries.items[i], trace)) {
            return true;
        }
    }
    return false;
}

static void explain_deferred_member(fd_walk *walk, fd_deferred_query *pending,
                                    fd_rank_trace *trace) {
    const collective_query *request = &pending->request;
    fd_node *const member[] = {
        fd_contribution(request->launches[0], trace),
        trace->partner ? fd_contribution(request->launches[1], trace->partner) : NULL};
    member_results *members_seen = &pending->members_seen;
    bool has_race = false;
    for (int side = 0; side < 2; side++) {
        members_seen->counts[side] += member[side] != NULL;
        has_race |= member[side] && fd_blame_race(walk, member[side], request->query);
    }
    members_seen->has_race |= has_race;
    members_seen->has_other_members |= member[0] && !member[1];
    if (member[0] && member[1] && !has_race) {
        members_seen->any_differs |= explain_member(walk, request, member);
    }
}

void fd_explain_deferred(fd_walk *walk, size_t first, fd_rank_trace *trace) {
    for (size_t i = first; i < walk->deferred->queries.count; i++) {
        fd_deferred_query *pending = walk->deferred->queries.items[i];
        if (has_member(pending, trace)) {
            explain_deferred_member(walk, pending, trace);
            fd_drain_queue(walk);
        }
    }
}

void fd_judge_deferred(fd_walk *walk) {
    const fd_deferred_collectives *deferred = walk->deferred;
    for (size_t i = 0; i < deferred->queries.count; i++) {
        const fd_deferred_query *pending = deferred->queries.items[i];
        if (!pending->members_seen.has_race) {
            judge_collective(walk, &pending->request, &pending->members_seen);
        }
    }
    fd_drain_queue(walk);
}

void fd_explain_collective(fd_walk *walk, fd_value *const results[2], fd_value *const parts[2],
                           const fd_query *query) {
    const collective_query request = {
        results, parts, {fd_linked(results[0]->node), fd_linked(results[1]->node)}, query};
    if (!request.launches[0] || !request.launches[1] ||
        !request.launches[0]->op->extras->collective ||
        !request.launches[1]->op->extras->collective) {
        fd_add_dead_end(walk, results, query);
    } else if (is_too_wide(walk, &request)) {
        defer_query(walk, &request);
    } else if (!was_queried(walk, &request)) {
        explain_all_members(walk, &request);
    }
}
