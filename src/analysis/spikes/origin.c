/* Follows a spike back to the first tensor that left its own history.
 *
 * The history is taken from steps that end a little before the spike. Of the tensors that the
 * spiking value was computed from, the earliest that is far outside its range is the origin. If it
 * came from another rank, the search goes on there.
 *
 * Weights are the exception: an update can wreck them and hardly change their size. So the updates
 * of the steps in between are judged too, as the distance between the weights' sketches. A large
 * one is the origin, unless something in its own step was already unusual. */
#include "align/steps.h"
#include "analysis/ops/walk.h"
#include "analysis/spikes/history.h"
#include "analysis/spikes/spikes.h"
#include "model/location.h"
#include "model/scope.h"

enum { MOST_HOPS = 16 };

typedef struct weight {
    fd_fingerprint print;
    uint64_t type_key;
} weight;

/* The search on one rank. */
typedef struct rank_search {
    fd_analysis *analysis;
    fd_rank_trace *trace;
    fd_history history;
    fd_map weight_numbers;     /* of `weights`, by key, from 1 */
    FD_VECTOR(weight) weights; /* as the last step that was read left them */
    int64_t weights_step;
    fd_size_range updates;
    int64_t update_step;    /* of the first unusual update, or -1 */
    uint64_t update_serial; /* of the mark of the parameter that moved most in it */
    fd_departure update;
} rank_search;

typedef struct origin {
    fd_finding_type type;
    fd_value *value; /* NULL if none was found */
    fd_departure departure;
    bool is_weak; /* a link between it and the spike is inferred */
} origin;

/* How far a step moved all weights; NaN unless the step before it was the last to be measured. */
static double measure_update(rank_search *search, fd_step_graph *graph, uint64_t *largest_serial) {
    fd_arena *arena = search->history.arena;
    const uint64_t *keys = fd_value_keys(&search->history, graph);
    double squares = 0;
    double largest = 0;
    for (size_t i = 0; i < graph->marked[FD_PARAMETER].count; i++) {
        const fd_value *mark = graph->marked[FD_PARAMETER].items[i];
        const fd_layout *layout = mark->access->layout;
        const uint64_t key = keys[mark - graph->values];
        if (!fd_map_get(&search->weight_numbers, key)) {
            FD_PUSH(arena, search->weights, (weight){0});
            fd_map_put(arena, &search->weight_numbers, key, search->weights.count);
        }
        weight *kept = &search->weights.items[fd_map_get(&search->weight_numbers, key) - 1];
        weight now = {.type_key = layout->type_key};
        if (!fd_access_fingerprint(mark->access, &now.print)) {
            continue;
        }
        const double distance =
            kept->type_key == now.type_key
                ? fd_fingerprint_distance(&kept->print, layout->dtype, &now.print, layout->dtype)
                : NAN;
        squares += isnan(distance) ? 0 : distance * distance;
        if (distance > largest) {
            largest = distance;
            *largest_serial = mark->node->op->serial;
        }
        *kept = now;
    }
    const bool follows = search->weights_step == graph->number - 1;
    search->weights_step = graph->number;
    return follows && squares > 0 ? sqrt(squares) : NAN;
}

/* Reads the steps before `spike`, one at a time. */
static rank_search read_history(fd_analysis *analysis, fd_rank_trace *trace, const fd_spike *spike,
                                const fd_spike_summary *earlier) {
    rank_search search = {.analysis = analysis,
                          .trace = trace,
                          .history = {.arena = &analysis->scratch},
                          .weights_step = INT64_MIN,
                          .update_step = -1};
    const int64_t end = spike->onset - FD_SPIKE_RISE_STEPS;
    const bool is_near_earlier =
        earlier && earlier->last_step + FD_SPIKE_RISE_STEPS >= end - FD_HISTORY_STEPS;
    const int64_t first =
        (is_near_earlier ? earlier->step - FD_SPIKE_RISE_STEPS : end) - FD_HISTORY_STEPS;
    for (int64_t step = first; step < spike->summary.step; step++) {
        fd_run_view_close(trace->run_view);
        const bool is_in_earlier = earlier && step < end &&
                                   step >= earlier->step - FD_SPIKE_RISE_STEPS &&
                                   step <= earlier->last_step + FD_SPIKE_RISE_STEPS;
        fd_step_graph *graph = is_in_earlier ? NULL : fd_load_step(trace, step);
        if (!graph || fd_was_skipped(graph)) {
            continue;
        }
        uint64_t serial = 0;
        const double update = measure_update(&search, graph, &serial);
        if (step < end) {
            fd_add_to_history(&search.history, graph);
            fd_add_size(&search.updates, update);
        } else if (search.update_step < 0 &&
                   fd_leaves_range(&search.updates, update, FD_DEPARTURE_EXCESS, &search.update) &&
                   update > search.update.usual) {
            search.update_step = step;
            search.update_serial = serial;
        }
    }
    return search;
}

static void include_writers(const fd_node *node, bool *is_included) {
    for (uint32_t i = 0; i < node->op->access_count; i++) {
        if (node->values[i].previous_write) {
            is_included[fd_index_of(node->values[i].previous_write->node)] = true;
        }
    }
    const fd_node *launch = fd_kind_of(node) == FD_WAIT ? fd_linked(node) : NULL;
    if (launch && launch->graph == node->graph) {
        is_included[fd_index_of(launch)] = true;
    }
}

/* For each op up to `last`, whether the step's losses or gradients up to there may depend on it.
 * Where work is not recorded, any op may matter. */
static const bool *find_ancestors(const rank_search *search, const fd_node *last) {
    fd_step_graph *graph = last->graph;
    bool *is_included = FD_NEW(&graph->step.arena, bool, graph->step.op_count);
    bool has_gap = fd_is_light(search->analysis->report);
    for (size_t i = fd_index_of(last) + 1; i-- > 0;) {
        const fd_site *site = graph->nodes[i].op->site;
        has_gap |= fd_hides_work(site);
        is_included[i] |= has_gap || i == fd_index_of(last) || site->role == FD_LOSS ||
                          site->role == FD_GRADIENT || site->role == FD_LEAF_GRADIENT;
        if (is_included[i]) {
            include_writers(&graph->nodes[i], is_included);
        }
    }
    return is_included;
}

/* What the walk through a step has passed. */
typedef struct context {
    fd_map weights;      /* their storages */
    bool knows_lineage;  /* the trace says which ops read what weights computed */
    bool is_after_model; /* and before the next call of one */
} context;

static bool is_weight(const context *passed, const fd_value *value) {
    return value->access->storage && fd_map_get(&passed->weights, value->access->storage);
}

static bool is_data(const context *passed, const fd_value *value) {
    const fd_op *op = value->node->op;
    if (op->site->role == FD_MODEL_INPUT || op->site->phase == FD_DATA) {
        return !op->reads_weights;
    }
    return passed->knows_lineage && !op->reads_weights && op->site->kind != FD_MARK &&
           op->site->kind != FD_WAIT && op->site->phase != FD_BACKWARD &&
           op->site->phase != FD_OPTIMIZER && !*op->site->module_class;
}

static fd_finding_type type_of(const context *passed, const fd_value *value) {
    const fd_site *site = value->node->op->site;
    if (is_weight(passed, value) || site->role == FD_PARAMETER) {
        return FD_SPIKE_FROM_WEIGHT;
    }
    if (site->phase == FD_BACKWARD || site->role == FD_GRADIENT || site->role == FD_LEAF_GRADIENT) {
        return FD_SPIKE_FROM_GRADIENT;
    }
    if (is_data(passed, value)) {
        return FD_SPIKE_FROM_BATCH;
    }
    const bool is_in_loss = site->role == FD_LOSS ||
                            (passed->is_after_model && !*site->module_class) ||
                            (fd_node_is(value->node, FD_OP_COMPARES_TARGET) && !*site->module);
    return is_in_loss ? FD_SPIKE_FROM_LOSS : FD_SPIKE_FROM_ACTIVATION;
}

/* An op that is new in this step has no history, so what it makes is noticed where it is read. This
 * goes back from there, for as long as the values are nearer to the unusual size than to the usual.
 */
static fd_value *first_of_its_size(rank_search *search, fd_value *value,
                                   const fd_departure *departure) {
    fd_walk *walk = search->analysis->walk;
    for (int hops = 0; hops < MOST_HOPS; hops++) {
        const fd_values writes = fd_sources_of(&walk->flow, value).writes;
        fd_value *write = writes.count ? writes.items[0] : NULL;
        /* A batch may be a view of the whole data set, whose making says nothing. */
        if (!write || (write->node->graph != value->node->graph &&
                       !fd_same_value(write->access, value->access))) {
            return value;
        }
        const fd_values inputs = fd_inputs_of(walk->scratch, write);
        value = write;
        for (size_t i = 0; i < inputs.count && fd_is_new_site(&search->history, write->node); i++) {
            const double size = fd_size_of(inputs.items[i], departure->measure);
            if (inputs.items[i]->access->layout->elements == write->access->layout->elements &&
                fabs(log(size / departure->size)) < fabs(log(size / departure->usual))) {
                value = inputs.items[i];
            }
        }
        if (value == write) {
            break;
        }
    }
    return value;
}

static context context_of(fd_step_graph *graph) {
    context passed = {0};
    for (size_t i = 0; i < graph->marked[FD_PARAMETER].count; i++) {
        fd_map_put(&graph->step.arena, &passed.weights,
                   graph->marked[FD_PARAMETER].items[i]->access->storage, 1);
    }
    for (size_t i = 0; i < graph->step.op_count; i++) {
        passed.knows_lineage |= graph->step.ops[i].reads_weights;
    }
    return passed;
}

static origin judge_value(rank_search *search, const context *passed, fd_value *value,
                          uint64_t key) {
    origin found = {0};
    const fd_history *history = &search->history;
    if (!fd_leaves_history(history, key, value, FD_DEPARTURE_EXCESS, &found.departure)) {
        found.is_weak = true;
        if (value->node->op->site->role != FD_MODEL_INPUT ||
            !fd_leaves_history(history, key, value, FD_BATCH_DEPARTURE_EXCESS, &found.departure)) {
            return (origin){0};
        }
    }
    found.value = first_of_its_size(search, value, &found.departure);
    found.type = type_of(passed, found.value);
    /* Data may be wrong by being empty. Anything else makes a spike by growing. */
    const bool matters =
        found.departure.size > found.departure.usual || found.type == FD_SPIKE_FROM_BATCH;
    return matters ? found : (origin){0};
}

static origin first_departure(rank_search *search, const fd_node *last) {
    fd_step_graph *graph = last->graph;
    const bool *is_ancestor = find_ancestors(search, last);
    const uint64_t *keys = fd_value_keys(&search->history, graph);
    context passed = context_of(graph);
    for (size_t i = 0; i < graph->value_count && graph->values[i].node <= last; i++) {
        fd_value *value = &graph->values[i];
        const fd_site *site = value->node->op->site;
        if (site->role == FD_MODEL_INPUT || site->role == FD_MODEL_OUTPUT) {
            passed.is_after_model = site->role == FD_MODEL_OUTPUT;
        }
        const bool is_input = site->role == FD_MODEL_INPUT;
        if (!(is_ancestor[fd_index_of(value->node)] || is_input) ||
            fd_ignores_op(search->analysis->options, site)) {
            continue;
        }
        if (value->access->use == FD_WRITES && is_weight(&passed, value) &&
            fd_is_new_site(&search->history, value->node) &&
            fd_changes_memory(value->node->op, value->access)) {
            return (origin){.type = FD_SPIKE_FROM_WRITE, .value = value, .is_weak = true};
        }
        const origin found = judge_value(search, &passed, value, keys[i]);
        if (found.value) {
            return found;
        }
    }
    return (origin){0};
}

/* The mark that ends the search in a step before the spike's own. */
static const fd_node *last_mark(fd_rank_trace *trace, int64_t step) {
    const fd_step_graph *graph = fd_load_step(trace, step);
    const fd_values *marks =
        graph ? &graph->marked[graph->marked[FD_GRADIENT].count ? FD_GRADIENT : FD_LOSS] : NULL;
    return marks && marks->count ? marks->items[marks->count - 1]->node : NULL;
}

static origin departure_in_step(rank_search *search, int64_t step) {
    const fd_node *last = last_mark(search->trace, step);
    origin found = last ? first_departure(search, last) : (origin){0};
    found.is_weak = true;
    return found;
}

static origin origin_on_rank(rank_search *search, const fd_node *last, int64_t onset) {
    const origin found = first_departure(search, last);
    if ((found.type == FD_SPIKE_FROM_BATCH && !found.is_weak) ||
        found.type == FD_SPIKE_FROM_WRITE) {
        return found;
    }
    for (int64_t step = onset - FD_SPIKE_RISE_STEPS; step < last->graph->number; step++) {
        /* One step above the noise is common, and is no rise unless an update confirms it. */
        const bool is_rising = step >= onset && onset + 1 < last->graph->number;
        if (!is_rising && step != search->update_step) {
            continue;
        }
        const origin earlier = departure_in_step(search, step);
        if (earlier.value) {
            return earlier;
        }
        const fd_node *mark =
            step == search->update_step ? fd_load_node(search->trace, search->update_serial) : NULL;
        if (mark) {
            return (origin){
                .type = FD_SPIKE_FROM_UPDATE, .value = mark->values, .departure = search->update};
        }
    }
    return found;
}

static double largest_element_sent(fd_walk *walk, const fd_node *launch) {
    double largest = 0;
    for (uint32_t i = 0; i < launch->op->access_count; i++) {
        fd_value *sent = &launch->values[i];
        const fd_values writes = sent->access->use == FD_READS
                                     ? fd_sources_of(&walk->flow, sent).writes
                                     : (fd_values){0};
        for (size_t k = 0; k < writes.count; k++) {
            largest = fmax(largest, fd_size_of(writes.items[k], FD_LARGEST_ELEMENT));
        }
    }
    return largest;
}

/* If the origin was received, the launch on the other rank that sent the largest values; or NULL.
 */
static const fd_node *sender_of(fd_analysis *analysis, const origin *found) {
    const fd_node *wait = found->value ? found->value->node : NULL;
    const fd_node *launch = wait && fd_kind_of(wait) == FD_WAIT ? fd_linked(wait) : NULL;
    if (!launch || !launch->op->extras->collective) {
        return NULL;
    }
    bool is_complete = false;
    const fd_launches members = fd_contributors(&analysis->scratch, launch, &is_complete);
    const fd_node *sender = NULL;
    double largest = 0;
    for (size_t i = 0; i < members.count; i++) {
        const double size = largest_element_sent(analysis->walk, members.items[i]);
        if (size > largest) {
            largest = size;
            sender = members.items[i];
        }
    }
    return sender && fd_trace_of(sender) != fd_trace_of(wait) ? sender : NULL;
}

static double number_of(const fd_argument *argument) {
    return argument->type == FD_REAL ? argument->real : NAN;
}

/* Notes the optimizer's setting that has changed by the largest factor since the step before. */
static void find_changed_setting(fd_report *report, const fd_step_graph *graph,
                                 fd_spike_details *details) {
    const fd_step_graph *before = fd_load_step(graph->trace, graph->number - 1);
    double largest = log(FD_LEAST_DEPARTURE);
    for (size_t i = 0, next = 0; before && i < graph->step.op_count; i++) {
        const fd_op *op = &graph->step.ops[i];
        if (op->site->role != FD_HYPERPARAMETERS) {
            continue;
        }
        while (next < before->step.op_count &&
               before->step.ops[next].site->role != FD_HYPERPARAMETERS) {
            next++;
        }
        const fd_op *old = next < before->step.op_count ? &before->step.ops[next++] : NULL;
        for (uint32_t k = 0;
             old && old->site == op->site && k < op->argument_count && k < old->argument_count;
             k++) {
            const double values[] = {number_of(&old->arguments[k]), number_of(&op->arguments[k])};
            if (fabs(log(values[1] / values[0])) > largest) {
                largest = fabs(log(values[1] / values[0]));
                details->setting = fd_report_format(
                    report, "%s of %s",
                    fd_slot_name(&report->arena, op->site, op->arguments[k].slot), op->site->name);
                memcpy(details->setting_values, values, sizeof values);
            }
        }
    }
}

static const char *source_name(fd_finding_type type) {
    switch (type) {
    case FD_SPIKE_FROM_BATCH:
        return "batch";
    case FD_SPIKE_FROM_ACTIVATION:
        return "activation";
    case FD_SPIKE_FROM_LOSS:
        return "loss";
    case FD_SPIKE_FROM_GRADIENT:
        return "gradient";
    default:
        return type == FD_SPIKE_UNEXPLAINED ? NULL : "update";
    }
}

static fd_spike_details *add_finding(fd_analysis *analysis, const fd_spike *spike,
                                     const origin *found) {
    fd_report *report = analysis->report;
    const fd_value *value = found->value;
    fd_spike_details *details = FD_NEW(&report->arena, fd_spike_details, 1);
    *details = (fd_spike_details){.spike = spike->summary,
                                  .source = source_name(found->type),
                                  .tensor = fd_summarize_tensor(report, value),
                                  .departure = found->departure};
    const fd_node *node = value->node;
    if (found->type == FD_SPIKE_FROM_UPDATE) {
        node = value->previous_write ? value->previous_write->node : node;
        find_changed_setting(report, node->graph, details);
    }
    fd_finding finding = fd_new_finding(report, found->type, node);
    finding.locations[0] = fd_location_of(report, node);
    finding.details.spike = details;
    finding.confidence = !found->departure.steps && !found->is_weak ? FD_LOW
                         : found->is_weak || fd_is_light(report)    ? FD_MEDIUM
                                                                    : FD_HIGH;
    FD_PUSH(&report->arena, report->findings, finding);
    return details;
}

fd_spike_details *fd_explain_spike(fd_analysis *analysis, const fd_spike *spike,
                                   const fd_spike_summary *earlier) {
    fd_rank_trace *trace = spike->trace;
    uint64_t serial = spike->serial;
    origin found = {0};
    for (int hops = 0; hops < MOST_HOPS; hops++) {
        rank_search search = read_history(analysis, trace, spike, earlier);
        const fd_node *last = fd_load_node(trace, serial);
        if (!last) {
            return NULL;
        }
        found = origin_on_rank(&search, last, spike->onset);
        const fd_node *sender = sender_of(analysis, &found);
        if (!found.value) {
            found = (origin){.type = FD_SPIKE_UNEXPLAINED, .value = last->values};
        }
        if (!sender) {
            break;
        }
        trace = fd_trace_of(sender);
        serial = sender->op->serial;
    }
    fd_spike_details *details = add_finding(analysis, spike, &found);
    fd_run_view_close(trace->run_view);
    return details;
}
