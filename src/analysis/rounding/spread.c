/* Finds which of a step's boundaries a fault can reach, so that the others are judged as if there
 * were none. With a wrong query projection, that leaves the key and value projections.
 *
 * One pass goes forward through each rank's step with a set of spoilt storages. Where the trace
 * cannot show that a value is out of reach, it is taken to be within it: after a spoilt value has
 * gone to Python or into compiled code, in a later draw, and in whatever a rank receives. */
#include "align/align.h"
#include "analysis/boundaries/boundaries.h"
#include "analysis/rounding/deviation.h"

/* Each origin costs a pass. Behind so many, everything counts as within reach. */
enum { MOST_PASSES = 16 };

/* The same op in every layer. */
static uint64_t line_key(const fd_node *node) {
    return fd_mix(fd_keys_of(node)->line, fd_keys_of(node)->name);
}

/* A library's faulty kernel is called from many lines, but by modules of one class. */
static uint64_t class_key(const fd_node *node) {
    const fd_site *site = node->op->site;
    return fd_mix(fd_mix(site->name_hash, site->phase), fd_hash_string(site->module_class));
}

static uint64_t storage_key(const fd_node *node, const fd_access *access) {
    return fd_mix((uintptr_t)node->graph, 0) + access->storage;
}

static uint64_t value_key(const fd_value *value) { return (uintptr_t)value / sizeof *value; }

static bool is_source(const fd_spread *spread, const fd_node *node) {
    return fd_map_get(&spread->sources, (uintptr_t)node) ||
           (fd_kind_of(node) != FD_MARK && (fd_map_get(&spread->sources, line_key(node)) ||
                                            fd_map_get(&spread->sources, class_key(node))));
}

static bool reads_spoilt(const fd_spread *spread, const fd_node *node, bool has_any) {
    for (uint32_t i = 0; i < node->op->access_count; i++) {
        const fd_access *access = &node->op->accesses[i];
        if (access->storage ? fd_set_has(&spread->storages, storage_key(node, access)) : has_any) {
            return true;
        }
    }
    return false;
}

static void spread_through(fd_step_judge *step, const fd_step_graph *graph) {
    fd_arena *arena = step->comparison->scratch;
    fd_spread *spread = &step->spread;
    bool has_any = false;
    bool has_all = false;
    for (size_t i = 0; i < graph->step.op_count; i++) {
        const fd_node *node = &graph->nodes[i];
        const fd_op *op = node->op;
        const bool is_receive =
            op->extras->collective && op->extras->collective->pattern == FD_RECEIVE;
        has_all |= has_any && fd_hides_work(op->site);
        if (!(has_all || is_receive || (has_any && op->extras->draw) || is_source(spread, node) ||
              reads_spoilt(spread, node, has_any))) {
            continue;
        }
        has_any = true;
        has_all |= op->site->kind == FD_ESCAPE;
        step->judge->python_has_read |= op->site->kind == FD_ESCAPE;
        for (uint32_t k = 0; k < op->access_count; k++) {
            const fd_access *access = &op->accesses[k];
            fd_set_add(arena, &spread->values, value_key(&node->values[k]));
            if (access->use == FD_WRITES || access->use == FD_WILL_RECEIVE) {
                fd_set_add(arena, &spread->storages, storage_key(node, access));
            }
        }
    }
}

static void spread_again(fd_step_judge *step) {
    fd_analysis *analysis = step->comparison->analysis;
    fd_spread *spread = &step->spread;
    spread->is_everywhere |= spread->passes++ == MOST_PASSES;
    for (int side = 0; side < 2 && !spread->is_everywhere; side++) {
        const fd_rank_traces *traces = &analysis->run_views[side].traces;
        for (size_t i = 0; i < traces->count; i++) {
            const fd_step_graph *graph = fd_load_step(traces->items[i], step->judge->step);
            if (graph) {
                spread_through(step, graph);
            }
        }
    }
}

void fd_spread_from_arguments(fd_step_judge *step) {
    const fd_nodes *nodes = &step->judge->other_arguments;
    for (size_t i = 0; i < nodes->count; i++) {
        fd_map_put(step->comparison->scratch, &step->spread.sources, (uintptr_t)nodes->items[i], 1);
    }
    if (nodes->count) {
        spread_again(step);
    }
}

void fd_spread_from_fault(fd_step_judge *step, const fd_boundary *boundary,
                          const fd_boundary_fault *fault) {
    fd_arena *arena = step->comparison->scratch;
    fd_spread *spread = &step->spread;
    spread->is_everywhere |= fd_is_light(step->comparison->analysis->report);
    /* A gradient is marked late, when clipping may have handed its error on already. */
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < boundary->pieces[side].count; i++) {
            const fd_piece *piece = &boundary->pieces[side].items[i];
            fd_set_add(arena, &spread->storages, storage_key(piece->mark, piece->access));
        }
    }
    if (fd_names_faulty_op(fault->finding.type)) {
        fd_map_put(arena, &spread->sources, line_key(fault->node), 1);
    } else if (fault->finding.type != FD_BOUNDARY_NOT_REDUCED) {
        for (int side = 0; side < 2; side++) {
            for (size_t i = 0; i < fault->producers[side].ops.count; i++) {
                const fd_node *node = fault->producers[side].ops.items[i];
                fd_map_put(arena, &spread->sources, class_key(node), 1);
            }
        }
    }
    spread_again(step);
}

bool fd_is_behind_fault(const fd_step_judge *step, const fd_boundary *boundary) {
    bool is_behind = step->spread.is_everywhere || fd_follows_settings(step, boundary);
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; !is_behind && i < boundary->pieces[side].count; i++) {
            is_behind =
                fd_set_has(&step->spread.values, value_key(boundary->pieces[side].items[i].value));
        }
    }
    return is_behind;
}
