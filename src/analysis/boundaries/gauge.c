/* How far apart the two runs are at a boundary, by the strongest evidence that its pieces give.
 *
 * Wholes of one shape are compared by their sketches. A plain piece was sketched as if it began at
 * index 0, and that cannot be moved afterwards. But the root mean square and the largest magnitude
 * stay the same however a tensor is cut, and however often all its pieces are repeated. */
#include "analysis/boundaries/boundary.h"
#include "analysis/ops/state.h"

enum { MOST_PAIRS_TRIED = 1 << 16 };

static fd_dtype dtype_of(const fd_whole *whole) { return whole->first->access->layout->dtype; }

/* FSDP1 and ZeRO cut a tensor's elements in their order, with no regard to its shape. */
static bool is_flattened(const fd_whole *whole) {
    return whole->ndim == 1 && whole->first->access->layout->global_shape;
}

static bool same_shape(const fd_whole *a, const fd_whole *b) {
    if (is_flattened(a) || is_flattened(b)) {
        return a->elements == b->elements;
    }
    return a->ndim == b->ndim &&
           (!a->ndim || !memcmp(a->shape, b->shape, (size_t)a->ndim * sizeof *a->shape));
}

static bool has_one_shape(const fd_boundary *boundary) {
    bool same = true;
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; same && i < boundary->wholes[side].count; i++) {
            same = same_shape(boundary->wholes[0].items, &boundary->wholes[side].items[i]);
        }
    }
    return same;
}

static double relative(double distance, double size) { return distance == 0 ? 0 : distance / size; }

static double least_size(const fd_boundary *boundary) { return FD_NOISE_FLOOR * boundary->typical; }

static unsigned not_finite(const fd_fingerprint *print) {
    return print->flags & (FD_HAS_NAN | FD_HAS_INF);
}

static double error_between(const fd_boundary *boundary, const fd_whole *a, const fd_whole *b) {
    if (not_finite(&a->print) != not_finite(&b->print)) {
        return INFINITY;
    }
    const double size = a->print.norm > 0 ? a->print.norm : b->print.norm;
    return relative(fd_fingerprint_distance(&a->print, dtype_of(a), &b->print, dtype_of(b)),
                    fmax(size, least_size(boundary) * sqrt(a->elements)));
}

static bool holds_one_value(const fd_wholes *wholes) {
    bool same = true;
    for (size_t i = 1; same && i < wholes->count; i++) {
        same = wholes->items[i].print.digest == wholes->items[0].print.digest;
    }
    return same;
}

/* Every whole must be near some whole of the other run. */
static double error_by_sketch(fd_boundary *boundary) {
    fd_wholes *sides = boundary->wholes;
    const size_t counts[] = {holds_one_value(&sides[0]) ? 1 : sides[0].count,
                             holds_one_value(&sides[1]) ? 1 : sides[1].count};
    if (counts[0] * counts[1] > MOST_PAIRS_TRIED) {
        return NAN;
    }
    for (size_t i = 0; i < counts[0] * counts[1]; i++) {
        fd_whole *a = &sides[0].items[i / counts[1]];
        fd_whole *b = &sides[1].items[i % counts[1]];
        const double error = error_between(boundary, a, b);
        a->error = fmin(a->error, error);
        b->error = fmin(b->error, error);
    }
    double worst = 0;
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < sides[side].count; i++) {
            sides[side].items[i].error = sides[side].items[i < counts[side] ? i : 0].error;
            worst = fd_worse(worst, sides[side].items[i].error);
        }
    }
    return worst;
}

typedef struct bulk {
    double elements;
    double squares;
    double largest;
    unsigned not_finite;
    double sums[FD_SKETCH_LANES];
} bulk;

static bulk bulk_of(const fd_wholes *wholes) {
    bulk all = {0};
    for (size_t i = 0; i < wholes->count; i++) {
        const fd_fingerprint *print = &wholes->items[i].print;
        all.elements += wholes->items[i].elements;
        all.squares += (double)print->norm * print->norm;
        all.largest = fmax(all.largest, print->max_abs);
        all.not_finite |= not_finite(print);
        for (int lane = 0; lane < FD_SKETCH_LANES; lane++) {
            all.sums[lane] += print->sketch[lane];
        }
    }
    return all;
}

/* Whether the pieces can be one tensor in both runs, each of which holds whole copies of it. */
static bool sizes_fit(const fd_boundary *boundary, const bulk sides[2]) {
    const size_t counts[] = {boundary->wholes[0].count, boundary->wholes[1].count};
    for (size_t copies = 1; copies <= counts[0]; copies++) {
        const double others = sides[1].elements * (double)copies / sides[0].elements;
        if (counts[0] % copies == 0 && others == floor(others) &&
            fmod((double)counts[1], others) == 0) {
            return true;
        }
    }
    return false;
}

static double error_by_magnitude(const fd_boundary *boundary) {
    const bulk sides[] = {bulk_of(&boundary->wholes[0]), bulk_of(&boundary->wholes[1])};
    if (!sizes_fit(boundary, sides)) {
        return NAN;
    }
    if (sides[0].not_finite != sides[1].not_finite) {
        return INFINITY;
    }
    const int base = boundary->sizes[0] == 0;
    const double floor = least_size(boundary);
    return fmax(
        relative(fabs(boundary->sizes[0] - boundary->sizes[1]), fmax(boundary->sizes[base], floor)),
        relative(fabs(sides[0].largest - sides[1].largest), fmax(sides[base].largest, floor)));
}

/* |a - b| / |a| for the runs' sums, each times its factor. */
static double error_of_sums(const fd_boundary *boundary, const bulk sides[2], double a, double b) {
    double gap = 0;
    double size = 0;
    for (int lane = 0; lane < FD_SKETCH_LANES; lane++) {
        gap = hypot(gap, a * sides[0].sums[lane] - b * sides[1].sums[lane]);
        size = hypot(size, a * sides[0].sums[lane]);
    }
    return relative(gap,
                    fmax(size, least_size(boundary) * sqrt(boundary->wholes[0].items->elements)));
}

/* Terms may be summed along some dimensions of a mesh, and averaged or repeated along others. */
double fd_error_as_terms(const fd_boundary *boundary) {
    const size_t counts[] = {boundary->wholes[0].count, boundary->wholes[1].count};
    if (!counts[0] || !counts[1] || !has_one_shape(boundary)) {
        return NAN;
    }
    const bulk sides[] = {bulk_of(&boundary->wholes[0]), bulk_of(&boundary->wholes[1])};
    double least = NAN;
    for (size_t a = 1; a <= counts[0]; a++) {
        for (size_t b = 1; counts[0] % a == 0 && b <= counts[1]; b++) {
            if (counts[1] % b == 0) {
                least = fmin(least, error_of_sums(boundary, sides, 1 / (double)a, 1 / (double)b));
            }
        }
    }
    return least;
}

double fd_common_factor(const fd_boundary *boundary, double bar) {
    const bulk sides[] = {bulk_of(&boundary->wholes[0]), bulk_of(&boundary->wholes[1])};
    const double factor = boundary->sizes[1] / boundary->sizes[0];
    const double rest =
        has_one_shape(boundary)
            ? error_of_sums(boundary, sides, factor / (double)boundary->wholes[0].count,
                            1 / (double)boundary->wholes[1].count)
            : fabs(sides[1].largest / sides[0].largest / factor - 1);
    return rest <= bar && fabs(factor - 1) > bar &&
                   sides[0].elements > (double)boundary->wholes[0].count
               ? factor
               : NAN;
}

bool fd_is_spread(const fd_boundary *boundary, int side, double bar) {
    const fd_wholes *wholes = &boundary->wholes[side];
    for (size_t i = 1; i < wholes->count; i++) {
        if (same_shape(wholes->items, &wholes->items[i]) &&
            error_between(boundary, wholes->items, &wholes->items[i]) > bar) {
            return true;
        }
    }
    return false;
}

static bool is_partial(const fd_boundary *boundary) {
    return (fd_first_mark(boundary, 0)->op->site->traits |
            fd_first_mark(boundary, 1)->op->site->traits) &
           FD_PARTIAL;
}

static void consider(fd_boundary *boundary, fd_method method, double error) {
    if (!isnan(error) && (boundary->method == FD_UNCOMPARED || error < boundary->error)) {
        boundary->method = method;
        boundary->error = error;
    }
}

static void measure(const fd_match *match, fd_boundary *boundary) {
    const fd_wholes *sides = boundary->wholes;
    const bool is_alike = has_one_shape(boundary);
    const bool is_batch = fd_is_forward(boundary) || boundary->role == FD_LOSS;
    /* A loss, or a figure like it, is each rank's or microbatch's term of the whole batch's. */
    const bool is_figure = is_batch && is_alike && sides[0].items->elements == 1 &&
                           (match->cuts_differ || sides[0].count != sides[1].count);
    if (is_partial(boundary) || is_figure) {
        consider(boundary, FD_BY_SKETCH, fd_error_as_terms(boundary));
        if (!is_figure) {
            return;
        }
    }
    if (is_alike) {
        consider(boundary, FD_BY_SKETCH, error_by_sketch(boundary));
    }
    /* Two runs may deal one batch out differently, in pieces of the same shape. */
    const bool may_be_dealt = is_batch && match->cuts_differ && !is_figure &&
                              !holds_one_value(&sides[0]) && !holds_one_value(&sides[1]);
    if (boundary->method == FD_UNCOMPARED || (may_be_dealt && boundary->error > match->tolerance)) {
        consider(boundary, FD_BY_MAGNITUDE, error_by_magnitude(boundary));
    }
}

static bool has_floor(fd_role role) {
    return role == FD_GRADIENT || role == FD_PARAMETER || role == FD_OPTIMIZER_STATE ||
           role == FD_INITIAL_PARAMETER || role == FD_INITIAL_OPTIMIZER_STATE;
}

void fd_measure_boundaries(fd_match *match, const fd_boundaries *all) {
    fd_scales scales = {0};
    for (size_t i = 0; i < all->count; i++) {
        fd_boundary *boundary = all->items[i];
        for (int side = 0; side < 2; side++) {
            boundary->wholes[side] = fd_assemble(match->scratch, &boundary->pieces[side]);
            const bulk whole = bulk_of(&boundary->wholes[side]);
            boundary->sizes[side] = sqrt(whole.squares / whole.elements);
            match->guide_deals_batch |= side == match->guide && boundary->role == FD_MODEL_INPUT &&
                                        !holds_one_value(&boundary->wholes[side]);
            if (side == match->guide && whole.elements > 0 && has_floor(boundary->role)) {
                fd_add_to_scale(match->scratch, &scales, fd_first_mark(boundary, side)->op->site,
                                sqrt(whole.squares), whole.elements);
            }
        }
    }
    for (size_t i = 0; i < all->count; i++) {
        fd_boundary *boundary = all->items[i];
        if (boundary->wholes[0].count && boundary->wholes[1].count) {
            const fd_site *site = fd_first_mark(boundary, match->guide)->op->site;
            boundary->typical = fmax(0, fd_typical_size(match->scratch, &scales, site, 1));
            measure(match, boundary);
        }
    }
}
