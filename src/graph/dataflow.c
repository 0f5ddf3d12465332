/* A read's sources are found by going back through the writes to its storage, and subtracting the
 * bytes of each from those still wanted, until none is left.
 *
 * For example, after `b = empty(8); b[:4] = x; b[2:6] = y`, a read of b[:8] has the sources y's
 * write and x's write, and an allocation for the two elements that nothing wrote. */
#include "graph/dataflow.h"

#include "graph/write_index.h"

/* A buffer that gets one row in each step would otherwise load the whole run. */
enum { MOST_STEPS_BACK = 64, MOST_TRIES = 1 << 17 };

static fd_value *last_write_before_step(const fd_value *latest, fd_sources *sources) {
    const int64_t step = fd_earlier_step(latest);
    if (step < 0) {
        return NULL;
    }
    fd_rank_trace *trace = fd_trace_of(latest->node);
    const fd_step_graph *graph = fd_load_step(trace, step + trace->run_view->shift);
    fd_value *write = graph ? fd_last_write(graph, latest->access->storage) : NULL;
    sources->is_lost |= !write;
    sources->is_cut_off |= !graph;
    return write;
}

/* Takes the write's bytes from those still wanted. Returns whether it had any of them. */
static bool take_bytes(fd_flow *flow, const fd_value *read, const fd_value *write, bool *is_exact) {
    if (fd_covers(write->access, read->access)) {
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

/* Most reads see just one write, and that takes no spans. */
static bool is_only_source(const fd_value *write, const fd_value *read) {
    return write && fd_covers(write->access, read->access) &&
           fd_kind_of(write->node) != FD_ALLOCATE;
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
    if (is_only_source(read->previous_write, read)) {
        sources.writes = (fd_values){&read->previous_write, 1, 1};
        return sources;
    }
    bool is_exact = fd_access_spans(flow->arena, read->access, &flow->wanted);
    const fd_value *in_step = read;
    fd_value *next = read->previous_write;
    for (int steps = 0, tries = MOST_TRIES; flow->wanted.count;) {
        const fd_span hull = {flow->wanted.items[0].start,
                              flow->wanted.items[flow->wanted.count - 1].end};
        fd_value *write = fd_latest_overlap(next, hull, &tries);
        if (!write && (tries <= 0 || steps++ == MOST_STEPS_BACK)) {
            sources.is_lost = true;
            break;
        }
        if (!write) {
            in_step = next = last_write_before_step(in_step, &sources);
            if (!next) {
                sources.has_gap = is_exact && !sources.is_lost;
                break;
            }
            continue;
        }
        if (take_bytes(flow, read, write, &is_exact)) {
            if (fd_kind_of(write->node) != FD_ALLOCATE) {
                FD_PUSH(flow->arena, sources.writes, write);
            } else if (is_exact) {
                sources.allocation = write;
            }
        }
        next = write->previous_write;
    }
    return sources;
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
    const fd_step_graph *graph = node->graph;
    const uint64_t link = node->op->link;
    if (link >= graph->entry->first_serial) {
        return &graph->nodes[link - graph->entry->first_serial];
    }
    return link ? fd_load_node(graph->trace, link) : NULL;
}

bool fd_changes_memory(const fd_op *op, const fd_access *access) {
    for (uint32_t i = 0; (op->site->traits & FD_KERNEL) && i < op->access_count; i++) {
        const fd_access *read = &op->accesses[i];
        if (read->use == FD_READS && fd_same_view(read, access) && fd_same_value(read, access)) {
            return false;
        }
    }
    return access->use != FD_READS;
}
