/* Finds where rounding has flipped a choice. A top-k that sends one token to another expert, or a
 * ReLU that lets one more element through, turns an error of 1e-7 into one of 1e-2. That jump is no
 * fault, but it may be excused only where a choice did flip.
 *
 * The discontinuous ops of each run are grouped by their site, and the n-th site of a name goes
 * with the n-th. A choice has flipped if the indices or masks that the two sites make differ, or if
 * the error of their results is far beyond the floor. Where the runs split their batches otherwise,
 * only the sums of squares can be compared. */
#include "analysis/rounding/rounding.h"
#include "base/occurrence.h"

typedef struct choice_site {
    FD_VECTOR(const fd_access *) results;
    const fd_node *first;
    double squares;
    double elements;
} choice_site;

typedef FD_VECTOR(choice_site) choice_sites;

/* Its indices or its mask if it has any, and else its values. */
static const fd_access *choice_of(const fd_node *node) {
    for (uint32_t i = 0; i < node->op->access_count; i++) {
        const fd_access *access = &node->op->accesses[i];
        if (access->use == FD_WRITES && !fd_dtype_is_float(access->layout->dtype)) {
            return access;
        }
    }
    return fd_float_result(node);
}

/* Integer comparisons never flip. */
static bool reads_floats(const fd_op *op) {
    return op->access_count && op->accesses->use == FD_READS &&
           fd_dtype_is_float(op->accesses->layout->dtype);
}

static choice_sites find_sites(fd_arena *scratch, const fd_nodes *live) {
    choice_sites sites = {0};
    fd_map by_site = {0};
    for (size_t i = 0; i < live->count; i++) {
        const fd_node *node = live->items[i];
        const fd_access *choice = node->op->site->phase != FD_SETUP && reads_floats(node->op) &&
                                          fd_node_is(node, FD_OP_DISCONTINUOUS)
                                      ? choice_of(node)
                                      : NULL;
        if (!choice) {
            continue;
        }
        const fd_site *site = node->op->site;
        const fd_frame *frame = fd_caller_frame(fd_defining_stack(site));
        const uint64_t key =
            fd_mix(fd_mix(site->name_hash, fd_hash_string(site->module)), frame ? frame->line : 0);
        if (!fd_map_get(&by_site, key)) {
            FD_PUSH(scratch, sites, (choice_site){.first = node});
            fd_map_put(scratch, &by_site, key, sites.count);
        }
        choice_site *found = &sites.items[fd_map_get(&by_site, key) - 1];
        FD_PUSH(scratch, found->results, choice);
        found->squares += fd_norm(choice) * fd_norm(choice);
        found->elements += (double)choice->layout->elements;
    }
    return sites;
}

/* NaN unless the two sites made tensors of the same sizes. */
static double error_by_sketch(const choice_site *a, const choice_site *b) {
    double worst = a->results.count == b->results.count ? 0 : NAN;
    for (size_t i = 0; i < a->results.count && !isnan(worst); i++) {
        const fd_access *const two[] = {a->results.items[i], b->results.items[i]};
        /* Two flips of whole numbers can cancel in a sketch. */
        const double least = fd_values_differ(two[0], two[1]) ? FD_ERROR_FLOOR : 0;
        worst = fd_worse(fd_worse(worst, least), fd_relative_error(two[0], two[1]));
    }
    return worst;
}

/* The error that the two sites' flips explain, or 0 if none is seen. */
static double flip_error(const fd_rounding_judge *judge, const choice_site *a,
                         const choice_site *b) {
    const double noise = fmax(judge->floor, judge->forward.error);
    const double measured = judge->splits_batch_otherwise ? NAN : error_by_sketch(a, b);
    const double change = fabs(b->squares / a->squares - 1);
    /* Of n choices, rounding flips about n times its error, and one at the least. */
    const double rows =
        a->elements /
        (double)(a->results.items[0]->layout->ndim
                     ? a->results.items[0]->layout->shape[a->results.items[0]->layout->ndim - 1]
                     : 1);
    if (!fd_dtype_is_float(a->results.items[0]->layout->dtype)) {
        const bool has_flipped = isnan(measured) ? change > FD_ERROR_FLOOR : measured > 0;
        return has_flipped && !(measured > FD_MOST_FLIPPED) ? sqrt(noise) + 1 / sqrt(rows) : 0;
    }
    const double error = isnan(measured) ? sqrt(change) : measured;
    return error > noise ? fmin(error, FD_FLIP_MARGIN * (sqrt(noise) + 1 / sqrt(a->elements))) : 0;
}

/* The squared distance of two masks is the number of elements that differ. Two different indices
 * among n are n (n + 1) / 6 apart in the mean square. */
static double count_flips(const fd_rounding_judge *judge, const choice_site *a,
                          const choice_site *b) {
    if (judge->splits_batch_otherwise || a->results.count != b->results.count) {
        return NAN;
    }
    double squares = 0;
    double options = 0;
    for (size_t i = 0; i < a->results.count; i++) {
        fd_fingerprint fingerprint;
        squares += pow(fd_distance(a->results.items[i], b->results.items[i]), 2);
        if (fd_access_fingerprint(a->results.items[i], &fingerprint)) {
            options = fmax(options, fingerprint.max_abs + 1);
        }
    }
    return fmin(a->elements, fmax(1, round(squares / fmax(1, options * (options + 1) / 6))));
}

void fd_report_flip(const fd_rounding_judge *judge) {
    fd_report *report = judge->comparison->analysis->report;
    if (judge->seen_flip && !report->boundaries->flip.location &&
        !report->boundaries->has_vouched_step) {
        report->boundaries->flip = (fd_flipped_choice){fd_location_of(report, judge->seen_flip),
                                                       judge->flipped_choices, judge->all_choices};
    }
}

/* Where only one run has the op, no flip can be seen. In a short dtype, some are certain. */
static void assume_flip(fd_rounding_judge *judge, const choice_site *site) {
    const bool is_backward = site->first->op->site->phase == FD_BACKWARD;
    if (judge->floor > FD_LEAST_ROUNDING_LIMIT &&
        (is_backward || !fd_dtype_is_float(site->results.items[0]->layout->dtype))) {
        fd_flip *flip = is_backward || site->results.items[0]->layout->dtype == FD_BOOL
                            ? &judge->backward_flip
                            : &judge->forward_flip;
        flip->node = flip->node ? flip->node : site->first;
        flip->error =
            fmax(flip->error, FD_FLIP_MARGIN * sqrt(fmax(judge->floor, judge->forward.error)));
    }
}

void fd_find_flips(fd_rounding_judge *judge) {
    fd_arena *scratch = judge->comparison->scratch;
    judge->seen_flip = NULL;
    judge->forward_flip = judge->backward_flip = (fd_flip){.error = 0};
    const choice_sites sites[] = {find_sites(scratch, &judge->live[0]),
                                  find_sites(scratch, &judge->live[1])};
    const fd_occurrences pairs = fd_occurrences_for(scratch, sites[0].count, sites[1].count);
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < sites[side].count; i++) {
            pairs.keys[side][i] = sites[side].items[i].first->op->site->name_hash | 1;
        }
    }
    fd_pair_by_occurrence(&pairs, sites[0].count, sites[1].count, false);
    bool *is_paired = FD_NEW(scratch, bool, sites[1].count);
    for (size_t i = 0; i < sites[0].count; i++) {
        if (pairs.matches[i] == FD_NO_MATCH) {
            assume_flip(judge, &sites[0].items[i]);
            continue;
        }
        is_paired[pairs.matches[i]] = true;
        const choice_site *a = &sites[0].items[i];
        const choice_site *b = &sites[1].items[pairs.matches[i]];
        const double error = flip_error(judge, a, b);
        fd_flip *flip =
            a->first->op->site->phase == FD_BACKWARD ? &judge->backward_flip : &judge->forward_flip;
        if (error > 0 && !flip->node) {
            flip->node = a->first;
        }
        flip->error = fmax(flip->error, error);
        if (error > 0 && !judge->seen_flip &&
            !fd_dtype_is_float(a->results.items[0]->layout->dtype)) {
            judge->seen_flip = a->first;
            judge->flipped_choices = count_flips(judge, a, b);
            judge->all_choices = a->elements;
        }
    }
    for (size_t i = 0; i < sites[1].count; i++) {
        if (!is_paired[i]) {
            assume_flip(judge, &sites[1].items[i]);
        }
    }
}
