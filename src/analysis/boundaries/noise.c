/* Adam divides a gradient by its own size. So where a gradient is nothing but rounding noise, as
 * that of an attention key's bias is, the parameter moves by up to the learning rate in a direction
 * that the order of a sum decides. Such a parameter is not held against a run as long as its
 * gradient and optimizer state agree. If it matters, the next loss or gradients show it. */
#include "analysis/boundaries/course.h"
#include "analysis/ops/state.h"

enum { HAS_GRADIENT = 1, IS_ADAPTIVE = 2, DISAGREES = 4, ALL_NOISE = 8 };

static bool is_second_moment(const fd_boundary *boundary) {
    const char *dot = strrchr(boundary->name, '.');
    return boundary->role == FD_OPTIMIZER_STATE && dot &&
           fd_is_one_of(dot + 1, "exp_avg_sq square_avg sum exp_inf variance");
}

static unsigned evidence_of(const fd_boundary *boundary, double bar) {
    const bool agrees = boundary->role == FD_GRADIENT && fd_agrees(boundary, bar);
    return (agrees ? HAS_GRADIENT : 0) |
           (agrees && boundary->sizes[0] < FD_NOISE_FLOOR * boundary->typical ? ALL_NOISE : 0) |
           (is_second_moment(boundary) ? IS_ADAPTIVE : 0) |
           (fd_disagrees(boundary, bar) ? DISAGREES : 0);
}

static double gap_per_element(const fd_boundary *parameter) {
    return parameter->error * fmax(parameter->sizes[0], FD_NOISE_FLOOR * parameter->typical);
}

/* Of the optimizer's reach. Noise can be a third of a fused bias, but little of a matrix. */
static double noisy_share(const fd_match *match, const fd_boundary *parameter, uint64_t known) {
    const bool is_vector = parameter->wholes[match->guide].items->ndim < 2;
    return is_vector || known & ALL_NOISE ? 2 : 0.25 + 3 * sqrt(match->rounding);
}

void fd_excuse_noise(fd_course *course, const fd_boundaries *all, double bar) {
    fd_match *match = course->match;
    fd_map by_parameter = {0};
    /* Parameters come after their gradients and their optimizer state. */
    for (size_t i = 0; i < all->count; i++) {
        fd_boundary *boundary = all->items[i];
        const bool is_state = boundary->role == FD_OPTIMIZER_STATE;
        const uint64_t key = fd_hash_string(
            is_state ? fd_parent_name(match->scratch, boundary->name) : boundary->name);
        const uint64_t known = fd_map_get(&by_parameter, key);
        if ((is_state || boundary->role == FD_GRADIENT) && evidence_of(boundary, bar)) {
            fd_map_put(match->scratch, &by_parameter, key, known | evidence_of(boundary, bar));
        }
        boundary->is_noise =
            boundary->role == FD_PARAMETER &&
            (known & ~ALL_NOISE) == (HAS_GRADIENT | IS_ADAPTIVE) &&
            fd_disagrees(boundary, match->tolerance) &&
            gap_per_element(boundary) <= noisy_share(match, boundary, known) * course->travel &&
            !fd_is_spread(boundary, 0, bar) && !fd_is_spread(boundary, 1, bar);
    }
}
