/* Finds which parameter and module of one run is which of the other, by the values that they start
 * with. Each gets a common name, which is the reference's.
 *
 *   renamed     The values are equal, or equal after a cast. A pipeline stage that numbers its
 *               layers from 0 again is the usual case besides a port.
 *   transposed  The sketches differ, but the norm and the largest magnitude are equal.
 *   fused       One matrix has the elements, the summed squared norms and the largest magnitude of
 *               several that follow one another in the other run, as `qkv` has of `q`, `k` and `v`.
 *   copied      Two parameters of one run have the values of one of the other.
 *   given       The file of --map says so, and that goes before the rest.
 *
 * A module follows its weight: if "0.up.weight" is "blocks.4.up.weight", then "0.up" and "0" have
 * their names too. Constants, such as a norm's weight, could be anyone's. Their modules are paired
 * by the order in which they are called, between the modules that are known by then. */
#include "align/align.h"
#include "align/in_order.h"
#include "analysis/boundaries/comparison.h"

/* Parameters that neither name nor digest pairs are tried against each other. */
enum { MOST_PAIRS_TRIED = 1 << 24 };

enum { OWN, REFERENCE };

typedef struct parameter {
    const char *name;
    const fd_rank_trace *trace;
    const fd_access *access;
    fd_fingerprint fingerprint;
    bool is_distinctive; /* it is whole, and no constant */
    const char *common;  /* NULL until it is paired */
} parameter;

typedef FD_VECTOR(parameter) parameter_list;

typedef struct name_search {
    fd_layout_comparison *comparison;
    fd_arena *scratch;
    parameter_list reference; /* of all its ranks, each name once */
    fd_map by_name;           /* these two hold indices into `reference`, from 1 */
    fd_map by_content;
    parameter_list own;   /* of one rank of the other run */
    fd_map containers[2]; /* the modules that have submodules with parameters */
    bool renames;
} name_search;

/* Aliases. */

typedef enum alias_kind { ANY_ALIAS, MODULE_ALIAS, PARAMETER_ALIAS } alias_kind;

static uint64_t alias_key(const fd_rank_trace *trace, alias_kind kind, const char *name) {
    return fd_mix(fd_mix((uintptr_t)trace, kind), fd_hash_string(name));
}

static void set_alias(fd_layout_comparison *comparison, const fd_rank_trace *trace, alias_kind kind,
                      const char *own, const char *common) {
    fd_arena *arena = &comparison->analysis->arena;
    FD_PUSH(arena, comparison->alias_names, fd_copy_string(arena, common, strlen(common)));
    fd_map_put(arena, &comparison->aliases, alias_key(trace, kind, own),
               comparison->alias_names.count);
}

static const char *find_alias(const fd_layout_comparison *comparison, const fd_rank_trace *trace,
                              alias_kind kind, const char *own) {
    const uint64_t found = fd_map_get(&comparison->aliases, alias_key(trace, kind, own));
    return found ? comparison->alias_names.items[found - 1] : NULL;
}

static const char *last_component(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot ? dot + 1 : name;
}

/* Whether the module that holds the parameter has no submodule with parameters. */
static bool is_in_leaf(const name_search *search, int side, const char *name) {
    const char *module = fd_parent_name(search->scratch, name);
    return *module && !fd_map_get(&search->containers[side], fd_hash_string(module));
}

static void alias_parameter(name_search *search, const parameter *paired, int side) {
    fd_layout_comparison *comparison = search->comparison;
    const char *own = paired->name;
    const char *common = paired->common;
    set_alias(comparison, paired->trace, PARAMETER_ALIAS, own, common);
    bool goes_on = is_in_leaf(search, side, own) && is_in_leaf(search, REFERENCE, common);
    for (; *own && (goes_on || fd_equal(last_component(own), last_component(common)));
         goes_on = false) {
        own = fd_parent_name(comparison->scratch, own);
        common = fd_parent_name(comparison->scratch, common);
        if (*own) {
            set_alias(comparison, paired->trace, MODULE_ALIAS, own, common);
        }
    }
}

const char *fd_common_module(const fd_layout_comparison *comparison, const fd_rank_trace *trace,
                             const char *module) {
    if (!comparison->aliases.count) {
        return module;
    }
    for (const char *outer = module; *outer; outer = fd_parent_name(comparison->scratch, outer)) {
        const char *common = find_alias(comparison, trace, MODULE_ALIAS, outer);
        if (common) {
            return fd_format(comparison->scratch, "%s%s", common, module + strlen(outer));
        }
    }
    return *module && find_alias(comparison, trace, ANY_ALIAS, "") ? NULL : module;
}

const char *fd_common_parameter(const fd_layout_comparison *comparison, const fd_rank_trace *trace,
                                const char *name) {
    if (!comparison->aliases.count) {
        return name;
    }
    const char *common = find_alias(comparison, trace, PARAMETER_ALIAS, name);
    if (common) {
        return common;
    }
    const char *module =
        fd_common_module(comparison, trace, fd_parent_name(comparison->scratch, name));
    return module ? fd_format(comparison->scratch, "%s%s%s", module, *module ? "." : "",
                              last_component(name))
                  : name;
}

fd_arrangement fd_arrangement_of(const fd_layout_comparison *comparison, const char *common) {
    return (fd_arrangement)fd_map_get(&comparison->arrangements, fd_hash_string(common));
}

/* Pairing parameters. */

static const fd_layout *layout_of(const parameter *of) { return of->access->layout; }

static fd_map storages_used_by_modules(fd_arena *scratch, const fd_step_graph *graph) {
    fd_map read = {0};
    for (const fd_value *value = graph->values; value < graph->values + graph->value_count;
         value++) {
        if (fd_kind_of(value->node) == FD_COMPUTE && value->node->op->module_call) {
            fd_map_put(scratch, &read, value->access->storage, 1);
        }
    }
    return read;
}

/* With no optimizer, the parameters at the end are taken for those at the start. The run may then
 * also hold a model that it never calls, such as the one that a port was copied from. */
static void add_parameters(name_search *search, fd_rank_trace *trace, int64_t step,
                           parameter_list *list) {
    const fd_step_graph *graph = fd_load_step(trace, step);
    const bool is_trained = trace->process->roles >> FD_INITIAL_PARAMETER & 1;
    if (!graph || (!is_trained && search->comparison->has_names)) {
        return;
    }
    const fd_values *marks =
        is_trained ? &graph->marked[FD_INITIAL_PARAMETER] : fd_last_parameters(graph);
    const fd_map read = is_trained ? (fd_map){0} : storages_used_by_modules(search->scratch, graph);
    for (size_t i = 0; i < marks->count; i++) {
        if (read.count && !fd_map_get(&read, marks->items[i]->access->storage)) {
            continue;
        }
        parameter found = {.name = fd_name_of(marks->items[i]->node),
                           .trace = trace,
                           .access = marks->items[i]->access};
        found.is_distinctive =
            fd_access_fingerprint(found.access, &found.fingerprint) &&
            !layout_of(&found)->global_shape &&
            found.fingerprint.norm < FD_CONSTANT_TENSOR_RATIO * found.fingerprint.max_abs *
                                         sqrt((double)layout_of(&found)->elements);
        if (list == &search->own || !fd_map_get(&search->by_name, fd_hash_string(found.name))) {
            FD_PUSH(search->scratch, *list, found);
            if (list == &search->reference) {
                fd_map_put(search->scratch, &search->by_name, fd_hash_string(found.name),
                           list->count);
            }
        }
    }
}

static parameter *reference_at(const name_search *search, const fd_map *map, uint64_t key) {
    const uint64_t index = fd_map_get(map, key);
    return index && index <= search->reference.count ? &search->reference.items[index - 1] : NULL;
}

static void index_contents(name_search *search) {
    for (size_t i = 0; i < search->reference.count; i++) {
        const parameter *known = &search->reference.items[i];
        const uint64_t key = fd_content_key(known->access);
        if (known->is_distinctive) {
            /* Contents that several parameters have say nothing, and get an index past the end. */
            fd_map_put(search->scratch, &search->by_content, key,
                       fd_map_get(&search->by_content, key) ? SIZE_MAX : i + 1);
        }
    }
}

static void add_to_map(name_search *search, const char *how, const parameter *reference,
                       size_t reference_count, const parameter *own, size_t own_count) {
    fd_report *report = search->comparison->analysis->report;
    fd_parameter_match match = {.how = how};
    const int side = search->comparison->reference;
    for (size_t i = 0; i < reference_count + own_count; i++) {
        const bool is_own = i >= reference_count;
        const parameter *listed = is_own ? &own[i - reference_count] : &reference[i];
        if (listed->common == own->common) {
            FD_PUSH(&report->arena, match.names[is_own ? !side : side],
                    fd_report_format(report, "%s", listed->name));
        }
    }
    const uint64_t key =
        fd_mix(fd_hash_string(match.names[0].items[0]), fd_hash_string(match.names[1].items[0]));
    if (!fd_map_put(&search->comparison->analysis->arena, &search->comparison->analysis->warned,
                    key, 1)) {
        FD_PUSH(&report->arena, report->boundaries->map, match);
    }
}

static void set_arrangement(name_search *search, const char *common, fd_arrangement arrangement) {
    fd_map_put(&search->comparison->analysis->arena, &search->comparison->arrangements,
               fd_hash_string(common), arrangement);
    search->comparison->has_other_forms |= arrangement == FD_TRANSPOSED || arrangement == FD_FUSED;
}

static void pair(name_search *search, parameter *own, parameter *reference,
                 fd_arrangement arrangement, const char *how) {
    own->common = reference->common = reference->name;
    const bool is_renamed = !fd_equal(own->name, own->common);
    search->renames |= is_renamed;
    if (arrangement) {
        set_arrangement(search, own->common, arrangement);
    }
    if (is_renamed || arrangement) {
        add_to_map(search, how, reference, 1, own, 1);
    }
}

static bool is_near(double a, double b, const parameter *x, const parameter *y) {
    const fd_dtype dtypes[] = {layout_of(x)->dtype, layout_of(y)->dtype};
    const double cast =
        dtypes[0] == dtypes[1] ? 0 : fmax(fd_dtype_epsilon(dtypes[0]), fd_dtype_epsilon(dtypes[1]));
    return fabs(a - b) <= (FD_SAME_NORM + cast) * a;
}

/* Whether the two hold the same elements, in any order. */
static bool has_same_elements(const parameter *a, const parameter *b) {
    return a->is_distinctive && b->is_distinctive &&
           layout_of(a)->elements == layout_of(b)->elements &&
           is_near(a->fingerprint.norm, b->fingerprint.norm, a, b) &&
           is_near(a->fingerprint.max_abs, b->fingerprint.max_abs, a, b);
}

static bool is_in_same_order(const parameter *a, const parameter *b) {
    return fd_relative_error(a->access, b->access) < FD_SAME_ORDER_ERROR;
}

/* Casts make norms less telling, so a sketch that agrees goes before one that does not. */
static bool pair_by_elements(name_search *search, parameter *own, parameter *reference,
                             bool may_transpose) {
    if (!reference || !has_same_elements(own, reference)) {
        return false;
    }
    if (is_in_same_order(own, reference)) {
        pair(search, own, reference, FD_HELD_ALIKE, "renamed");
    } else if (may_transpose && layout_of(own)->ndim > 1) {
        pair(search, own, reference, FD_TRANSPOSED, "transposed");
    }
    return own->common;
}

/* A line of the map names a parameter, or a module whose parameters have the same names inside it.
 * The most specific line counts. */
static void pair_as_given(name_search *search, parameter *own) {
    fd_layout_comparison *comparison = search->comparison;
    const fd_strings *names = &comparison->analysis->options->mapped[comparison->reference];
    for (const char *outer = own->name; names->count && *outer && !own->common;
         outer = fd_parent_name(search->scratch, outer)) {
        const uint64_t line = fd_map_get(&comparison->map_lines, fd_hash_string(outer));
        const char *name = line ? fd_format(search->scratch, "%s%s", names->items[line - 1],
                                            own->name + strlen(outer))
                                : "";
        parameter *reference = reference_at(search, &search->by_name, fd_hash_string(name));
        if (line && reference) {
            const bool is_transposed =
                has_same_elements(own, reference) && !is_in_same_order(own, reference);
            pair(search, own, reference, is_transposed ? FD_TRANSPOSED : FD_HELD_ALIKE, "given");
            fd_map_put(&comparison->analysis->arena, &comparison->used_map_lines, line, 1);
        }
    }
}

static void pair_by_name_or_digest(name_search *search) {
    fd_map taken = {0};
    for (parameter *own = search->own.items; own < search->own.items + search->own.count; own++) {
        pair_as_given(search, own);
    }
    for (parameter *own = search->own.items; own < search->own.items + search->own.count; own++) {
        parameter *namesake = reference_at(search, &search->by_name, fd_hash_string(own->name));
        if (own->common ||
            (namesake && !namesake->common && pair_by_elements(search, own, namesake, true))) {
            fd_map_put(search->scratch, &taken, fd_hash_string(own->common), 1);
        }
    }
    for (parameter *own = search->own.items; own < search->own.items + search->own.count; own++) {
        parameter *equal =
            own->common ? NULL
                        : reference_at(search, &search->by_content, fd_content_key(own->access));
        if (equal && fd_map_put(search->scratch, &taken, fd_hash_string(equal->name), 1)) {
            pair(search, own, equal, FD_COPIED, "copied");
        } else if (equal) {
            pair(search, own, equal, FD_HELD_ALIKE, "renamed");
        }
    }
}

static void pair_by_statistics(name_search *search, bool may_transpose) {
    for (parameter *own = search->own.items; own < search->own.items + search->own.count; own++) {
        parameter *best = NULL;
        for (size_t i = 0; !own->common && i < search->reference.count; i++) {
            parameter *other = &search->reference.items[i];
            if (!other->common && has_same_elements(own, other) &&
                (may_transpose || is_in_same_order(own, other)) &&
                (!best || fabsf(other->fingerprint.norm - own->fingerprint.norm) <
                              fabsf(best->fingerprint.norm - own->fingerprint.norm))) {
                best = other;
            }
        }
        pair_by_elements(search, own, best, may_transpose);
    }
}

static bool may_be_part(const parameter *part) {
    return !part->common && part->is_distinctive && layout_of(part)->ndim > 1;
}

/* How many of the list's parameters from `first` on, paired ones included, span the parts of
 * `whole`; or 0. */
static size_t count_parts(const parameter *whole, const parameter_list *list, size_t first) {
    int64_t elements = 0;
    double squares = 0;
    double largest = 0;
    size_t end = first;
    for (; end < list->count && elements < layout_of(whole)->elements; end++) {
        const parameter *part = &list->items[end];
        if (may_be_part(part)) {
            elements += layout_of(part)->elements;
            squares += (double)part->fingerprint.norm * part->fingerprint.norm;
            largest = fmax(largest, part->fingerprint.max_abs);
        }
    }
    const parameter *part = &list->items[first];
    return elements == layout_of(whole)->elements && layout_of(part)->elements < elements &&
                   is_near(sqrt(squares), whole->fingerprint.norm, whole, part) &&
                   is_near(largest, whole->fingerprint.max_abs, whole, part)
               ? end - first
               : 0;
}

static void pair_fused(name_search *search, parameter_list *wholes, parameter_list *parts) {
    const bool reference_is_fused = wholes == &search->reference;
    for (parameter *whole = wholes->items; whole < wholes->items + wholes->count; whole++) {
        for (size_t first = 0; may_be_part(whole) && first < parts->count; first++) {
            parameter *part = &parts->items[first];
            const size_t count = may_be_part(part) ? count_parts(whole, parts, first) : 0;
            if (!count) {
                continue;
            }
            const char *common = reference_is_fused ? whole->name : part->name;
            for (size_t i = 0; i < count; i++) {
                part[i].common = may_be_part(&part[i]) ? common : part[i].common;
            }
            whole->common = common;
            search->renames = true;
            set_arrangement(search, common, FD_FUSED);
            add_to_map(search, "fused", reference_is_fused ? whole : part,
                       reference_is_fused ? 1 : count, reference_is_fused ? part : whole,
                       reference_is_fused ? count : 1);
        }
    }
}

/* Pairing the modules that hold only constants. */

typedef struct called_module {
    const char *name;
    uint64_t contents; /* a hash of its parameters' sizes and values */
} called_module;

typedef struct module_order {
    name_search *search;
    const fd_rank_trace *traces[2]; /* the other run's, then the reference's */
    FD_VECTOR(called_module) modules[2];
    fd_map positions; /* of the reference's modules by name, from 1 */
} module_order;

static void list_modules(module_order *order, int side, const parameter_list *parameters,
                         const fd_step_graph *graph) {
    fd_arena *scratch = order->search->scratch;
    fd_map contents = {0};
    for (const parameter *held = parameters->items; held < parameters->items + parameters->count;
         held++) {
        const uint64_t module = fd_hash_string(fd_parent_name(scratch, held->name));
        const uint64_t own = fd_mix((uint64_t)layout_of(held)->elements,
                                    held->is_distinctive ? 2 : held->fingerprint.max_abs > 0);
        fd_map_put(scratch, &contents, module, (fd_map_get(&contents, module) + own) | 1);
    }
    fd_map listed = {0};
    for (size_t i = 0; i < graph->marked[FD_MODULE_OUTPUT].count; i++) {
        const char *name = graph->marked[FD_MODULE_OUTPUT].items[i]->node->op->site->module;
        const uint64_t key = fd_hash_string(name);
        if (*name && fd_map_get(&contents, key) && !fd_map_get(&listed, key)) {
            FD_PUSH(scratch, order->modules[side],
                    (called_module){name, fd_map_get(&contents, key)});
            fd_map_put(scratch, &listed, key, order->modules[side].count);
        }
    }
    order->positions = listed;
}

static size_t module_partner(void *context, size_t own) {
    const module_order *order = context;
    const char *common = fd_common_module(order->search->comparison, order->traces[0],
                                          order->modules[0].items[own].name);
    const uint64_t position = common ? fd_map_get(&order->positions, fd_hash_string(common)) : 0;
    return position ? position - 1 : FD_UNPAIRED;
}

static uint32_t module_likeness(void *context, size_t own, size_t reference) {
    const module_order *order = context;
    return order->modules[0].items[own].contents == order->modules[1].items[reference].contents;
}

static void join_modules(void *context, size_t own, size_t reference) {
    const module_order *order = context;
    set_alias(order->search->comparison, order->traces[0], MODULE_ALIAS,
              order->modules[0].items[own].name, order->modules[1].items[reference].name);
}

static void pair_modules_in_order(name_search *search, fd_rank_trace *trace, int64_t step) {
    fd_rank_trace *reference =
        search->comparison->analysis->run_views[search->comparison->reference].traces.items[0];
    const fd_step_graph *graphs[] = {fd_load_step(trace, step), fd_load_step(reference, step)};
    if (!graphs[0] || !graphs[1]) {
        return;
    }
    module_order order = {.search = search, .traces = {trace, reference}};
    list_modules(&order, 0, &search->own, graphs[0]);
    list_modules(&order, 1, &search->reference, graphs[1]);
    fd_sequences both = {&order,         order.modules[0].count, {{0}, {0}},
                         module_partner, module_likeness,        join_modules};
    bool *is_taken = FD_NEW(search->scratch, bool, order.modules[1].count);
    for (size_t i = 0; i < order.modules[0].count; i++) {
        const size_t partner = module_partner(&order, i);
        if (partner == FD_UNPAIRED) {
            FD_PUSH(search->scratch, both.waiting[0], i);
        } else {
            is_taken[partner] = true;
        }
    }
    for (size_t i = 0; i < order.modules[1].count; i++) {
        if (!is_taken[i]) {
            FD_PUSH(search->scratch, both.waiting[1], i);
        }
    }
    fd_pair_in_order(search->scratch, &both);
}

static uint64_t constant_key(const char *module, const parameter *held) {
    return fd_mix(fd_hash_string(module), held->is_distinctive ? 2 : held->fingerprint.max_abs > 0);
}

/* In paired modules, a constant goes with one that holds the same, as `scale` does with `weight`.
 */
static void pair_constants(name_search *search) {
    fd_map unpaired = {0};
    for (size_t i = search->reference.count; i-- > 0;) {
        const parameter *other = &search->reference.items[i];
        const char *module = fd_common_module(search->comparison, other->trace,
                                              fd_parent_name(search->scratch, other->name));
        if (!other->common && module) {
            fd_map_put(search->scratch, &unpaired, constant_key(module, other), i + 1);
        }
    }
    for (parameter *own = search->own.items; own < search->own.items + search->own.count; own++) {
        const char *common = fd_common_parameter(search->comparison, own->trace, own->name);
        const char *module = fd_common_module(search->comparison, own->trace,
                                              fd_parent_name(search->scratch, own->name));
        const parameter *other =
            module ? reference_at(search, &unpaired, constant_key(module, own)) : NULL;
        if (!own->common && other &&
            !reference_at(search, &search->by_name, fd_hash_string(common))) {
            set_alias(search->comparison, own->trace, PARAMETER_ALIAS, own->name,
                      fd_common_parameter(search->comparison, other->trace, other->name));
        }
    }
}

static fd_map containers_of(fd_arena *scratch, const parameter_list *parameters) {
    fd_map containers = {0};
    for (size_t i = 0; i < parameters->count; i++) {
        for (const char *outer = fd_parent_name(scratch, parameters->items[i].name); *outer;) {
            outer = fd_parent_name(scratch, outer);
            fd_map_put(scratch, &containers, fd_hash_string(outer), 1);
        }
    }
    return containers;
}

static void learn_rank(name_search *search, fd_rank_trace *trace, int64_t step) {
    fd_layout_comparison *comparison = search->comparison;
    search->own.count = 0;
    search->renames = false;
    add_parameters(search, trace, step, &search->own);
    for (size_t i = 0; i < search->reference.count; i++) {
        search->reference.items[i].common = NULL;
    }
    pair_by_name_or_digest(search);
    if (search->own.count * search->reference.count <= MOST_PAIRS_TRIED) {
        pair_by_statistics(search, false);
        pair_by_statistics(search, true);
        pair_fused(search, &search->own, &search->reference);
        pair_fused(search, &search->reference, &search->own);
    }
    if (!search->renames) {
        return;
    }
    set_alias(comparison, trace, ANY_ALIAS, "", "");
    search->containers[OWN] = containers_of(search->scratch, &search->own);
    search->containers[REFERENCE] = containers_of(search->scratch, &search->reference);
    for (size_t i = 0; i < search->own.count; i++) {
        if (search->own.items[i].common) {
            alias_parameter(search, &search->own.items[i], OWN);
        }
    }
    const fd_rank_traces *references =
        &comparison->analysis->run_views[comparison->reference].traces;
    for (size_t i = 0; i < search->reference.count; i++) {
        parameter part = search->reference.items[i];
        for (size_t k = 0; part.common && part.common != part.name && k < references->count; k++) {
            part.trace = references->items[k];
            alias_parameter(search, &part, REFERENCE);
        }
    }
    pair_modules_in_order(search, trace, step);
    pair_constants(search);
}

void fd_learn_names(fd_layout_comparison *comparison, int64_t step) {
    const fd_rank_traces *reference =
        &comparison->analysis->run_views[comparison->reference].traces;
    const fd_rank_traces *other = &comparison->analysis->run_views[!comparison->reference].traces;
    name_search search = {.comparison = comparison, .scratch = comparison->scratch};
    for (size_t i = 0; i < reference->count; i++) {
        add_parameters(&search, reference->items[i], step, &search.reference);
    }
    index_contents(&search);
    const fd_strings *mapped = &comparison->analysis->options->mapped[!comparison->reference];
    for (size_t i = 0; !comparison->has_names && i < mapped->count; i++) {
        fd_map_put(&comparison->analysis->arena, &comparison->map_lines,
                   fd_hash_string(mapped->items[i]), i + 1);
    }
    for (size_t i = 0; search.reference.count && i < other->count; i++) {
        learn_rank(&search, other->items[i], step);
    }
    comparison->has_names |= search.reference.count > 0;
}
