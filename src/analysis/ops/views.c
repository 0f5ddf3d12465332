/* The data agrees, and the two sides look at it differently: another slice, index, transpose or
 * conjugate.
 *
 * Views write nothing, so the dataflow goes straight from the write to the read. The view ops
 * between the two are found by going back from the read, to each op whose result has the wanted
 * offset and strides. The origin is the first of them that differs. In `data[i].t()` with another
 * `i`, both views differ, and the `select` is blamed. */
#include "analysis/ops/rules.h"

/* Both bound the search for one read's views. */
enum { LONGEST_VIEW_CHAIN = 32, MOST_OPS_SEARCHED = 1 << 17 };

typedef struct view_chain {
    fd_value *results[LONGEST_VIEW_CHAIN]; /* the read's own view first */
    size_t count;
} view_chain;

static fd_value *result_like(const fd_node *node, const fd_access *wanted) {
    for (uint32_t i = 0; fd_kind_of(node) == FD_VIEW && i < node->op->access_count; i++) {
        const fd_access *access = node->values[i].access;
        if (access->use == FD_VIEW_RESULT && access->storage == wanted->storage &&
            access->offset == wanted->offset &&
            fd_same_arrangement(access->layout, wanted->layout)) {
            return &node->values[i];
        }
    }
    return NULL;
}

static view_chain chain_of(const fd_value *read, const fd_value *write) {
    view_chain chain = {.count = 0};
    const fd_access *wanted = read->access;
    const fd_node *node = read->node;
    for (int searched = 0; searched < MOST_OPS_SEARCHED && chain.count < LONGEST_VIEW_CHAIN;
         searched++) {
        const bool is_the_write = wanted->offset == write->access->offset &&
                                  fd_same_arrangement(wanted->layout, write->access->layout);
        node = is_the_write ? NULL : fd_previous_node(node);
        if (!node || node == write->node || node->graph->number < read->node->graph->number - 1) {
            break;
        }
        fd_value *result = result_like(node, wanted);
        const fd_access *base = node->op->access_count ? node->op->accesses : NULL;
        if (result && base && base->use == FD_VIEW_BASE && !result_like(node, base)) {
            chain.results[chain.count++] = result;
            wanted = base;
        }
    }
    return chain;
}

/* The view that gave a read its signs, or NULL. `z.conj().imag` takes the conjugation off again and
 * negates, and then the origin is still the `conj`. */
static fd_value *origin_of_signs(const fd_value *read, const fd_value *write) {
    fd_value *origin = NULL;
    uint32_t signs = read->access->layout->signs;
    const fd_node *node = fd_previous_node(read->node);
    for (int searched = 0; node && node != write->node && searched < MOST_OPS_SEARCHED;
         searched++) {
        const fd_access *accesses = node->op->accesses;
        if (fd_kind_of(node) == FD_VIEW && node->op->access_count == 2 &&
            accesses[1].storage == read->access->storage && accesses[1].layout->signs == signs &&
            accesses[0].layout->signs != signs) {
            signs = accesses[0].layout->signs;
            origin = &node->values[1];
        } else if (origin && !signs && node->op->site->stack != origin->node->op->site->stack) {
            break;
        }
        node = fd_previous_node(node);
    }
    return origin;
}

/* If one read has signs and the other has none, that is the view to blame. */
static void prefer_signs(fd_value *const reads[2], fd_value *const writes[2], fd_value *views[2]) {
    for (int side = 0; side < 2; side++) {
        fd_value *origin =
            reads[side]->access->layout->signs && !reads[1 - side]->access->layout->signs
                ? origin_of_signs(reads[side], writes[side])
                : NULL;
        if (origin) {
            views[side] = origin;
            views[1 - side] = NULL;
        }
    }
}

static void add_view_details(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    fd_report *report = walk->report;
    fd_op_details *details = fd_new_op_details(walk, candidate, finding);
    fd_view_details *view = &details->view;
    const bool has_argument = candidate->arguments[0] && candidate->arguments[1];
    if (has_argument) {
        view->argument.name = fd_report_format(
            report, "%s",
            fd_slot_name(walk->scratch, candidate->nodes[0]->op->site, candidate->slot));
    }
    view->types_differ = candidate->values[0]->access->layout->type_key !=
                         candidate->values[1]->access->layout->type_key;
    finding->shows_not_finite =
        !has_argument && view->types_differ && fd_shows_not_finite(details->tensors);
    for (int side = 0; side < 2; side++) {
        const fd_access *access = candidate->values[side]->access;
        const int64_t width = (int64_t)fd_dtype_size(access->layout->dtype);
        view->first_elements[side] =
            (access->offset - candidate->evidence[side]->access->offset) / (width ? width : 1);
        view->signs[side] = access->layout->signs;
        for (int dim = 0; dim < access->layout->ndim; dim++) {
            FD_PUSH(&report->arena, view->strides[side], access->layout->strides[dim]);
        }
        if (has_argument) {
            view->argument.values[side] = fd_report_format(
                report, "%s",
                fd_argument_text(walk->scratch, candidate->nodes[side]->op, candidate->slot));
        }
    }
}

static void find_argument(fd_candidate *candidate) {
    const fd_op *a = candidate->nodes[0]->op;
    const fd_op *b = candidate->nodes[1]->op;
    for (uint32_t i = 0; i < a->argument_count && i < b->argument_count; i++) {
        const fd_argument *x = &a->arguments[i];
        const fd_argument *y = &b->arguments[i];
        if (x->slot == y->slot && x->type == FD_INTEGER && y->type == FD_INTEGER &&
            x->integer != y->integer) {
            candidate->slot = x->slot;
            candidate->arguments[0] = x;
            candidate->arguments[1] = y;
            return;
        }
    }
}

static bool views_agree(fd_value *const views[2], fd_value *const writes[2]) {
    return views[0]->access->offset - writes[0]->access->offset ==
               views[1]->access->offset - writes[1]->access->offset &&
           fd_same_arrangement(views[0]->access->layout, views[1]->access->layout);
}

static bool takes_same_elements(fd_value *const reads[2], fd_value *const writes[2]) {
    return reads[0]->access->layout->elements == reads[1]->access->layout->elements &&
           reads[0]->access->offset - writes[0]->access->offset ==
               reads[1]->access->offset - writes[1]->access->offset;
}

/* The view that the other side makes of `write` in the same call, or NULL. */
static fd_value *view_in_same_call(const fd_value *view, const fd_value *write) {
    const fd_step_graph *graph = fd_partner_graph(view->node->graph);
    const uint64_t place = fd_keys_of(view->node)->full;
    const size_t index = (size_t)(view - view->node->values);
    for (size_t i = 0; graph && i < graph->step.op_count; i++) {
        fd_node *node = &graph->nodes[i];
        if (fd_kind_of(node) == FD_VIEW && fd_keys_of(node)->full == place &&
            fd_call_number(node) == fd_call_number(view->node)) {
            return index < node->op->access_count &&
                           node->values[index].access->storage == write->access->storage
                       ? &node->values[index]
                       : NULL;
        }
    }
    return NULL;
}

/* A side has no views in its chain if it reads the tensor as it was written. It may still have made
 * some: one that takes everything, as `x[:n]` may, or one that it undid. So an op is blamed as
 * one-sided only if the other side does not make the same call. */
static void find_unchained_view(view_chain *chain, int side, fd_value *const writes[2],
                                fd_value *views[2]) {
    for (;;) {
        views[!side] = view_in_same_call(views[side], writes[!side]);
        if (!views[!side] || !views_agree(views, writes)) {
            return;
        }
        views[!side] = NULL;
        if (!chain->count) {
            return;
        }
        views[side] = chain->results[--chain->count];
    }
}

void fd_blame_view(fd_walk *walk, fd_value *const reads[2], fd_value *const writes[2],
                   const fd_query *query) {
    const int64_t step = reads[0]->node->graph->number;
    view_chain chains[] = {chain_of(reads[0], writes[0]), chain_of(reads[1], writes[1])};
    fd_value *views[2] = {NULL, NULL};
    do {
        for (int side = 0; side < 2; side++) {
            views[side] = chains[side].count ? chains[side].results[--chains[side].count] : NULL;
        }
    } while (views[0] && views[1] && views_agree(views, writes));
    prefer_signs(reads, writes, views);

    if (!views[0] != !views[1]) {
        const int side = !views[0];
        find_unchained_view(&chains[side], side, writes, views);
    }
    const bool has_views = views[0] || views[1];
    fd_value *const *blamed = has_views ? views : reads;
    fd_node *const nodes[] = {blamed[0] ? blamed[0]->node : NULL,
                              blamed[1] ? blamed[1]->node : NULL};
    const bool is_same_op =
        nodes[0] && nodes[1] && fd_equal(fd_name_of(nodes[0]), fd_name_of(nodes[1]));
    fd_finding_type type = FD_OTHER_VIEW;
    if (nodes[!nodes[0]]->op->site->phase == FD_DATA) {
        type = FD_OTHER_VIEW_OF_DATASET;
    } else if (!is_same_op && takes_same_elements(reads, writes)) {
        type = FD_OTHER_VIEW_OP;
    }
    fd_candidate *candidate = fd_new_candidate(walk, type, nodes[0], nodes[1], query);
    /* A view that was made ahead, as by iterating over a tensor, is chosen when it is read. */
    candidate->step = step;
    candidate->add_details = add_view_details;
    candidate->rests_on_size = fd_values_differ(writes[0]->access, writes[1]->access);
    candidate->confidence = candidate->rests_on_size ? FD_MEDIUM : FD_HIGH;
    for (int side = 0; side < 2; side++) {
        candidate->values[side] = views[0] && views[1] ? views[side] : reads[side];
        candidate->evidence[side] = writes[side];
    }
    if (is_same_op && has_views) {
        find_argument(candidate);
    }
    fd_add_layout_keys(walk, candidate, reads[0]->access->layout, reads[1]->access->layout);
    fd_add_layout_keys(walk, candidate, candidate->values[0]->access->layout,
                       candidate->values[1]->access->layout);
    /* A slice that was made long ago is out of the chain's reach, and its shift shows at later
     * views. */
    const int64_t shift = (reads[0]->access->offset - writes[0]->access->offset) -
                          (reads[1]->access->offset - writes[1]->access->offset);
    if (shift) {
        fd_add_key(walk, candidate, "shift", fd_keys_of(writes[0]->node)->line, (uint64_t)shift);
    }
    /* Inputs and labels are picked by one index, often on two lines. */
    if (candidate->arguments[0]) {
        fd_add_key(walk, candidate, "index",
                   fd_mix((uint64_t)candidate->step, (uint64_t)candidate->arguments[0]->integer),
                   (uint64_t)candidate->arguments[1]->integer);
    }
    /* A view in backward only undoes one in forward, which is the origin. */
    candidate->status =
        *fd_candidate_node(candidate)->op->site->node ? FD_DEPENDENT : FD_INDEPENDENT;
    fd_add_candidate(walk, candidate);
}
