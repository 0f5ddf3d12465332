/* Follows one gradient back from the optimizer to the backward ops that computed it.
 *
 * On the way lie sums, casts, buckets and collectives. A bucket holds many gradients, so the search
 * keeps to a range of elements. Under DDP, for example:
 *
 *   up.weight.grad <- copy_ <- bucket[64:96] <- all_reduce <- bucket[64:96] <- mul <- mm
 *
 * The path has the all_reduce as its collective and the result of mm as its source. What was
 * written to the rest of the bucket is never visited. */
#include "analysis/replicas/gradient_path.h"
#include "analysis/races/races.h"

/* These bound the time that one gradient takes. */
enum { MOST_RANGES = 1 << 14, MOST_COPIES = 64 };

/* The elements from `first` up to `end` of a value, in row-major order. */
typedef struct element_range {
    fd_value *value;
    int64_t first;
    int64_t end;
} element_range;

typedef struct path_tracer {
    fd_walk *walk;
    const fd_rank_trace *own_trace;
    const fd_strings *stop_groups;
    FD_VECTOR(element_range) pending;
    fd_map visited;
    fd_gradient_path path;
} path_tracer;

static int64_t elements_of(const fd_value *value) { return value->access->layout->elements; }

static element_range whole(fd_value *value) {
    return (element_range){value, 0, elements_of(value)};
}

static bool is_contiguous(const fd_layout *layout) {
    uint64_t stride = 1;
    for (int dim = layout->ndim; dim-- > 0; stride *= (uint64_t)layout->shape[dim]) {
        if (layout->shape[dim] != 1 && (uint64_t)layout->strides[dim] != stride) {
            return false;
        }
    }
    return fd_dtype_size(layout->dtype) > 0;
}

/* A range that does not fit its value, or that is not contiguous, is widened to the whole. */
static void enqueue(path_tracer *tracer, element_range read) {
    const bool is_valid =
        read.first >= 0 && read.first < read.end && read.end <= elements_of(read.value);
    read = is_valid && is_contiguous(read.value->access->layout) ? read : whole(read.value);
    const uint64_t key = fd_mix((uintptr_t)read.value, (uint64_t)read.first);
    if (tracer->pending.count < MOST_RANGES &&
        !fd_map_put(tracer->walk->scratch, &tracer->visited, key, 1)) {
        FD_PUSH(tracer->walk->scratch, tracer->pending, read);
    }
}

/* A read of just those elements. */
static fd_value *narrowed(fd_arena *arena, element_range read) {
    static const int64_t unit_stride = 1;
    if (read.end - read.first == elements_of(read.value)) {
        return read.value;
    }
    fd_layout *layout = fd_copy(arena, read.value->access->layout, sizeof *layout);
    layout->ndim = 1;
    layout->elements = read.end - read.first;
    layout->shape = &layout->elements;
    layout->strides = &unit_stride;
    fd_measure_layout(layout);
    fd_access *access = fd_copy(arena, read.value->access, sizeof *access);
    access->layout = layout;
    access->offset += read.first * (int64_t)fd_dtype_size(layout->dtype);
    fd_value *value = fd_copy(arena, read.value, sizeof *value);
    value->access = access;
    return value;
}

static element_range range_read_by(fd_value *write, const fd_value *read) {
    const int64_t width = (int64_t)fd_dtype_size(write->access->layout->dtype);
    if (!is_contiguous(write->access->layout) || !width) {
        return whole(write);
    }
    const fd_span wanted = fd_access_hull(read->access);
    const int64_t first = (wanted.start - write->access->offset) / width;
    const int64_t end = (wanted.end - write->access->offset) / width;
    return (element_range){write, first > 0 ? first : 0,
                           end < elements_of(write) ? end : elements_of(write)};
}

static fd_values reads_of(fd_arena *arena, const fd_node *node) {
    fd_values reads = {0};
    for (uint32_t i = 0; i < node->op->access_count; i++) {
        if (node->values[i].access->use == FD_READS) {
            FD_PUSH(arena, reads, &node->values[i]);
        }
    }
    return reads;
}

/* What one member gave for a part of a reduction's result on the rank of `launch`. */
static void enter_member(path_tracer *tracer, element_range result, const fd_node *launch,
                         const fd_node *member) {
    const fd_collective *collective = launch->op->extras->collective;
    const fd_values reads = reads_of(tracer->walk->scratch, member);
    size_t index = result.value->position;
    int64_t shift = 0;
    if (collective->pattern != FD_ELEMENTWISE && reads.count > result.value->siblings) {
        index = index * collective->group_size + collective->group_rank;
    } else if (collective->pattern != FD_ELEMENTWISE &&
               __builtin_mul_overflow(elements_of(result.value), collective->group_rank, &shift)) {
        return;
    }
    if (index < reads.count && shift <= elements_of(reads.items[index]) - result.end) {
        enqueue(tracer,
                (element_range){reads.items[index], shift + result.first, shift + result.end});
    }
}

static bool is_stop_group(const path_tracer *tracer, const char *group) {
    for (size_t i = 0; tracer->stop_groups && i < tracer->stop_groups->count; i++) {
        if (fd_equal(tracer->stop_groups->items[i], group)) {
            return true;
        }
    }
    return false;
}

static void trace_collective(path_tracer *tracer, element_range result) {
    fd_arena *scratch = tracer->walk->scratch;
    fd_node *launch = fd_linked(result.value->node);
    if (!launch || !launch->op->extras->collective) {
        return;
    }
    tracer->path.has_race |= fd_race_of(scratch, launch).earlier != NULL;
    if (fd_trace_of(launch) == tracer->own_trace) {
        FD_PUSH(scratch, tracer->path.collectives, launch);
    }
    if (!fd_node_is(launch, FD_OP_REDUCTION)) {
        tracer->path.is_received = true;
        return;
    }
    if (is_stop_group(tracer, launch->op->extras->collective->group)) {
        return;
    }
    bool is_complete = false;
    const fd_launches members = tracer->stop_groups ? fd_contributors(scratch, launch, &is_complete)
                                                    : (fd_launches){&launch, 1, 1};
    for (size_t i = 0; i < members.count; i++) {
        enter_member(tracer, result, launch, members.items[i]);
    }
}

/* `_chunk_cat` splits each input over the rows of its result, padded to a whole number of rows.
 * A plain `cat` is the case of one row. */
static void trace_packing(path_tracer *tracer, element_range result, const fd_values *inputs) {
    const fd_layout *packed = result.value->access->layout;
    const bool is_chunked = fd_node_is(result.value->node, FD_OP_CHUNK_CAT);
    const int64_t rows = is_chunked && packed->ndim && packed->shape[0] ? packed->shape[0] : 1;
    const int64_t row = packed->elements / rows;
    const bool is_in_one_row = row && result.first / row == (result.end - 1) / row;
    const bool is_in_order =
        fd_equal(fd_argument_text(tracer->walk->scratch, result.value->node->op, 1), "0");
    const int64_t first = is_in_one_row ? result.first % row : 0;
    const int64_t end = first + (result.end - result.first);
    int64_t start = 0;
    for (size_t i = 0; i < inputs->count && inputs->items[i]->access->slot == 0; i++) {
        const fd_layout *layout = inputs->items[i]->access->layout;
        const int64_t height = layout->ndim && layout->shape[0] ? layout->shape[0] : 1;
        const int64_t share = ((height - 1) / rows + 1) * (layout->elements / height);
        if (!is_in_one_row || !is_in_order || (start < end && first - start < share)) {
            enqueue(tracer, whole(inputs->items[i]));
        }
        start = share < row - start ? start + share : row;
    }
}

/* Whether the op moves, sums or rescales a gradient that was computed elsewhere. */
static bool is_pass_through(const fd_node *node) {
    const fd_site *site = node->op->site;
    if (fd_node_is(node, FD_OP_SCALES_OUT_OF_PLACE) && fd_op_is(site->node, FD_NODE_SCALES)) {
        return false;
    }
    return (site->traits & FD_COPIES) || fd_node_is(node, FD_OP_KEEPS_GRADIENT);
}

static void trace_write(path_tracer *tracer, element_range result) {
    fd_node *node = result.value->node;
    tracer->path.has_race |= fd_race_of(tracer->walk->scratch, node).earlier != NULL;
    if (fd_kind_of(node) == FD_WAIT) {
        trace_collective(tracer, result);
        return;
    }
    const fd_values inputs = fd_inputs_of(tracer->walk->scratch, result.value);
    if (!is_pass_through(node)) {
        if (node->op->site->phase == FD_BACKWARD && inputs.count &&
            inputs.items[0]->access->use == FD_READS) {
            FD_PUSH(tracer->walk->scratch, tracer->path.sources, result.value);
        }
        return;
    }
    if (fd_node_is(node, FD_OP_JOINS)) {
        trace_packing(tracer, result, &inputs);
        return;
    }
    const bool keeps_order = is_contiguous(result.value->access->layout);
    for (size_t i = 0; i < inputs.count; i++) {
        fd_value *input = inputs.items[i];
        if (input->access->use == FD_READS && elements_of(input) == elements_of(result.value)) {
            enqueue(tracer,
                    keeps_order ? (element_range){input, result.first, result.end} : whole(input));
        } else if (input->access->use == FD_READS && i == 0) {
            enqueue(tracer, whole(input));
        }
    }
}

fd_gradient_path fd_trace_gradient(fd_walk *walk, fd_value *gradient,
                                   const fd_strings *stop_groups) {
    path_tracer tracer = {
        .walk = walk, .own_trace = fd_trace_of(gradient->node), .stop_groups = stop_groups};
    enqueue(&tracer, whole(gradient));
    for (size_t next = 0; next < tracer.pending.count; next++) {
        const fd_value *read = narrowed(walk->scratch, tracer.pending.items[next]);
        /* What an earlier step left in the gradient is no part of this one's path. */
        if (!read->previous_write && read->access->use != FD_WRITES) {
            continue;
        }
        const fd_values writes = fd_sources_of(&walk->flow, (fd_value *)read).writes;
        for (size_t i = 0; i < writes.count; i++) {
            if (writes.items[i]->node->graph == read->node->graph) {
                trace_write(&tracer, range_read_by(writes.items[i], read));
            }
        }
    }
    return tracer.path;
}

static bool reads_any_of(const fd_node *node, const fd_values *holders) {
    for (uint32_t i = 0; i < node->op->access_count; i++) {
        const fd_access *read = node->values[i].access;
        for (size_t k = 0; read->use == FD_READS && k < holders->count; k++) {
            const fd_access *held = holders->items[k]->access;
            if (read->storage == held->storage &&
                fd_span_overlaps(fd_access_hull(read), fd_access_hull(held))) {
                return true;
            }
        }
    }
    return false;
}

fd_launches fd_later_reductions(fd_arena *scratch, const fd_value *gradient) {
    fd_launches launches = {0};
    if (!(gradient->node->op->site->traits & FD_PARTIAL)) {
        return launches;
    }
    fd_values holders = {0}; /* the gradient, its copies, and what reductions have made of them */
    FD_PUSH(scratch, holders, (fd_value *)gradient);
    const fd_step_graph *graph = gradient->node->graph;
    const fd_node *end = graph->nodes + graph->step.op_count;
    for (fd_node *node = gradient->node + 1; node < end && holders.count < MOST_COPIES; node++) {
        const bool reduces = node->op->extras->collective && fd_node_is(node, FD_OP_REDUCTION);
        if (!(reduces || node->op->site->traits & FD_COPIES) || !reads_any_of(node, &holders)) {
            continue;
        }
        if (reduces) {
            FD_PUSH(scratch, launches, node);
        }
        const fd_node *writer = reduces && fd_linked(node) ? fd_linked(node) : node;
        for (uint32_t i = 0; i < writer->op->access_count; i++) {
            if (writer->values[i].access->use == FD_WRITES) {
                FD_PUSH(scratch, holders, &writer->values[i]);
            }
        }
    }
    return launches;
}

fd_node *fd_first_reader(const fd_value *gradient) {
    if (!gradient || gradient->access->use == FD_WRITES) {
        return gradient ? gradient->node : NULL;
    }
    const fd_step_graph *graph = gradient->node->graph;
    for (const fd_value *value = gradient; value < graph->values + graph->value_count; value++) {
        const bool computes =
            fd_kind_of(value->node) == FD_COMPUTE || fd_kind_of(value->node) == FD_LAUNCH;
        if (computes && value->access->use == FD_READS &&
            value->access->storage == gradient->access->storage &&
            fd_span_overlaps(fd_access_hull(value->access), fd_access_hull(gradient->access))) {
            return value->node;
        }
    }
    return gradient->node;
}
