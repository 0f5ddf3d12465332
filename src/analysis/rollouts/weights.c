/* Finds of which step each of the sampler's weights is.
 *
 * Each value that the trainer reads as a weight is a version, which it holds for a range of steps.
 * A weight of the sampler's is one of the versions of its module: by its digest, by that of what it
 * was cast from, or by its sketch. If all the ranges share a step, the sampler only lags. If they
 * do not, some weight has been left behind. */
#include "analysis/rollouts/rollouts.h"

#include "base/occurrence.h"

enum { MOST_VERSIONS_TRIED = 256, ANY_MODULE = 1 };

typedef struct fd_weight_version {
    const fd_weight *weight;
    int64_t first;
    int64_t last;
    uint64_t previous; /* of its module, from 1 */
} fd_weight_version;

typedef struct held_steps {
    const fd_weight *weight; /* the sampler's */
    const fd_weight *version;
    int64_t first;
    int64_t last;
} held_steps;

static uint64_t module_of(const fd_weight *weight) {
    return fd_hash_string(weight->reader->module);
}

static fd_weight_version *version_with(const fd_token_search *search, uint64_t module,
                                       uint64_t key) {
    const uint64_t index = key ? fd_map_get(&search->versions_by_key, fd_mix(module, key)) : 0;
    return index ? &search->versions.items[index - 1] : NULL;
}

void fd_note_trainer_weights(fd_token_search *search, const fd_pass *pass) {
    for (size_t i = 0; i < pass->weights->count; i++) {
        const fd_weight *weight = pass->weights->items[i];
        const uint64_t module = module_of(weight);
        fd_weight_version *known = version_with(search, module, weight->keys[0]);
        if (!known) {
            const uint64_t previous = fd_map_put(search->arena, &search->versions_by_module, module,
                                                 search->versions.count + 1);
            FD_PUSH(search->arena, search->versions,
                    (fd_weight_version){weight, pass->step, pass->step, previous});
            known = &search->versions.items[search->versions.count - 1];
        }
        known->last = pass->step;
        for (size_t k = 0; k < FD_WEIGHT_KEYS; k++) {
            const uint64_t number = (uint64_t)(known - search->versions.items) + 1;
            fd_map_put(search->arena, &search->versions_by_key, fd_mix(module, weight->keys[k]),
                       number);
            fd_map_put(search->arena, &search->versions_by_key, fd_mix(ANY_MODULE, weight->keys[k]),
                       number);
        }
    }
}

/* NaN if it cannot be told. Equal norms with unrelated values are one matrix, transposed. */
static double error_between(const fd_weight *a, const fd_weight *b) {
    const double norms[] = {a->fingerprint.norm, b->fingerprint.norm};
    if (a->elements != b->elements ||
        !(a->fingerprint.flags & b->fingerprint.flags & FD_HAS_STATISTICS)) {
        return NAN;
    }
    const double distance =
        fd_fingerprint_distance(&a->fingerprint, a->dtype, &b->fingerprint, b->dtype);
    const double error = distance == 0 ? 0 : distance / fmax(norms[0], norms[1]);
    const double precision = fmax(fd_dtype_epsilon(a->dtype), fd_dtype_epsilon(b->dtype));
    const bool is_permuted =
        error > FD_LARGEST_JUDGED_ERROR &&
        fabs(norms[0] - norms[1]) <= fmax(FD_ERROR_FLOOR, precision / 8) * norms[0];
    return is_permuted ? NAN : error;
}

/* The error that a cast between their dtypes explains. */
static double cast_error(const fd_weight *a, const fd_weight *b) {
    return a->dtype == b->dtype
               ? FD_LEAST_ROUNDING_LIMIT
               : fmax(FD_LEAST_ROUNDING_LIMIT,
                      fmax(fd_dtype_epsilon(a->dtype), fd_dtype_epsilon(b->dtype)) / 2);
}

static double rms_of(const fd_weight *weight) {
    return weight->fingerprint.norm / sqrt((double)weight->elements);
}

/* How much the change from `old` to one of the pass's weights can change an output, relatively.
 *
 * An update has a direction, and at worst all of it meets the input: a square matrix then changes
 * its output by the root of its width times its own relative change. A bias or an adapter may start
 * at zero, and is measured against the far larger weights that it is added to. */
static double output_error(const fd_pass *pass, const fd_weight *old, const fd_weight *weight) {
    const double own = fmax(rms_of(old), rms_of(weight));
    double least = INFINITY;
    for (size_t i = 0; i < pass->weights->count; i++) {
        const fd_weight *other = pass->weights->items[i];
        if (other->elements / FD_MUCH_LARGER_WEIGHT >= weight->elements &&
            other->fingerprint.norm > 0) {
            least = fmin(least, rms_of(other));
        }
    }
    const double error = error_between(old, weight) * pow((double)weight->elements, 0.25);
    return isfinite(least) && least > own ? error * own / least : error;
}

static held_steps find_steps(const fd_token_search *search, uint64_t module,
                             const fd_weight *weight) {
    for (size_t k = 0; k < FD_WEIGHT_KEYS; k++) {
        const fd_weight_version *known = version_with(search, module, weight->keys[k]);
        if (known) {
            return (held_steps){weight, known->weight, known->first, known->last};
        }
    }
    held_steps held = {weight, NULL, INT64_MAX, INT64_MIN};
    uint64_t index = fd_map_get(&search->versions_by_module, module);
    for (int tried = 0; index && tried < MOST_VERSIONS_TRIED; tried++) {
        const fd_weight_version *version = &search->versions.items[index - 1];
        if (error_between(weight, version->weight) <= cast_error(weight, version->weight)) {
            held.version = held.version ? held.version : version->weight;
            held.first = version->first < held.first ? version->first : held.first;
            held.last = version->last > held.last ? version->last : held.last;
        }
        index = version->previous;
    }
    return held;
}

/* Side 1's weights by their module, size and order in it; and how many each module has. */
typedef struct counterparts {
    const fd_layers *layers;
    const fd_weights *weights[2];
    fd_map indices; /* from 1 */
    fd_map counts[2];
    fd_map occurrences[2];
} counterparts;

static uint64_t next_place(fd_arena *arena, fd_map *occurrences, uint64_t module,
                           const fd_weight *weight) {
    const uint64_t key = fd_mix(module, (uint64_t)weight->elements);
    return fd_mix(key, fd_count_occurrence(arena, occurrences, key));
}

/* The hash of side 1's name for the module of a weight of side 0's; 0 if it has none. */
static uint64_t paired_module(const fd_layers *layers, const fd_weight *weight) {
    const uint64_t index = fd_map_get(&layers->modules, module_of(weight));
    return index ? fd_hash_string(layers->list.items[index - 1].sites[1]->module) : 0;
}

static counterparts list_counterparts(fd_arena *arena, const fd_layers *layers, const fd_pass *a,
                                      const fd_pass *b) {
    counterparts found = {.layers = layers, .weights = {a->weights, b->weights}};
    for (size_t i = 0; i < b->weights->count; i++) {
        const fd_weight *weight = b->weights->items[i];
        fd_count_occurrence(arena, &found.counts[1], module_of(weight));
        fd_map_put(arena, &found.indices,
                   next_place(arena, &found.occurrences[1], module_of(weight), weight), i + 1);
    }
    for (size_t i = 0; i < a->weights->count; i++) {
        fd_count_occurrence(arena, &found.counts[0], paired_module(layers, a->weights->items[i]));
    }
    return found;
}

/* Call it for side 0's weights in their order. A module with fewer weights may have merged some. */
static const fd_weight *next_counterpart(fd_arena *arena, counterparts *all,
                                         const fd_weight *weight) {
    const uint64_t module = paired_module(all->layers, weight);
    const uint64_t index =
        fd_map_get(&all->indices, next_place(arena, &all->occurrences[0], module, weight));
    return index && fd_map_get(&all->counts[0], module) == fd_map_get(&all->counts[1], module)
               ? all->weights[1]->items[index - 1]
               : NULL;
}

/* The trainer's weight of which a part of a fused one is some version, or NULL. Only its value
 * tells which that is, so a constant has none. */
static const fd_weight *source_of_part(const fd_token_search *search, const fd_pass *trainer,
                                       const fd_weight *part) {
    const fd_weight_version *version = NULL;
    for (size_t k = 1; k < FD_WEIGHT_KEYS && !version; k++) {
        version = version_with(search, ANY_MODULE, part->keys[k]);
    }
    const bool varies = rms_of(part) < FD_CONSTANT_TENSOR_RATIO * part->fingerprint.max_abs;
    for (size_t i = 0; version && varies && i < trainer->weights->count; i++) {
        const fd_weight *weight = trainer->weights->items[i];
        if (weight->elements == part->elements && module_of(weight) == module_of(version->weight)) {
            return weight;
        }
    }
    return NULL;
}

/* The weights are by side, and the second may be NULL. */
static void add_weight_finding(fd_token_search *search, fd_finding_type type,
                               const fd_pass *const passes[2], const fd_weight *const weights[2],
                               fd_token_details details) {
    fd_report *report = search->analysis->report;
    const fd_node *const nodes[] = {
        fd_node_in(passes[0], weights[0]->read),
        fd_node_in(passes[1], weights[1] ? weights[1]->read : passes[1]->first)};
    const char *name = weights[1] ? fd_weight_name(passes[1], weights[1]) : NULL;
    name = name ? name : fd_weight_name(passes[0], weights[0]);
    details.name = name ? fd_report_format(report, "%s", name)
                        : fd_report_format(report, "a weight of %s", weights[0]->reader->module);
    fd_finding *finding = fd_add_token_finding(search, type, 0, nodes, &details);
    const fd_node *write = fd_node_in(passes[0], weights[0]->write);
    if (finding) {
        finding->step = passes[1]->step;
        finding->relative_error = weights[1] ? error_between(weights[0], weights[1]) : NAN;
    }
    if (finding && write && type != FD_TOKEN_OTHER_WEIGHT) {
        fd_add_related(report, finding, (fd_remark){.type = FD_LABEL_WEIGHT_WRITE}, write);
    }
}

/* A mask or a cache of zeros is no weight, and has no name. */
static bool is_other_weight(const fd_pass *pass, const fd_weight *const weights[2]) {
    return weights[1] && fd_weight_name(pass, weights[1]) &&
           error_between(weights[0], weights[1]) > cast_error(weights[0], weights[1]);
}

fd_weight_check fd_check_weights(fd_token_search *search, const fd_layers *layers,
                                 const fd_pass *sampler, const fd_pass *trainer) {
    const fd_pass *const passes[] = {sampler, trainer};
    counterparts all = list_counterparts(search->scratch, layers, sampler, trainer);
    const bool has_earlier_steps = trainer->finder->trace->process->steps.items[0].number > 0;
    fd_weight_check check = {.held_until = trainer->step};
    const fd_weight *oldest[2] = {NULL, NULL};
    FD_VECTOR(int64_t) last_steps = {0};
    int64_t newest = INT64_MIN;
    for (size_t i = 0; i < sampler->weights->count; i++) {
        const fd_weight *weight = sampler->weights->items[i];
        const fd_weight *const weights[] = {
            weight, weight->is_part ? source_of_part(search, trainer, weight)
                                    : next_counterpart(search->scratch, &all, weight)};
        const uint64_t module =
            weight->is_part && weights[1] ? module_of(weights[1]) : paired_module(layers, weight);
        const held_steps held = find_steps(search, module, weight);
        const fd_weight_version *replaced = version_with(search, module, weight->replaced_key);
        if (!held.version && is_other_weight(trainer, weights) && has_earlier_steps) {
            check.error = fmax(check.error, output_error(trainer, weight, weights[1]));
            check.predates_recording = true;
        } else if (!held.version && is_other_weight(trainer, weights)) {
            add_weight_finding(search, FD_TOKEN_OTHER_WEIGHT, passes, weights,
                               (fd_token_details){0});
            check.is_faulty = true;
        } else if (held.version && replaced && replaced->first > held.last) {
            add_weight_finding(search, FD_TOKEN_REPLACED_WEIGHT, passes, weights,
                               (fd_token_details){.steps = {held.last, replaced->first}});
            check.is_faulty = true;
        }
        if (!held.version) {
            continue;
        }
        newest = held.first > newest ? held.first : newest;
        FD_PUSH(search->scratch, last_steps, held.last);
        if (held.last < trainer->step) {
            const double error = weights[1] ? output_error(trainer, held.version, weights[1]) : NAN;
            check.error = isnan(error) ? INFINITY : fmax(check.error, error);
        }
        if (held.last < check.held_until) {
            check.held_until = held.last;
            check.oldest = weight;
            memcpy((void *)oldest, (const void *)weights, sizeof oldest);
        }
    }
    if (oldest[0] && check.held_until < newest && !check.is_faulty) {
        fd_token_details details = {.steps = {check.held_until, newest}};
        for (size_t i = 0; i < last_steps.count; i++) {
            details.numbers[0] += last_steps.items[i] < newest;
        }
        add_weight_finding(search, FD_TOKEN_STALE_WEIGHT, passes, oldest, details);
        check.is_faulty = true;
    }
    return check;
}

fd_weight_check fd_compare_weights(fd_token_search *search, const fd_layers *layers,
                                   const fd_pass *const passes[2], bool must_be_equal) {
    counterparts all = list_counterparts(search->scratch, layers, passes[0], passes[1]);
    fd_weight_check check = {.held_until = passes[1]->step};
    for (size_t i = 0; i < passes[0]->weights->count; i++) {
        const fd_weight *weight = passes[0]->weights->items[i];
        const fd_weight *const weights[] = {weight,
                                            next_counterpart(search->scratch, &all, weight)};
        if (must_be_equal && is_other_weight(passes[1], weights)) {
            add_weight_finding(search, FD_TOKEN_OTHER_WEIGHT, passes, weights,
                               (fd_token_details){0});
            check.is_faulty = true;
        } else if (!must_be_equal && weights[1] && weights[0]->keys[0] != weights[1]->keys[0]) {
            check.error = fmax(check.error, output_error(passes[1], weight, weights[1]));
        }
    }
    return check;
}
