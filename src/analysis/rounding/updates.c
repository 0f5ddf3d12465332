/* Judges a parameter by its update, since one step hardly moves its value: a learning rate that is
 * four times too large changes a weight by less than bfloat16 rounds an activation.
 *
 * Sketches are linear, so the update's sketch is the difference of the parameter's sketches after
 * and before the step. Rounding explains the error of the gradient, and that of storing the
 * parameter. Adam divides a gradient by its own size, so each element that is as small as the noise
 * may move the other way: about a share e of them, which makes an error of sqrt(e). */
#include "analysis/rounding/rounding.h"

typedef struct fd_parameter_sketches {
    float sides[2][FD_SKETCH_LANES];
    int64_t step; /* the one that starts from them */
} fd_parameter_sketches;

static bool has_sketches(const fd_boundary *parameter) {
    return parameter->method == FD_BY_SKETCH && !parameter->is_sum_of_terms;
}

static bool is_matrix(const fd_boundary *parameter) {
    return parameter->assembled[0].items->ndim > 1 || parameter->assembled[1].items->ndim > 1;
}

static void keep_sketches(fd_rounding_judge *judge, const fd_boundary *parameter, int64_t step) {
    fd_arena *arena = &judge->comparison->analysis->arena;
    const uint64_t key = fd_hash_string(parameter->name);
    if (!fd_map_get(&judge->known_parameters, key)) {
        FD_PUSH(arena, judge->parameters, (fd_parameter_sketches){.step = 0});
        fd_map_put(arena, &judge->known_parameters, key, judge->parameters.count);
    }
    fd_parameter_sketches *kept =
        &judge->parameters.items[fd_map_get(&judge->known_parameters, key) - 1];
    kept->step = step;
    for (int side = 0; side < 2; side++) {
        memcpy(kept->sides[side], parameter->assembled[side].items->fingerprint.sketch,
               sizeof kept->sides[side]);
    }
}

void fd_note_initial_parameters(fd_rounding_judge *judge, const fd_boundaries *all) {
    for (size_t i = 0; i < all->count; i++) {
        if (all->items[i]->role == FD_INITIAL_PARAMETER && has_sketches(all->items[i])) {
            keep_sketches(judge, all->items[i], judge->step);
        }
    }
}

static void note_vector_gap(fd_rounding_judge *judge, const char *module, double gap) {
    fd_arena *arena = &judge->comparison->analysis->arena;
    const uint64_t key = fd_hash_string(module);
    if (!fd_map_get(&judge->vector_gaps, key)) {
        FD_PUSH(arena, judge->gaps, 0);
        fd_map_put(arena, &judge->vector_gaps, key, judge->gaps.count);
    }
    double *known = &judge->gaps.items[fd_map_get(&judge->vector_gaps, key) - 1];
    *known = fmax(*known, gap);
    judge->vector_gap = fmax(judge->vector_gap, gap);
}

double fd_vector_gap(const fd_rounding_judge *judge, const char *module) {
    const uint64_t index = fd_map_get(&judge->vector_gaps, fd_hash_string(module));
    return index ? judge->gaps.items[index - 1] : 0;
}

void fd_note_parameters(fd_rounding_judge *judge, const fd_boundaries *all) {
    for (size_t i = 0; i < all->count; i++) {
        const fd_boundary *parameter = all->items[i];
        if (parameter->role != FD_PARAMETER || parameter->method == FD_UNCOMPARED ||
            !isfinite(parameter->error)) {
            continue;
        }
        if (has_sketches(parameter)) {
            keep_sketches(judge, parameter, judge->step + 1);
        }
        if (is_matrix(parameter)) {
            judge->weight_error = fmax(judge->weight_error, parameter->error);
        } else {
            note_vector_gap(judge, parameter->module, fd_gap_of(parameter));
        }
    }
}

double fd_update_score(const fd_rounding_judge *judge, const fd_boundary *parameter,
                       double gradient_error, bool is_adaptive) {
    const uint64_t index = fd_map_get(&judge->known_parameters, fd_hash_string(parameter->name));
    const fd_parameter_sketches *before = index ? &judge->parameters.items[index - 1] : NULL;
    if (!before || before->step != judge->step || !has_sketches(parameter)) {
        return 0;
    }
    const fd_assembled *after[] = {parameter->assembled[0].items, parameter->assembled[1].items};
    double sizes[2] = {0, 0};
    double gap = 0;
    for (int lane = 0; lane < FD_SKETCH_LANES; lane++) {
        double updates[2];
        for (int side = 0; side < 2; side++) {
            updates[side] =
                (double)after[side]->fingerprint.sketch[lane] - before->sides[side][lane];
            sizes[side] = hypot(sizes[side], updates[side]);
        }
        gap = hypot(gap, updates[0] - updates[1]);
    }
    const double epsilon = fmax(fd_dtype_epsilon(after[0]->first->access->layout->dtype),
                                fd_dtype_epsilon(after[1]->first->access->layout->dtype));
    const double stored =
        fmax(FD_ERROR_FLOOR, FD_FLOOR_EPSILONS * epsilon) * after[0]->fingerprint.norm;
    /* A third of a fused attention bias can be nothing but noise, whatever the error of the rest.
     */
    const double adaptive = is_matrix(parameter) || gradient_error == 0 ? sqrt(gradient_error) : 1;
    const double share = is_adaptive ? adaptive : gradient_error;
    /* Noise may be above Adam's epsilon in one run and below it in the other. */
    const double size =
        share > FD_ALL_NOISE_ERROR ? fmax(sizes[0], sizes[1]) : fmin(sizes[0], sizes[1]);
    const double score =
        gap / (stored + share * size + FD_ERROR_FLOOR * fmax(sizes[0], sizes[1])) / FD_UPDATE_LIMIT;
    return isnan(score) ? 0 : score;
}
