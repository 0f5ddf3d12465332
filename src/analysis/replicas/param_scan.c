/* Reads what one step of one rank says about its parameters, into the parameter table.
 *
 * A step has marks for parameters, gradients, optimizer state and buffers. The parameters' marks
 * are matched to the copies that earlier steps have shown, and each other mark is given to a
 * parameter by its name:
 *
 *   gradient "up.weight"                  the parameter of the same name
 *   optimizer state "up.weight.exp_avg"   the parameter whose name begins it
 *   buffer "norm.running_mean"            the first parameter of the nearest module, "norm.weight"
 *
 * A copy keeps the latest digest of each of its tensors, for drift.c. It also keeps its starting
 * value and the collectives behind its first gradient, for replica_groups.c. */
#include "analysis/replicas/gradient_path.h"
#include "analysis/replicas/param_table.h"
#include "base/assert.h"

static uint64_t name_key(const char *owner, const char *name, size_t length) {
    uint64_t key = fd_hash_string(owner);
    for (size_t i = 0; i < length; i++) {
        key = fd_mix(key, (unsigned char)name[i]);
    }
    return key;
}

static uint64_t whole_name_key(const fd_site *site) {
    return name_key(site->module_class, site->name, strlen(site->name));
}

static uint64_t memory_key(const fd_value *mark) {
    const fd_access *access = mark->access;
    return fd_mix(fd_mix(access->storage, (uint64_t)access->offset), access->layout->type_key);
}

static fd_param_copy *copy_at(const fd_rank_params *rank_params, const fd_map *map, uint64_t key) {
    const uint64_t index = fd_map_get(map, key);
    return index ? rank_params->copies.items[index - 1] : NULL;
}

static void add_copy(fd_param_table *table, fd_rank_params *rank_params, const fd_value *mark,
                     uint64_t key) {
    const fd_site *site = mark->node->op->site;
    fd_param_copy *copy = FD_NEW(table->arena, fd_param_copy, 1);
    *copy = (fd_param_copy){.rank_params = rank_params,
                            .name = site->name,
                            .owner = site->module_class,
                            .layout = mark->access->layout,
                            .key = key,
                            .local_sgd_from = INT64_MAX,
                            .id = fd_add_set(table->arena, &table->replica_sets)};
    FD_PUSH(table->arena, rank_params->copies, copy);
    fd_map_put(table->arena, &rank_params->by_key, key, rank_params->copies.count);
}

/* Two models of one class have the same names, so the first that this step has not met is taken. */
static fd_param_copy *find_by_name(fd_param_table *table, fd_rank_params *rank_params,
                                   const fd_value *mark, fd_param_copies *new_copies) {
    uint64_t key = fd_mix(whole_name_key(mark->node->op->site), mark->access->layout->type_key);
    fd_param_copy *copy = copy_at(rank_params, &rank_params->by_key, key);
    while (copy && copy->stamp == table->stamp) {
        key = fd_mix(key, 1);
        copy = copy_at(rank_params, &rank_params->by_key, key);
    }
    if (!copy && new_copies) {
        add_copy(table, rank_params, mark, key);
        copy = copy_at(rank_params, &rank_params->by_key, key);
        FD_PUSH(&table->analysis->scratch, *new_copies, copy);
    }
    if (copy) {
        copy->stamp = table->stamp;
        fd_map_put(table->arena, &rank_params->by_memory, memory_key(mark),
                   fd_map_get(&rank_params->by_key, key));
    }
    return copy;
}

/* Parameters are recognised by their memory, and by their names if they are new or have moved. */
static fd_param_marks find_parameters(fd_param_table *table, fd_rank_params *rank_params,
                                      const fd_step_graph *graph, fd_param_copies *new_copies) {
    fd_arena *scratch = &table->analysis->scratch;
    const fd_values marks = fd_marked(scratch, graph, FD_PARAMETER);
    fd_param_copy **known = FD_NEW(scratch, fd_param_copy *, marks.count);
    table->stamp++;
    for (size_t i = 0; i < marks.count; i++) {
        known[i] = copy_at(rank_params, &rank_params->by_memory, memory_key(marks.items[i]));
        /* Two parameters may share their memory. */
        known[i] = known[i] && fd_equal(known[i]->name, fd_name_of(marks.items[i]->node)) ? known[i]
                                                                                          : NULL;
        if (known[i]) {
            known[i]->stamp = table->stamp;
        }
    }
    fd_param_marks found = {0};
    for (size_t i = 0; i < marks.count; i++) {
        fd_value *mark = marks.items[i];
        if (!known[i] && fd_has_digest(mark->access) && mark->access->layout->elements &&
            !fd_ignores_state(table->analysis->options, mark->node->op->site)) {
            known[i] = find_by_name(table, rank_params, mark, new_copies);
        }
        if (known[i]) {
            FD_PUSH(scratch, found, (fd_param_mark){known[i], mark, FD_PARAMETER, ""});
        }
    }
    return found;
}

/* When a job ends, its model may be gone, and then the last writes show how it was left. */
static void find_last_writes(fd_param_table *table, const fd_rank_params *rank_params,
                             const fd_step_graph *graph, fd_param_marks *found) {
    for (size_t i = graph->value_count; i-- > 0;) {
        fd_value *write = &graph->values[i];
        fd_param_copy *copy = write->access->use == FD_WRITES && fd_has_digest(write->access)
                                  ? copy_at(rank_params, &rank_params->by_memory, memory_key(write))
                                  : NULL;
        if (copy && copy->stamp != table->stamp) {
            copy->stamp = table->stamp;
            FD_PUSH(&table->analysis->scratch, *found,
                    (fd_param_mark){copy, write, FD_PARAMETER, ""});
        }
    }
}

/* The length of a dotted name without its last part. */
static size_t parent_length(const char *name, size_t length) {
    const char *dot = memrchr(name, '.', length);
    return dot ? (size_t)(dot - name) : 0;
}

static void put_if_absent(fd_arena *arena, fd_map *map, uint64_t key, size_t index) {
    if (!fd_map_get(map, key)) {
        fd_map_put(arena, map, key, index + 1);
    }
}

/* The entry of the longest leading part of the mark's name that has one. */
static uint64_t find_ancestor(const fd_map *map, const fd_site *site, size_t *length) {
    uint64_t found = 0;
    for (*length = strlen(site->name); !found && *length;) {
        *length = parent_length(site->name, *length);
        found = fd_map_get(map, name_key(site->module_class, site->name, *length));
    }
    return found;
}

fd_param_marks fd_find_param_marks(fd_param_table *table, fd_rank_params *rank_params,
                                   const fd_step_graph *graph, fd_param_copies *new_copies) {
    fd_arena *scratch = &table->analysis->scratch;
    fd_param_marks found = find_parameters(table, rank_params, graph, new_copies);
    if (graph->entry->summary.ending == FD_CLOSED) {
        find_last_writes(table, rank_params, graph, &found);
    }
    /* Of two parameters with one name, the optimizer's is marked first. */
    fd_map parameters = {0};
    fd_map modules = {0};
    for (size_t i = 0; i < found.count; i++) {
        const fd_param_copy *copy = found.items[i].copy;
        size_t length = strlen(copy->name);
        put_if_absent(scratch, &parameters, name_key(copy->owner, copy->name, length), i);
        while (length) {
            length = parent_length(copy->name, length);
            put_if_absent(scratch, &modules, name_key(copy->owner, copy->name, length), i);
        }
    }
    for (size_t i = 0; i < graph->value_count; i++) {
        const fd_site *site = graph->values[i].node->op->site;
        const char *suffix = "";
        uint64_t index = 0;
        size_t length = 0;
        if (site->role == FD_GRADIENT || site->role == FD_INITIAL_PARAMETER) {
            index = fd_map_get(&parameters, whole_name_key(site));
        } else if (site->role == FD_OPTIMIZER_STATE) {
            index = find_ancestor(&parameters, site, &length);
            suffix = site->name + length + (site->name[length] == '.');
        } else if (site->role == FD_BUFFER) {
            index = find_ancestor(&modules, site, &length);
            suffix = site->name;
        }
        if (index && index <= found.count && !graph->values[i].position &&
            !fd_ignores_state(table->analysis->options, site)) {
            const fd_param_mark param_mark = {found.items[index - 1].copy, &graph->values[i],
                                              site->role, suffix};
            FD_PUSH(scratch, found, param_mark);
        }
    }
    return found;
}

uint64_t fd_tensor_key(const fd_param_mark *param_mark) {
    return fd_mix(fd_mix(param_mark->role, fd_hash_string(param_mark->suffix)),
                  param_mark->value->access->layout->type_key);
}

static bool follows_backward(const fd_node *node) {
    for (size_t back = 1; back <= fd_index_of(node); back++) {
        if ((node - back)->op->site->phase == FD_BACKWARD) {
            return true;
        }
    }
    return false;
}

fd_value *fd_update_by_hand(const fd_value *parameter) {
    fd_value *write = parameter->previous_write;
    return write && fd_same_view(write->access, parameter->access) && follows_backward(write->node)
               ? write
               : NULL;
}

/* A forward pass may change a parameter too, as a codebook's update and `max_norm` do. */
static bool is_training(const fd_value *write, bool is_by_hand) {
    return fd_kind_of(write->node) == FD_COMPUTE && (write->node->op->site->phase == FD_FORWARD ||
                                                     (is_by_hand && follows_backward(write->node)));
}

fd_value *fd_start_of(fd_value *mark) {
    const bool is_by_hand = !(mark->node->graph->entry->summary.roles & 1U << FD_GRADIENT);
    fd_value *write = mark->previous_write;
    while (write && is_training(write, is_by_hand)) {
        write = write->previous_write;
    }
    const bool is_usable = write && write != mark->previous_write && fd_has_digest(write->access) &&
                           fd_same_view(write->access, mark->access);
    return is_usable ? write : mark;
}

static void note_start(fd_param_copy *copy, const fd_value *start) {
    fd_access_fingerprint(start->access, &copy->start);
    const fd_value *write = start->access->use == FD_WRITES ? start : start->previous_write;
    const fd_draw *draw = write ? write->node->op->extras->draw : NULL;
    copy->was_drawn = draw && !draw->generator;
}

/* Notes the copy's first gradient. An update by hand counts only if a gradient feeds it. */
static void note_gradient(fd_param_table *table, fd_param_copy *copy, fd_value *mark) {
    fd_value *gradient = mark->node->op->site->role == FD_GRADIENT ? mark : fd_update_by_hand(mark);
    if (!gradient) {
        return;
    }
    const fd_gradient_path path = fd_trace_gradient(table->analysis->walk, gradient, NULL);
    if (!path.sources.count && !path.collectives.count && gradient->access->use == FD_WRITES) {
        return;
    }
    copy->is_trained = true;
    copy->first_gradient = gradient->access->use == FD_WRITES ? 0 : gradient->access->digest;
    copy->gradient_is_received = path.is_received;
    for (size_t i = 0; i < path.collectives.count; i++) {
        fd_add_once(table->arena, &copy->reductions,
                    path.collectives.items[i]->op->extras->collective->group);
    }
    const fd_launches later = fd_later_reductions(&table->analysis->scratch, gradient);
    for (size_t i = 0; i < later.count; i++) {
        fd_add_once(table->arena, &copy->reductions, later.items[i]->op->extras->collective->group);
    }
}

static void note_value(fd_param_table *table, const fd_param_mark *param_mark) {
    fd_param_copy *copy = param_mark->copy;
    const fd_access *access = param_mark->value->access;
    fd_fingerprint *fingerprint = FD_NEW(&table->analysis->scratch, fd_fingerprint, 1);
    fd_access_fingerprint(access, fingerprint);
    const fd_tracked_tensor tensor = {.role = param_mark->role,
                                      .name = param_mark->value->node->op->site->name,
                                      .suffix = param_mark->suffix,
                                      .key = fd_tensor_key(param_mark),
                                      .digest = access->digest,
                                      .step = param_mark->value->node->graph->number,
                                      .fingerprint = fingerprint,
                                      .dtype = access->layout->dtype};
    for (size_t i = 0; i < copy->tensors.count; i++) {
        if (copy->tensors.items[i].key == tensor.key) {
            copy->tensors.items[i] = tensor;
            return;
        }
    }
    FD_PUSH(table->arena, copy->tensors, tensor);
}

void fd_scan_params(fd_param_table *table, fd_rank_params *rank_params, fd_step_graph *graph,
                    fd_param_copies *new_copies) {
    FD_ASSERT(graph->trace->process == rank_params->process);
    const size_t known = rank_params->copies.count;
    const fd_param_marks param_marks = fd_find_param_marks(table, rank_params, graph, new_copies);
    const bool is_by_hand = !(graph->entry->summary.roles & 1U << FD_GRADIENT);
    const uint64_t new_stamp = ++table->stamp;
    for (size_t i = known; i < rank_params->copies.count; i++) {
        rank_params->copies.items[i]->stamp = new_stamp;
    }
    for (size_t i = 0; i < param_marks.count; i++) {
        const fd_param_mark *param_mark = &param_marks.items[i];
        fd_param_copy *copy = param_mark->copy;
        if (!copy->is_trained && param_mark->role == (is_by_hand ? FD_PARAMETER : FD_GRADIENT)) {
            note_gradient(table, copy, param_mark->value);
        }
        if (!fd_has_digest(param_mark->value->access) || param_mark->role == FD_GRADIENT) {
            continue;
        }
        /* The initial mark, where there is one, comes later in the list. */
        if (copy->stamp == new_stamp &&
            (param_mark->role == FD_PARAMETER || param_mark->role == FD_INITIAL_PARAMETER)) {
            note_start(copy, fd_start_of(param_mark->value));
        }
        if (param_mark->role != FD_INITIAL_PARAMETER) {
            note_value(table, param_mark);
        }
    }
    if (rank_params->copies.count > known) {
        fd_note_usage(&table->analysis->scratch, graph, &param_marks);
    }
    if (!known) {
        fd_note_peers(table, rank_params, graph);
    }
}
