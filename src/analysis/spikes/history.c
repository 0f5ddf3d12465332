/* A tensor is the same from step to step if it is the same operand of the same site, in the same
 * turn. Its size is the root mean square of its elements, which does not depend on the batch's
 * length, and also its largest element, which shows one outlier among millions. */
#include "analysis/spikes/history.h"

#include "base/occurrence.h"
#include "model/thresholds.h"

void fd_add_size(fd_size_range *range, double size) {
    range->has_zero |= size == 0;
    if (size > 0 && isfinite(size)) {
        range->sum += log(size);
        range->low = range->count ? fmin(range->low, log(size)) : log(size);
        range->high = range->count ? fmax(range->high, log(size)) : log(size);
        range->count++;
    }
}

bool fd_leaves_range(const fd_size_range *range, double size, double excess,
                     fd_departure *departure) {
    if (range->count < FD_FEWEST_HISTORY_STEPS || (range->has_zero && size < exp(range->high))) {
        return false;
    }
    const double middle = range->sum / range->count;
    const double spread = fmax(range->high - middle, middle - range->low);
    if (!(fabs(log(size) - middle) > fmax(excess * spread, log(FD_LEAST_DEPARTURE)))) {
        return false;
    }
    *departure = (fd_departure){.size = size,
                                .usual = exp(middle),
                                .low = range->has_zero ? 0 : exp(range->low),
                                .high = exp(range->high),
                                .steps = range->count};
    return true;
}

double fd_size_of(const fd_value *value, fd_size_measure measure) {
    /* A read has only a digest, so its size is that of the write that it sees whole. */
    const fd_access *access = value->access;
    const fd_value *write = access->evidence == FD_DIGEST ? value->previous_write : NULL;
    if (write && write->access->offset == access->offset &&
        write->access->layout->elements == access->layout->elements) {
        access = write->access;
    }
    fd_fingerprint print;
    if (!fd_access_fingerprint(access, &print) || !(print.flags & FD_HAS_STATISTICS)) {
        return NAN;
    }
    return measure == FD_LARGEST_ELEMENT ? print.max_abs
                                         : print.norm / sqrt((double)access->layout->elements);
}

const uint64_t *fd_value_keys(fd_history *history, fd_step_graph *graph) {
    uint64_t *keys = FD_NEW(&graph->step.arena, uint64_t, graph->value_count);
    fd_map_clear(&history->occurrences);
    for (size_t i = 0, next = 0; i < graph->step.op_count; i++) {
        const fd_op *op = graph->nodes[i].op;
        const uint64_t turn =
            fd_count_occurrence(history->arena, &history->occurrences, op->site->index);
        for (uint32_t k = 0; k < op->access_count; k++) {
            keys[next++] = fd_mix(fd_mix(fd_mix(op->site->index, turn), op->access_count), k);
        }
    }
    return keys;
}

void fd_add_to_history(fd_history *history, fd_step_graph *graph) {
    const uint64_t *keys = fd_value_keys(history, graph);
    for (size_t i = 0; i < graph->value_count; i++) {
        const fd_value *value = &graph->values[i];
        fd_map_put(history->arena, &history->sites, value->node->op->site->index, 1);
        if (value->access->evidence < FD_DIGEST) {
            continue;
        }
        if (!fd_map_get(&history->numbers, keys[i])) {
            FD_PUSH(history->arena, history->tensors, (fd_tensor_history){0});
            fd_map_put(history->arena, &history->numbers, keys[i], history->tensors.count);
        }
        fd_tensor_history *tensor =
            &history->tensors.items[fd_map_get(&history->numbers, keys[i]) - 1];
        for (int measure = 0; measure < FD_SIZE_MEASURE_COUNT; measure++) {
            fd_add_size(&tensor->sizes[measure], fd_size_of(value, measure));
        }
    }
}

bool fd_leaves_history(const fd_history *history, uint64_t key, const fd_value *value,
                       double excess, fd_departure *departure) {
    const uint64_t number = fd_map_get(&history->numbers, key);
    for (int measure = 0; number && measure < FD_SIZE_MEASURE_COUNT; measure++) {
        if (fd_leaves_range(&history->tensors.items[number - 1].sizes[measure],
                            fd_size_of(value, measure), excess, departure)) {
            departure->measure = measure;
            return true;
        }
    }
    return false;
}
