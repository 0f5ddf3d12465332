/* Finds the passes of a process in one sweep over its ops, which follows two things by storage.
 *
 * One is the pass that a tensor was computed from. What a pass reads from an earlier one is a
 * cache, and what it reads from none is a weight. The other is the factor by which logits have been
 * multiplied, which at a softmax is the inverse of a temperature. */
#include "analysis/rollouts/rollouts.h"

#include "trace/reader.h"

enum { REACHES_LOSS = 1, REACHES_DRAW = 2 };

/* Microseconds. A damaged trace must not overflow a sum of two. */
#define LONGEST_TIME ((int64_t)1 << 60)

typedef struct scaled_logits {
    fd_pass *pass;
    fd_temperature temperature;
    /* For a tile of a fused loss, which no module returns: the pass's last output before it. */
    uint64_t tile_after;
} scaled_logits;

/* What one thread is in the middle of. */
typedef struct open_pass {
    fd_pass *pass;
    fd_weights weights;
    uint64_t weighted_call; /* the last module call that read a weight */
    uint32_t last_width;
} open_pass;

typedef struct sweep {
    fd_pass_finder *finder;
    fd_arena *scratch;
    fd_flow flow;
    FD_VECTOR(open_pass) threads;
    fd_map thread_numbers;
    fd_map inputs;  /* storages that a model was given */
    fd_map made_in; /* by storage: the pass that wrote it, from 1 */
    fd_map logits;  /* by storage: indices into `scaled`, from 1 */
    FD_VECTOR(scaled_logits) scaled;
    uint8_t *reaches; /* by op */
    int64_t start_time;
} sweep;

static bool is_float(const fd_access *access) { return fd_dtype_is_float(access->layout->dtype); }

static bool writes_integers(const fd_op *op) {
    const fd_access *last = op->access_count ? &op->accesses[op->access_count - 1] : NULL;
    return last && last->use == FD_WRITES && !is_float(last);
}

/* Only floats count: a loss depends on the sampler through its tokens too. */
static uint8_t *find_what_ops_reach(fd_arena *scratch, const fd_step_graph *graph) {
    uint8_t *reaches = FD_NEW(scratch, uint8_t, graph->step.op_count);
    fd_map wanted = {0};
    for (size_t i = graph->step.op_count; i-- > 0;) {
        const fd_op *op = &graph->step.ops[i];
        if (op->site->kind == FD_MARK) {
            reaches[i] = op->site->role == FD_LOSS ? REACHES_LOSS : 0;
        } else if (op->site->kind == FD_COMPUTE && writes_integers(op) &&
                   fd_node_is(&graph->nodes[i], FD_OP_PICKS_TOKEN)) {
            reaches[i] = REACHES_DRAW;
        }
        for (uint32_t k = 0; k < op->access_count; k++) {
            if (op->accesses[k].use == FD_WRITES) {
                reaches[i] |= (uint8_t)fd_map_get(&wanted, op->accesses[k].storage);
            }
        }
        /* What lies in front of the logits is of no interest, and is most of the step. */
        const bool is_in_model = op->site->phase == FD_FORWARD && *op->site->module;
        for (uint32_t k = 0; reaches[i] && k < op->access_count; k++) {
            const fd_access *access = &op->accesses[k];
            if (access->use == FD_READS && is_float(access) &&
                !(is_in_model && fd_node_is(&graph->nodes[i], FD_OP_MATRIX_PRODUCT))) {
                fd_map_put(scratch, &wanted, access->storage,
                           reaches[i] | fd_map_get(&wanted, access->storage));
            }
        }
    }
    return reaches;
}

static fd_pass *source_of(const fd_pass_finder *finder, const fd_access *access) {
    const uint64_t number = access->storage ? fd_map_get(&finder->sources, access->storage) : 0;
    return number ? finder->passes.items[number - 1] : NULL;
}

static fd_pass *later(fd_pass *a, fd_pass *b) { return !a || (b && b->number > a->number) ? b : a; }

/* Weights. */

static fd_value *whole_source(fd_flow *flow, fd_value *read) {
    fd_value *write = fd_only_source(flow, read);
    return write && fd_has_digest(write->access) &&
                   write->access->layout->elements == read->access->layout->elements
               ? write
               : NULL;
}

static fd_value *copied_read(const fd_value *write) {
    fd_value *read = write->node->values;
    return (write->node->op->site->traits & FD_COPIES) && read->access->use == FD_READS &&
                   read->siblings == write->siblings && fd_has_digest(read->access)
               ? read + write->position
               : NULL;
}

/* `write` is NULL if none is known. */
static const fd_weight *new_weight(sweep *state, const fd_value *read, const fd_value *write) {
    fd_weight *weight = FD_NEW(state->finder->arena, fd_weight, 1);
    *weight = (fd_weight){.reader = read->node->op->site,
                          .storage = read->access->storage,
                          .read = read->node->op->serial,
                          .keys = {fd_content_key(read->access)},
                          .elements = read->access->layout->elements,
                          .dtype = read->access->layout->dtype};
    if (!write) {
        return weight;
    }
    weight->is_part = write->access->layout->elements < weight->elements;
    weight->elements = write->access->layout->elements;
    weight->write = write->node->op->serial;
    weight->keys[1] = fd_content_key(write->access);
    fd_access_fingerprint(write->access, &weight->fingerprint);
    const fd_value *before = write->previous_write;
    weight->replaced_key =
        before && copied_read(before) && copied_read(write) ? fd_content_key(before->access) : 0;
    for (size_t i = 2; i < FD_WEIGHT_KEYS && write && copied_read(write); i++) {
        weight->keys[i] = fd_content_key(copied_read(write)->access);
        write = whole_source(&state->flow, copied_read(write));
    }
    return weight;
}

/* A server copies the queries', keys' and values' weights into one. Each is then a weight. */
static void add_new_weights(sweep *state, fd_value *read) {
    fd_pass_finder *finder = state->finder;
    const fd_values writes = fd_sources_of(&state->flow, read).writes;
    int64_t copied = 0;
    for (size_t i = 0; i < writes.count; i++) {
        const fd_value *write = writes.items[i];
        copied +=
            fd_has_digest(write->access) && copied_read(write) && write->access->layout->ndim == 2
                ? write->access->layout->elements
                : 0;
    }
    if (writes.count > 1 && copied == read->access->layout->elements) {
        for (size_t i = writes.count; i-- > 0;) {
            const fd_weight *part = new_weight(state, read, writes.items[i]);
            FD_PUSH(finder->arena, finder->weights, part);
        }
    } else {
        const fd_weight *whole = new_weight(state, read, whole_source(&state->flow, read));
        FD_PUSH(finder->arena, finder->weights, whole);
    }
}

/* A matrix that is made within the pass counts too, as one that FSDP gathers does. */
static void note_weight(sweep *state, open_pass *open, fd_value *read) {
    fd_pass_finder *finder = state->finder;
    const fd_access *access = read->access;
    const fd_op *op = read->node->op;
    if (!fd_has_digest(access) || !access->layout->ndim ||
        fd_map_get(&state->inputs, access->storage)) {
        return;
    }
    if (fd_map_get(&state->made_in, access->storage) == open->pass->number + 1 &&
        (access->layout->ndim != 2 || open->weighted_call == op->module_call ||
         !fd_node_is(read->node, FD_OP_MATRIX_PRODUCT))) {
        return;
    }
    const uint64_t written = read->previous_write ? read->previous_write->node->op->serial : 0;
    const uint64_t key = fd_mix(fd_mix(fd_mix(access->storage, access->digest), written),
                                (uintptr_t)op->site->module);
    if (!fd_map_get(&finder->known_weights, key)) {
        fd_map_put(finder->arena, &finder->known_weights, key, finder->weights.count + 1);
        add_new_weights(state, read);
    }
    const size_t first = fd_map_get(&finder->known_weights, key) - 1;
    const fd_weight *const *weights = finder->weights.items;
    for (size_t i = first;
         i < finder->weights.count &&
         (i == first || (weights[i]->is_part && weights[i]->read == weights[first]->read));
         i++) {
        FD_PUSH(state->scratch, open->weights, weights[i]);
    }
    open->weighted_call = op->module_call;
}

const char *fd_weight_name(const fd_pass *pass, const fd_weight *weight) {
    const uint64_t index = fd_map_get(&pass->finder->names, weight->storage);
    return index ? pass->finder->name_list.items[index - 1] : NULL;
}

/* Passes. */

/* A sampler's passes have the same weights, and share one list of them. */
static void close_pass(sweep *state, open_pass *open) {
    fd_pass_finder *finder = state->finder;
    fd_pass *pass = open->pass;
    if (!pass) {
        return;
    }
    const fd_weights *earlier =
        pass->number ? finder->passes.items[pass->number - 1]->weights : NULL;
    if (earlier && earlier->count && earlier->count == open->weights.count &&
        !memcmp((const void *)earlier->items, (const void *)open->weights.items,
                earlier->count * sizeof(fd_weight *))) {
        pass->weights = earlier;
    } else {
        fd_weights *own = fd_copy(finder->arena, &open->weights, sizeof *own);
        FD_DETACH(finder->arena, *own);
        pass->weights = own;
    }
    pass->dropout = pass->dropout < pass->last ? pass->dropout : 0;
    open->pass = NULL;
    open->weights.count = 0;
}

static void begin_pass(sweep *state, open_pass *open, const fd_node *node, fd_rows tokens) {
    fd_pass_finder *finder = state->finder;
    const fd_op *op = node->op;
    close_pass(state, open);
    if (!fd_map_get(&finder->tables, op->accesses[0].storage)) {
        fd_map_put(finder->arena, &finder->tables, op->accesses[0].storage,
                   finder->tables.count + 1);
    }
    tokens.tokens = fd_copy(finder->arena, tokens.tokens, tokens.count * sizeof(fd_token));
    open->pass = FD_NEW(finder->arena, fd_pass, 1);
    *open->pass = (fd_pass){.finder = finder,
                            .lookup = op->site,
                            .number = finder->passes.count,
                            .step = node->graph->number,
                            .time = state->start_time + (int64_t)(op->microseconds % LONGEST_TIME),
                            .first = op->serial,
                            .tokens = tokens,
                            .model = fd_map_get(&finder->tables, op->accesses[0].storage)};
    FD_PUSH(finder->arena, finder->passes, open->pass);
    fd_pass *feeder = source_of(finder, &op->accesses[1]);
    if (feeder) {
        feeder->samples = true;
    }
}

static void set_logits(sweep *state, uint64_t storage, scaled_logits logits) {
    FD_PUSH(state->scratch, state->scaled, logits);
    fd_map_put(state->scratch, &state->logits, storage, state->scaled.count);
}

/* Without a pass, if the storage holds none. */
static scaled_logits logits_in(const sweep *state, uint64_t storage) {
    const uint64_t index = fd_map_get(&state->logits, storage);
    const scaled_logits *known = index ? &state->scaled.items[index - 1] : NULL;
    return known && (!known->tile_after || known->tile_after == known->pass->last)
               ? *known
               : (scaled_logits){0};
}

static void note_mark(sweep *state, open_pass *open, const fd_op *op) {
    fd_pass_finder *finder = state->finder;
    const fd_role role = op->site->role;
    const uint64_t storage = op->accesses[0].storage;
    const fd_rows rows = fd_rows_of(op);
    if (role == FD_MODEL_INPUT) {
        fd_map_put(state->scratch, &state->inputs, storage, 1);
    } else if ((role == FD_PARAMETER || role == FD_BUFFER || role == FD_FINAL_STATE) &&
               !fd_map_get(&finder->names, storage)) {
        FD_PUSH(finder->arena, finder->name_list, op->site->name);
        fd_map_put(finder->arena, &finder->names, storage, finder->name_list.count);
    } else if (rows.kind && open->pass) {
        open->pass->first_output = open->pass->last ? open->pass->first_output : op->serial;
        open->pass->last = op->serial;
        open->pass->output_count++;
        /* A product that other modules follow was no tile of logits. */
        open->pass->scored.count = open->pass->has_logits ? open->pass->scored.count : 0;
        open->last_width = rows.kind == FD_SAME_ROWS ? open->last_width : rows.width;
        if (open->last_width == open->pass->tokens.width) {
            open->pass->has_logits = true;
            const scaled_logits known = logits_in(state, storage);
            const double inner =
                known.pass ? known.temperature.factor * known.temperature.inner : 1;
            set_logits(
                state, storage,
                (scaled_logits){open->pass, {.factor = 1, .inner = isnan(inner) ? 1 : inner}, 0});
        }
    }
}

/* Temperatures. */

/* What a scaling op multiplies or divides by; NaN unless that is one number. */
static double scalar_of(sweep *state, const fd_node *node) {
    const fd_op *op = node->op;
    if (op->argument_count && op->arguments[0].type != FD_TEXT) {
        return op->arguments[0].type == FD_REAL ? op->arguments[0].real
                                                : (double)op->arguments[0].integer;
    }
    for (uint32_t i = 0; i < op->access_count; i++) {
        const fd_access *access = &op->accesses[i];
        const fd_value *write = access->use == FD_READS && !logits_in(state, access->storage).pass
                                    ? whole_source(&state->flow, &node->values[i])
                                    : NULL;
        fd_fingerprint print;
        if (write && fd_access_fingerprint(write->access, &print)) {
            const double rms = print.norm / sqrt((double)access->layout->elements);
            return fabs(rms - print.max_abs) <= FD_LEAST_ROUNDING_LIMIT * rms ? rms : NAN;
        }
    }
    return NAN;
}

static void add_temperature(fd_temperatures *list, fd_temperature temperature) {
    for (size_t i = 0; i < list->count; i++) {
        if (list->items[i].factor == temperature.factor) {
            return;
        }
    }
    if (list->count < FD_MOST_TEMPERATURES) {
        list->items[list->count++] = temperature;
    }
}

static bool is_as_wide(const fd_access *access, const fd_pass *pass, bool is_tile) {
    const int64_t width =
        access->layout->ndim ? access->layout->shape[access->layout->ndim - 1] : 0;
    return width == pass->tokens.width || (is_tile && width >= FD_NARROWEST_TILE);
}

static void follow_logits(sweep *state, const fd_node *node, scaled_logits logits) {
    const fd_op *op = node->op;
    fd_temperature *temperature = &logits.temperature;
    if (fd_node_is(node, FD_OP_SCALE)) {
        const double scalar = scalar_of(state, node);
        temperature->factor *= fd_node_is(node, FD_OP_DIVIDE) ? 1 / scalar : scalar;
        temperature->op = op->serial;
    } else if (fd_node_is(node, FD_OP_SOFTMAX) ||
               (logits.tile_after && fd_node_is(node, FD_OP_EXP))) {
        const uint8_t reaches = state->reaches[fd_index_of(node)];
        fd_temperature found = *temperature;
        found.op = found.op ? found.op : op->serial;
        if (reaches & REACHES_DRAW) {
            add_temperature(&logits.pass->drawn, found);
        }
        if (reaches & REACHES_LOSS) {
            add_temperature(&logits.pass->scored, found);
        }
    }
    for (uint32_t i = 0; i < op->access_count; i++) {
        const fd_access *access = &op->accesses[i];
        if (access->use == FD_WRITES && is_float(access) &&
            is_as_wide(access, logits.pass, logits.tile_after)) {
            set_logits(state, access->storage, logits);
        }
    }
}

/* Ops. */

static void note_cache(const sweep *state, fd_pass *pass, const fd_node *node,
                       const fd_access *access, fd_pass *source) {
    const uint64_t edit = fd_map_get(&state->finder->edits, access->storage);
    pass->cached = later(pass->cached, source);
    pass->joins_cache = pass->joins_cache || fd_node_is(node, FD_OP_JOINS);
    if (edit / 2 > source->first && !pass->cache_edit) {
        pass->cache_edit = edit / 2;
        pass->cache_was_moved = edit & 1;
    }
}

static void note_write(sweep *state, fd_pass *pass, const fd_node *node, const fd_access *access,
                       fd_pass *source) {
    fd_pass_finder *finder = state->finder;
    fd_pass *held = is_float(access) ? source_of(finder, access) : NULL;
    const bool only_copies = node->op->site->traits & FD_COPIES;
    if (pass) {
        if (held && held != pass) {
            note_cache(state, pass, node, access, held);
        }
        if (!source && is_float(access)) {
            fd_map_put(state->scratch, &state->made_in, access->storage, pass->number + 1);
        }
    } else if (held || (source && is_float(access) && !only_copies)) {
        fd_map_put(finder->arena, &finder->edits, access->storage, 2 * node->op->serial + !held);
    }
    if (source && access->storage) {
        fd_map_put(finder->arena, &finder->sources, access->storage,
                   (pass ? pass : later(source, held))->number + 1);
    }
}

static void note_op(sweep *state, open_pass *open, fd_node *node) {
    const fd_op *op = node->op;
    fd_pass *pass = op->site->phase == FD_FORWARD ? open->pass : NULL;
    fd_pass *of_floats = pass && pass->first == op->serial ? pass : NULL;
    fd_pass *of_any = of_floats;
    scaled_logits logits = {0};
    for (uint32_t i = 0; i < op->access_count; i++) {
        const fd_access *access = &op->accesses[i];
        fd_pass *source = access->use == FD_READS ? source_of(state->finder, access) : NULL;
        of_any = later(of_any, source);
        if (access->use != FD_READS || !is_float(access)) {
            continue;
        }
        of_floats = later(of_floats, source);
        logits = logits.pass ? logits : logits_in(state, access->storage);
        if (pass && !source) {
            note_weight(state, open, &node->values[i]);
        } else if (pass && source != pass) {
            note_cache(state, pass, node, access, source);
        }
    }
    if (of_floats && of_floats->last && !of_floats->has_logits &&
        fd_node_is(node, FD_OP_MATRIX_PRODUCT)) {
        logits = (scaled_logits){of_floats, {.factor = 1, .inner = 1}, of_floats->last};
    }
    if (logits.pass) {
        follow_logits(state, node, logits);
    }
    const bool draws =
        op->extras->draw && op->extras->draw->state_before != op->extras->draw->state_after;
    if (draws && of_floats && writes_integers(op) && fd_node_is(node, FD_OP_PICKS_TOKEN)) {
        of_floats->samples = true;
    } else if (draws && pass && !pass->dropout && op->access_count &&
               op->accesses[op->access_count - 1].layout->elements > 1) {
        pass->dropout = op->serial;
    }
    for (uint32_t i = 0; i < op->access_count; i++) {
        const fd_access *access = &op->accesses[i];
        if (access->use == FD_WRITES) {
            note_write(state, pass, node, access, is_float(access) ? of_floats : of_any);
        }
    }
}

static open_pass *pass_of_thread(sweep *state, uint32_t thread) {
    if (!fd_map_get(&state->thread_numbers, thread)) {
        FD_PUSH(state->scratch, state->threads, (open_pass){0});
        fd_map_put(state->scratch, &state->thread_numbers, thread, state->threads.count);
    }
    return &state->threads.items[fd_map_get(&state->thread_numbers, thread) - 1];
}

void fd_find_passes(fd_pass_finder *finder, fd_arena *scratch, fd_step_graph *graph) {
    const fd_facts *facts = &finder->trace->process->facts;
    sweep state = {.finder = finder,
                   .scratch = scratch,
                   .flow.arena = scratch,
                   .reaches = find_what_ops_reach(scratch, graph),
                   .start_time = fd_number_fact(facts, "process.started", 0) % LONGEST_TIME};
    for (fd_node *node = graph->nodes; node < graph->nodes + graph->step.op_count; node++) {
        const fd_op *op = node->op;
        const fd_site *site = op->site;
        if (!op->access_count || site->kind == FD_VIEW || site->kind == FD_ALLOCATE) {
            continue;
        }
        open_pass *open = pass_of_thread(&state, site->thread);
        if (site->kind == FD_MARK) {
            note_mark(&state, open, op);
        } else if (site->phase == FD_BACKWARD || site->phase == FD_OPTIMIZER) {
            close_pass(&state, open);
        } else {
            const fd_rows rows = fd_rows_of(op);
            if (rows.kind == FD_TOKENS && op->access_count > 1) {
                begin_pass(&state, open, node, rows);
            } else if (!finder->passes.count && fd_node_is(node, FD_OP_TOKEN_LOOKUP)) {
                finder->has_lookup_without_tokens = true;
            }
            note_op(&state, open, node);
        }
    }
    for (size_t i = 0; i < state.threads.count; i++) {
        close_pass(&state, &state.threads.items[i]);
    }
}
