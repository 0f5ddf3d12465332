/* The difference is already there when the data is first seen.
 *
 * An entry is data that no op made: a batch from a worker, a tensor from numpy, a file. Two entries
 * that differ are an origin, with two exceptions. A checkpoint that is saved and loaded again only
 * repeats an earlier value, so the walk goes on from that. And if the recording began late, the
 * origin lies before it. */
#include "align/helpers.h"
#include "analysis/ops/rules.h"
#include "trace/reader.h"

static bool may_be_saved(const fd_value *value) {
    return (value->access->use == FD_WRITES && !fd_is_entry(value->node)) ||
           fd_kind_of(value->node) == FD_MARK;
}

/* Whether the step has this value in another storage. Most entries repeat nothing, so an index
 * saves searching the step for each. It maps contents to their storage from 1, or to all ones if
 * several have them. */
static bool has_result_like(fd_step_graph *graph, const fd_access *access) {
    if (!graph->results.capacity) {
        fd_map_reserve(&graph->step.arena, &graph->results, graph->step.op_count);
        for (size_t i = graph->value_count; i-- > 0;) {
            const fd_access *result = graph->values[i].access;
            if (may_be_saved(&graph->values[i]) && fd_has_digest(result)) {
                const uint64_t key = fd_content_key(result);
                const uint64_t known = fd_map_get(&graph->results, key);
                const uint64_t storage = result->storage + 1;
                fd_map_put(&graph->step.arena, &graph->results, key,
                           known && known != storage ? UINT64_MAX : storage);
            }
        }
    }
    const uint64_t storage = fd_map_get(&graph->results, fd_content_key(access));
    return storage && storage != access->storage + 1;
}

/* How many more equal values the same call loads after this one. */
static size_t count_later_loads(const fd_value *entry) {
    const fd_step_graph *graph = entry->node->graph;
    size_t count = 0;
    for (const fd_value *next = entry + 1;
         next < graph->values + graph->value_count &&
         fd_keys_of(next->node)->line == fd_keys_of(entry->node)->line;
         next++) {
        count += fd_is_entry(next->node) && fd_same_value(next->access, entry->access);
    }
    return count;
}

/* Zeros and small integers are equal by chance. So they repeat only what was saved, and equal ones
 * come back in the order in which they were. */
static fd_value *saved_copy(const fd_value *entry) {
    size_t later = count_later_loads(entry);
    for (int back = 0; back < 2; back++) {
        const fd_step_graph *graph =
            fd_load_step(fd_trace_of(entry->node), entry->node->graph->number - back);
        for (size_t i = graph ? graph->marked[FD_SAVED].count : 0; i-- > 0;) {
            fd_value *saved = graph->marked[FD_SAVED].items[i];
            if ((back || saved < entry) && fd_same_value(saved->access, entry->access) &&
                !later--) {
                return saved;
            }
        }
    }
    return NULL;
}

fd_value *fd_earlier_copy(const fd_value *entry) {
    const fd_access *access = entry->access;
    if (!fd_has_digest(access) || entry->node->op->site->phase == FD_DATA) {
        return NULL;
    }
    if (!access->digest ||
        (access->evidence == FD_BYTES && !fd_dtype_is_float(access->layout->dtype))) {
        const bool has_saved = fd_trace_of(entry->node)->process->roles >> FD_SAVED & 1;
        return has_saved && fd_node_is(entry->node, FD_OP_FROM_WORKER) ? saved_copy(entry) : NULL;
    }
    fd_step_graph *graph = entry->node->graph;
    size_t end = (size_t)(entry->node->values - graph->values);
    for (int steps = 0; graph && steps < 2; steps++) {
        for (size_t i = has_result_like(graph, access) ? end : 0; i-- > 0;) {
            fd_value *value = &graph->values[i];
            if (may_be_saved(value) && fd_same_value(value->access, access) &&
                value->access->storage != access->storage) {
                return value;
            }
        }
        graph = fd_load_step(graph->trace, graph->number - 1);
        end = graph ? graph->value_count : 0;
    }
    return fd_sent_by_helper(entry);
}

enum { MOST_STATE_REMEMBERED = 1 << 17 };

static uint64_t pair_key(fd_value *const values[2]) {
    return fd_mix(fd_content_key(values[0]->access), fd_content_key(values[1]->access));
}

void fd_expect_state(const fd_walk *walk, const fd_pair *state) {
    fd_map_prefetch(&walk->past_state[0], pair_key(state->sides));
}

/* Two generations bound the memory: when the newer is full, the older is forgotten. */
void fd_remember_state(fd_walk *walk, const fd_pair *state) {
    if (walk->past_state[0].count == MOST_STATE_REMEMBERED) {
        const fd_map oldest = walk->past_state[1];
        walk->past_state[1] = walk->past_state[0];
        walk->past_state[0] = oldest;
        fd_map_clear(&walk->past_state[0]);
    }
    fd_map_put(walk->arena, &walk->past_state[0], pair_key(state->sides), 1);
}

static fd_data_source source_of(const fd_node *entry) {
    if (entry->op->site->phase == FD_DATA) {
        return FD_DATA_FROM_LOADER;
    }
    if (fd_node_is(entry, FD_OP_FROM_WORKER)) {
        return FD_DATA_FROM_PROCESS;
    }
    return fd_node_is(entry, FD_OP_FROM_PYTHON) ? FD_DATA_FROM_PYTHON : FD_DATA_FROM_OUTSIDE;
}

static void add_data_details(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    fd_op_details *details = fd_new_op_details(walk, candidate, finding);
    fd_node *const *nodes = candidate->nodes;
    const fd_node *entry = nodes[fd_is_entry(nodes[0]) ? 0 : 1];
    details->side = fd_side_of(entry);
    details->data = (fd_data_details){
        .source = source_of(entry), .is_one_sided = fd_is_entry(nodes[0]) != fd_is_entry(nodes[1])};
    finding->shows_not_finite = fd_shows_not_finite(details->tensors);
}

static fd_candidate *candidate_at(fd_walk *walk, fd_finding_type type, fd_value *const values[2],
                                  const fd_query *query) {
    fd_candidate *candidate = fd_new_candidate(walk, type, values[0]->node, values[1]->node, query);
    candidate->values[0] = values[0];
    candidate->values[1] = values[1];
    const double error = fd_relative_error(values[0]->access, values[1]->access);
    candidate->error = values[0]->access->use == FD_WRITES ? error : candidate->error;
    return candidate;
}

static bool predates_recording(const fd_value *value) {
    const fd_facts *facts = &fd_trace_of(value->node)->process->facts;
    return (fd_kind_of(value->node) == FD_FIRST_SEEN || value->access->use == FD_READS) &&
           fd_fact_at(facts, "record.joined_late", INT64_MAX);
}

/* The inputs and the labels of a batch come from one source, though often on two lines. */
static void add_batch_key(fd_walk *walk, fd_candidate *candidate) {
    const fd_layout *layout = candidate->values[0]->access->layout;
    const fd_frame *frame = fd_caller_frame(candidate->nodes[0]->op->site->stack);
    if (layout->ndim && frame) {
        fd_add_key(walk, candidate, "batch",
                   fd_mix(fd_hash_string(frame->function), (uint64_t)candidate->step),
                   (uint64_t)layout->shape[0]);
    }
}

/* Whether both runs load a file just after saving other state. A sparse tensor is saved by value
 * and loaded in parts, which then repeat no earlier value. */
static bool may_reload_other_state(const fd_walk *walk, fd_value *const values[2]) {
    const fd_node *nodes[] = {values[0]->node, values[1]->node};
    bool has_saved = false;
    for (int64_t back = 0; back < 2; back++) {
        const fd_step_entry *a =
            fd_step_entry_of(fd_trace_of(nodes[0]), nodes[0]->graph->number - back);
        const fd_step_entry *b =
            fd_step_entry_of(fd_trace_of(nodes[1]), nodes[1]->graph->number - back);
        has_saved |= a && b && (a->summary.roles & b->summary.roles) >> FD_SAVED & 1 &&
                     a->summary.digests[FD_SAVED] != b->summary.digests[FD_SAVED];
    }
    return has_saved && walk->past_state[0].count && source_of(nodes[0]) == FD_DATA_FROM_PROCESS &&
           source_of(nodes[1]) == FD_DATA_FROM_PROCESS;
}

void fd_blame_entry(fd_walk *walk, fd_value *const values[2], const fd_query *query) {
    fd_candidate *candidate = candidate_at(walk, FD_OTHER_DATA, values, query);
    candidate->add_details = add_data_details;
    if (fd_map_get(&walk->past_state[0], pair_key(values)) ||
        fd_map_get(&walk->past_state[1], pair_key(values))) {
        candidate->status = FD_DEPENDENT;
    }
    if (may_reload_other_state(walk, values)) {
        candidate->confidence = FD_MEDIUM;
    }
    if (fd_retype_for_generator_state(walk, candidate)) {
        fd_add_candidate(walk, candidate);
        return;
    }
    /* It may be the state of a GPU's generator, which no op makes and which any extra draw changes.
     */
    if (fd_kind_of(values[0]->node) == FD_FIRST_SEEN &&
        values[0]->access->layout->dtype == FD_UINT8 &&
        fd_index_of(values[0]->node) + 1 < values[0]->node->graph->step.op_count &&
        values[0]->node[1].op->site->role == FD_SAVED) {
        candidate->confidence = FD_MEDIUM;
    }
    /* If the other run has the loaded value too, the file may be right and the timing wrong. */
    for (int side = 0; side < 2; side++) {
        const fd_node *node = values[side]->node;
        fd_step_graph *other = fd_partner_graph(node->graph);
        if (other && !fd_partner_graph(values[!side]->node->graph) &&
            fd_node_is(node, FD_OP_FROM_WORKER) && node->op->site->phase == FD_SETUP &&
            fd_graph_holds(other, values[side]->access)) {
            candidate->confidence = FD_MEDIUM;
        }
    }
    if (predates_recording(values[0]) || predates_recording(values[1])) {
        fd_retype(candidate, FD_BEFORE_RECORDING, fd_add_compared_tensors);
        candidate->status = FD_UNTRACEABLE;
        fd_add_candidate(walk, candidate);
        return;
    }
    /* Workers finish in any order, so a batch may arrive some steps early. It belongs to the step
     * that uses it. */
    const fd_value *user = query->downstream ? fd_downstream(query->downstream) : NULL;
    if (user && values[0]->node->op->site->phase == FD_DATA &&
        user->node->graph->number > candidate->step) {
        candidate->step = user->node->graph->number;
    }
    fd_add_layout_keys(walk, candidate, values[0]->access->layout, values[1]->access->layout);
    add_batch_key(walk, candidate);
    fd_add_candidate(walk, candidate);
}

void fd_add_dead_end(fd_walk *walk, fd_value *const values[2], const fd_query *query) {
    fd_candidate *candidate = candidate_at(walk, FD_DEAD_END, values, query);
    candidate->status = FD_UNTRACEABLE;
    candidate->confidence = FD_LOW;
    fd_add_candidate(walk, candidate);
}
