/* Measures how far apart the two runs are at a boundary, by the strongest evidence that its pieces
 * give.
 *
 * A shard that knows its offset was sketched at its place in the full tensor. Sketches are linear,
 * so those of the shards add up to the full tensor's. Assembled tensors of one shape are then
 * compared by their sketches, which see any change, even two rows that have changed places.
 *
 * A plain piece was sketched as if it began at index 0, and that cannot be moved afterwards. But
 * the root mean square and the largest magnitude stay the same however a tensor is split, and
 * however often all its pieces are repeated. They can miss a change.
 *
 * For example, run A has a weight of [8, 4]. If B's two ranks hold it as a DTensor, their shards
 * are assembled and compared by sketch. If each holds a plain [4, 4], only magnitudes can be
 * compared. */
#include "analysis/boundaries/comparison.h"

#include "base/occurrence.h"
#include "trace/describe.h"

/* Each tensor of one run is tried against each of the other. Beyond this, magnitudes must do. */
enum { MOST_PAIRS_TRIED = 1 << 16 };

static double count_elements(const int64_t *shape, int ndim) {
    double elements = 1;
    for (int dim = 0; dim < ndim; dim++) {
        elements *= (double)shape[dim];
    }
    return elements;
}

static fd_assembled begin_assembled(const fd_piece *piece, const fd_fingerprint *fingerprint) {
    const fd_layout *layout = piece->access->layout;
    const int64_t *shape = layout->global_shape ? layout->global_shape : layout->shape;
    return (fd_assembled){piece, shape, layout->ndim, (double)layout->elements, *fingerprint, NAN};
}

/* Several ranks may hold the shard at one offset, as replicas or for their own batches. On any mesh
 * the k-th holders of all offsets form one group, so each k gives a tensor of its own. The result
 * is empty unless every piece has statistics and the shards leave no gap. */
static fd_assembled_list assemble(fd_arena *arena, const fd_pieces *pieces) {
    fd_assembled_list assembled = {0};
    fd_map holders = {0};
    fd_map groups = {0}; /* indices into `assembled`, from 1 */
    FD_RESERVE(arena, assembled, pieces->count);
    for (size_t i = 0; i < pieces->count; i++) {
        const fd_piece *piece = &pieces->items[i];
        const fd_layout *layout = piece->access->layout;
        fd_fingerprint fingerprint;
        if (!layout->elements) {
            continue;
        }
        if (!fd_access_fingerprint(piece->access, &fingerprint) ||
            !(fingerprint.flags & FD_HAS_STATISTICS)) {
            return (fd_assembled_list){0};
        }
        if (!layout->global_shape) {
            FD_PUSH(arena, assembled, begin_assembled(piece, &fingerprint));
            continue;
        }
        const size_t bytes = (size_t)layout->ndim * sizeof(int64_t);
        const double elements = count_elements(layout->global_shape, layout->ndim);
        const uint64_t tensor = fd_mix(fd_hash_bytes(&elements, sizeof elements), piece->call);
        const uint64_t offset = fd_mix(tensor, fd_hash_bytes(layout->global_offset, bytes));
        const uint64_t group = fd_mix(tensor, fd_count_occurrence(arena, &holders, offset));
        const uint64_t index = fd_map_get(&groups, group);
        if (index) {
            fd_fingerprint_add(&assembled.items[index - 1].fingerprint, &fingerprint);
            assembled.items[index - 1].elements += (double)layout->elements;
        } else {
            FD_PUSH(arena, assembled, begin_assembled(piece, &fingerprint));
            fd_map_put(arena, &groups, group, assembled.count);
        }
    }
    for (size_t i = 0; i < assembled.count; i++) {
        const fd_assembled *result = &assembled.items[i];
        if (result->elements != count_elements(result->shape, result->ndim)) {
            return (fd_assembled_list){0};
        }
    }
    return assembled;
}

static fd_dtype dtype_of(const fd_assembled *tensor) {
    return tensor->first->access->layout->dtype;
}

/* FSDP1 and ZeRO cut a tensor's elements in their order, with no regard to its shape. */
static bool is_flattened(const fd_assembled *tensor) {
    return tensor->ndim == 1 && tensor->first->access->layout->global_shape;
}

static bool same_shape(const fd_assembled *a, const fd_assembled *b) {
    if (is_flattened(a) || is_flattened(b)) {
        return a->elements == b->elements;
    }
    return a->ndim == b->ndim &&
           (!a->ndim || !memcmp(a->shape, b->shape, (size_t)a->ndim * sizeof *a->shape));
}

static bool has_one_shape(const fd_boundary *boundary) {
    bool same = true;
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; same && i < boundary->assembled[side].count; i++) {
            same = same_shape(boundary->assembled[0].items, &boundary->assembled[side].items[i]);
        }
    }
    return same;
}

static double relative(double distance, double size) { return distance == 0 ? 0 : distance / size; }

static double noise_floor(const fd_boundary *boundary) {
    return FD_NOISE_FLOOR * boundary->typical_rms;
}

static unsigned not_finite(const fd_fingerprint *fingerprint) {
    return fingerprint->flags & (FD_HAS_NAN | FD_HAS_INF);
}

static double error_between(const fd_boundary *boundary, const fd_assembled *a,
                            const fd_assembled *b) {
    if (not_finite(&a->fingerprint) != not_finite(&b->fingerprint)) {
        return INFINITY;
    }
    const double size = a->fingerprint.norm > 0 ? a->fingerprint.norm : b->fingerprint.norm;
    return relative(
        fd_fingerprint_distance(&a->fingerprint, dtype_of(a), &b->fingerprint, dtype_of(b)),
        fmax(size, noise_floor(boundary) * sqrt(a->elements)));
}

static bool holds_one_value(const fd_assembled_list *assembled) {
    bool same = true;
    for (size_t i = 1; same && i < assembled->count; i++) {
        same = assembled->items[i].fingerprint.digest == assembled->items[0].fingerprint.digest;
    }
    return same;
}

/* Every assembled tensor must be near some tensor of the other run. This gives the distance of the
 * one that is farthest from all, and notes each one's own. */
static double error_by_sketch(fd_boundary *boundary) {
    fd_assembled_list *sides = boundary->assembled;
    const size_t counts[] = {holds_one_value(&sides[0]) ? 1 : sides[0].count,
                             holds_one_value(&sides[1]) ? 1 : sides[1].count};
    if (counts[0] * counts[1] > MOST_PAIRS_TRIED) {
        return NAN;
    }
    for (size_t i = 0; i < counts[0] * counts[1]; i++) {
        fd_assembled *a = &sides[0].items[i / counts[1]];
        fd_assembled *b = &sides[1].items[i % counts[1]];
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

typedef struct tensor_totals {
    double elements;
    double squares;
    double largest;
    unsigned not_finite;
    double sums[FD_SKETCH_LANES];
} tensor_totals;

static tensor_totals totals_of(const fd_assembled_list *assembled) {
    tensor_totals all = {0};
    for (size_t i = 0; i < assembled->count; i++) {
        const fd_fingerprint *fingerprint = &assembled->items[i].fingerprint;
        all.elements += assembled->items[i].elements;
        all.squares += (double)fingerprint->norm * fingerprint->norm;
        all.largest = fmax(all.largest, fingerprint->max_abs);
        all.not_finite |= not_finite(fingerprint);
        for (int lane = 0; lane < FD_SKETCH_LANES; lane++) {
            all.sums[lane] += fingerprint->sketch[lane];
        }
    }
    return all;
}

/* Whether the element counts allow that each run holds some number of copies of one tensor. */
static bool sizes_fit(const fd_boundary *boundary, const tensor_totals sides[2]) {
    const size_t counts[] = {boundary->assembled[0].count, boundary->assembled[1].count};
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
    const tensor_totals sides[] = {totals_of(&boundary->assembled[0]),
                                   totals_of(&boundary->assembled[1])};
    if (!sizes_fit(boundary, sides)) {
        return NAN;
    }
    if (sides[0].not_finite != sides[1].not_finite) {
        return INFINITY;
    }
    const int base = boundary->rms[0] == 0;
    const double floor = noise_floor(boundary);
    return fmax(
        relative(fabs(boundary->rms[0] - boundary->rms[1]), fmax(boundary->rms[base], floor)),
        relative(fabs(sides[0].largest - sides[1].largest), fmax(sides[base].largest, floor)));
}

/* |a - b| / |a| for the runs' sums, each times its factor. */
static double error_of_sums(const fd_boundary *boundary, const tensor_totals sides[2], double a,
                            double b) {
    double gap = 0;
    double size = 0;
    for (int lane = 0; lane < FD_SKETCH_LANES; lane++) {
        gap = hypot(gap, a * sides[0].sums[lane] - b * sides[1].sums[lane]);
        size = hypot(size, a * sides[0].sums[lane]);
    }
    return relative(
        gap, fmax(size, noise_floor(boundary) * sqrt(boundary->assembled[0].items->elements)));
}

/* Terms may be summed along some dimensions of a mesh, and averaged or repeated along others. So
 * each run's sum is tried with every divisor of its number of terms. */
double fd_error_as_terms(const fd_boundary *boundary) {
    const size_t counts[] = {boundary->assembled[0].count, boundary->assembled[1].count};
    if (!counts[0] || !counts[1] || !has_one_shape(boundary)) {
        return NAN;
    }
    const tensor_totals sides[] = {totals_of(&boundary->assembled[0]),
                                   totals_of(&boundary->assembled[1])};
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

double fd_error_beside_factor(const fd_boundary *boundary, double factor) {
    const tensor_totals sides[] = {totals_of(&boundary->assembled[0]),
                                   totals_of(&boundary->assembled[1])};
    if (has_one_shape(boundary) && boundary->arrangement != FD_TRANSPOSED) {
        return error_of_sums(boundary, sides, factor / (double)boundary->assembled[0].count,
                             1 / (double)boundary->assembled[1].count);
    }
    return fmax(fabs(sides[1].largest / sides[0].largest / factor - 1),
                fabs(boundary->rms[1] / boundary->rms[0] / factor - 1));
}

double fd_common_factor(const fd_boundary *boundary, double threshold) {
    const double factor = boundary->rms[1] / boundary->rms[0];
    return fd_error_beside_factor(boundary, factor) <= threshold && fabs(factor - 1) > threshold &&
                   totals_of(&boundary->assembled[0]).elements >
                       (double)boundary->assembled[0].count
               ? factor
               : NAN;
}

bool fd_copies_differ(const fd_boundary *boundary, int side, double threshold) {
    const fd_assembled_list *assembled = &boundary->assembled[side];
    for (size_t i = 1; i < assembled->count; i++) {
        if (same_shape(assembled->items, &assembled->items[i]) &&
            error_between(boundary, assembled->items, &assembled->items[i]) > threshold) {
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

static void keep_smaller_error(fd_boundary *boundary, fd_compare_method method, double error) {
    if (!isnan(error) && (boundary->method == FD_UNCOMPARED || error < boundary->error)) {
        boundary->method = method;
        boundary->error = error;
    }
}

static void measure(const fd_layout_comparison *comparison, fd_boundary *boundary) {
    const fd_assembled_list *sides = boundary->assembled;
    FD_ASSERT(sides[0].count && sides[1].count);
    const bool is_transposed = boundary->arrangement == FD_TRANSPOSED && sides[0].items->ndim > 1;
    const bool shapes_match = has_one_shape(boundary) && !is_transposed;
    const bool is_batch = fd_is_forward(boundary) || boundary->role == FD_LOSS;
    /* A scalar of the batch, such as a loss, is only one term on each rank and in each microbatch.
     */
    const bool is_scalar = is_batch && shapes_match && sides[0].items->elements == 1 &&
                           (comparison->is_distributed || sides[0].count != sides[1].count);
    /* A tied weight's gradient is the sum of those that its copies get. */
    const bool is_shared = boundary->arrangement == FD_COPIED && boundary->role == FD_GRADIENT;
    if (is_partial(boundary) || is_shared || is_scalar) {
        boundary->is_sum_of_terms = true;
        keep_smaller_error(boundary, FD_BY_SKETCH, fd_error_as_terms(boundary));
        if (!is_scalar) {
            return;
        }
    }
    if (shapes_match) {
        keep_smaller_error(boundary, FD_BY_SKETCH, error_by_sketch(boundary));
    }
    /* Two runs may give the samples of one batch to other ranks, in pieces of the same shape. */
    const bool may_be_split_otherwise = is_batch && comparison->is_distributed && !is_scalar &&
                                        !holds_one_value(&sides[0]) && !holds_one_value(&sides[1]);
    if (boundary->method == FD_UNCOMPARED ||
        (may_be_split_otherwise && boundary->error > comparison->tolerance)) {
        keep_smaller_error(boundary, FD_BY_MAGNITUDE, error_by_magnitude(boundary));
    }
}

/* The kinds of state that are measured against a noise floor: see FD_NOISE_FLOOR. */
static bool has_floor(fd_role role) {
    return role == FD_GRADIENT || role == FD_PARAMETER || role == FD_OPTIMIZER_STATE ||
           role == FD_INITIAL_PARAMETER || role == FD_INITIAL_OPTIMIZER_STATE;
}

void fd_measure_boundaries(fd_layout_comparison *comparison, const fd_boundaries *all) {
    fd_scales scales = {0};
    for (size_t i = 0; i < all->count; i++) {
        fd_boundary *boundary = all->items[i];
        for (int side = 0; side < 2; side++) {
            boundary->assembled[side] = assemble(comparison->scratch, &boundary->pieces[side]);
            const tensor_totals totals = totals_of(&boundary->assembled[side]);
            boundary->rms[side] = sqrt(totals.squares / totals.elements);
            comparison->reference_splits_batch |= side == comparison->reference &&
                                                  boundary->role == FD_MODEL_INPUT &&
                                                  !holds_one_value(&boundary->assembled[side]);
            if (side == comparison->reference && totals.elements > 0 && has_floor(boundary->role)) {
                fd_add_to_scale(comparison->scratch, &scales,
                                fd_first_mark(boundary, side)->op->site, sqrt(totals.squares),
                                totals.elements);
            }
        }
    }
    for (size_t i = 0; i < all->count; i++) {
        fd_boundary *boundary = all->items[i];
        if (boundary->assembled[0].count && boundary->assembled[1].count) {
            const fd_site *site = fd_first_mark(boundary, comparison->reference)->op->site;
            boundary->typical_rms = fmax(0, fd_typical_size(comparison->scratch, &scales, site, 1));
            measure(comparison, boundary);
        }
    }
}
