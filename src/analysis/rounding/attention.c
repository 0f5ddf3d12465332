/* Compares the scale of a fused attention with that of one which is written out. In a young model
 * all scores are near 0, so a wrong scale moves the output by less than bfloat16 rounds it, and no
 * op of one run has the other's scalar.
 *
 * The written form is a softmax that leads back, through masks, casts and factors, to a matrix
 * product. In both forms, factors on the queries and keys count too. One may also be folded into
 * something earlier, and the sizes of the queries and keys then show that. */
#include "analysis/rounding/rounding.h"
#include "base/occurrence.h"
#include "trace/describe.h"

enum { MOST_HOPS = 8 };

typedef struct attention {
    fd_node *node; /* the fused op; or the last factor's, or else the softmax */
    bool is_fused;
    double scale;
    double size; /* the product of the queries' and the keys' root mean squares */
} attention;

typedef FD_VECTOR(attention) attentions;

static double named_number(fd_arena *arena, const fd_node *node, const char *name, double absent) {
    for (uint32_t i = 0; i < node->op->argument_count; i++) {
        const fd_argument *argument = &node->op->arguments[i];
        if (fd_equal(fd_slot_name(arena, node->op->site, argument->slot), name)) {
            return argument->type == FD_REAL      ? argument->real
                   : argument->type == FD_INTEGER ? (double)argument->integer
                                                  : absent;
        }
    }
    return absent;
}

/* What the op multiplies its first tensor by; NaN if it does something else. */
static double factor_of(fd_flow *flow, fd_node *node) {
    if (!fd_node_is(node, FD_OP_SCALE)) {
        return fd_node_is(node, FD_OP_CASTS_OR_COPIES) ? 1 : NAN;
    }
    double other = named_number(flow->arena, node, "other", NAN);
    if (isnan(other) && node->op->access_count > 2 && node->op->accesses[1].layout->elements == 1) {
        const fd_value *write = fd_only_source(flow, &node->values[1]);
        other = write ? fd_norm(write->access) : NAN;
    }
    return fd_node_is(node, FD_OP_DIVIDE) ? 1 / other : other;
}

/* Takes in the factors of the queries or the keys, and their size before those. */
static void add_operand(fd_flow *flow, fd_value *read, attention *found) {
    const fd_value *write = fd_only_source(flow, read);
    for (int hop = 0; write && hop < MOST_HOPS && !isnan(factor_of(flow, write->node)); hop++) {
        found->scale *= factor_of(flow, write->node);
        write = fd_only_source(flow, write->node->values);
    }
    found->size *=
        write ? fd_norm(write->access) / sqrt((double)write->access->layout->elements) : NAN;
}

static attention fused_attention(fd_flow *flow, fd_node *node) {
    const fd_layout *queries = node->op->accesses->layout;
    const double width = queries->ndim ? (double)queries->shape[queries->ndim - 1] : 1;
    attention found = {node, true, named_number(flow->arena, node, "scale", 1 / sqrt(width)), 1};
    add_operand(flow, &node->values[0], &found);
    add_operand(flow, &node->values[1], &found);
    return found;
}

/* Its size is NaN if the softmax is no attention's. */
static attention written_attention(fd_flow *flow, fd_node *softmax) {
    attention found = {softmax, false, 1, 1};
    fd_value *write = fd_only_source(flow, softmax->values);
    for (int hop = 0; write && hop < MOST_HOPS; hop++) {
        fd_node *node = write->node;
        const uint32_t count = node->op->access_count;
        if (fd_node_is(node, FD_OP_BATCHED_PRODUCT) && count > 2) {
            found.scale *= named_number(flow->arena, node, "alpha", 1);
            add_operand(flow, &node->values[count - 3], &found);
            add_operand(flow, &node->values[count - 2], &found);
            return found;
        }
        found.scale *= fd_node_is(node, FD_OP_APPLIES_MASK) ? 1 : factor_of(flow, node);
        found.node = found.node == softmax && fd_node_is(node, FD_OP_SCALE) ? node : found.node;
        write = node->op->accesses->use == FD_READS ? fd_only_source(flow, node->values) : NULL;
    }
    found.size = NAN;
    return found;
}

static attentions find_attentions(fd_flow *flow, const fd_nodes *live) {
    attentions all = {0};
    for (size_t i = 0; i < live->count; i++) {
        fd_node *node = live->items[i];
        const bool is_fused = fd_node_is(node, FD_OP_FUSED_ATTENTION) && node->op->access_count > 2;
        if (node->op->site->phase == FD_BACKWARD ||
            !(is_fused || (fd_node_is(node, FD_OP_SOFTMAX) && node->op->access_count))) {
            continue;
        }
        const attention found =
            is_fused ? fused_attention(flow, node) : written_attention(flow, node);
        if (is_fused || !isnan(found.size)) {
            FD_PUSH(flow->arena, all, found);
        }
    }
    return all;
}

void fd_find_other_attention_scales(fd_rounding_judge *judge) {
    fd_arena *scratch = judge->comparison->scratch;
    fd_flow flow = {.arena = scratch};
    const attentions sides[] = {find_attentions(&flow, &judge->live[0]),
                                find_attentions(&flow, &judge->live[1])};
    const fd_occurrences pairs = fd_occurrences_for(scratch, sides[0].count, sides[1].count);
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < sides[side].count; i++) {
            const fd_node *node = sides[side].items[i].node;
            const char *module =
                fd_common_module(judge->comparison, fd_trace_of(node), node->op->site->module);
            pairs.keys[side][i] = fd_hash_string(module ? module : "") | 1;
        }
    }
    fd_pair_by_occurrence(&pairs, sides[0].count, sides[1].count, true);
    for (size_t i = 0; i < sides[0].count; i++) {
        const attention *a = &sides[0].items[i];
        const attention *b =
            pairs.matches[i] == FD_NO_MATCH ? a : &sides[1].items[pairs.matches[i]];
        /* A factor that is a tensor has been rounded to its dtype. */
        const double explained =
            judge->floor / FD_FLOOR_EPSILONS + FD_FAULT_SCORE * fabs(log(b->size / a->size));
        if (a->is_fused != b->is_fused && fabs(log(b->scale / a->scale)) > explained &&
            !fd_ignores_op(judge->comparison->analysis->options, a->node->op->site)) {
            fd_add_argument_finding(judge, FD_ATTENTION_SCALE, (fd_node *const[]){a->node, b->node},
                                    "scale",
                                    (const char *const[]){fd_format(scratch, "%.6g", a->scale),
                                                          fd_format(scratch, "%.6g", b->scale)});
        }
    }
}
