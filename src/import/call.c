#include "import/call.h"

#include <inttypes.h>
#include <math.h>

#include "graph/relative_error.h"
#include "model/location.h"

enum { MOST_REGIONS_NAMED = 8 };

const char *fd_call_name(fd_arena *arena, const char *operation) {
    const char *start = operation + (*operation == '<');
    const char *end = start + strcspn(start, "#>");
    const char *dot = memrchr(start, '.', (size_t)(end - start));
    start = dot ? dot + 1 : start;
    return start < end ? fd_copy_string(arena, start, (size_t)(end - start))
                       : fd_format(arena, "%s", operation);
}

bool fd_is_method_name(const char *operation) {
    operation += *operation == '<';
    return fd_starts_with(operation, "None.") || strstr(operation, "Tensor.") ||
           strstr(operation, "TensorBase.") || strstr(operation, "_tensor.");
}

static fd_elements elements_of(fd_arena *arena, const fd_signature *tensor) {
    if (!fd_is_exact(tensor)) {
        return (fd_elements){0};
    }
    uint8_t bytes[4 * FD_MOST_REGIONS];
    for (int64_t i = 0; i < tensor->bytes; i++) {
        bytes[i] = (uint8_t)(tensor->words[i / 4] >> 8 * (i % 4));
    }
    return fd_elements_of(arena, tensor->dtype, bytes, (size_t)tensor->bytes);
}

static const char *differing_regions(fd_report *report, const fd_signature *a,
                                     const fd_signature *b, fd_observation *seen) {
    if (a->regions != b->regions || a->regions < 2 || a->bytes < 0 || a->bytes != b->bytes) {
        return fd_report_format(report, "a %s with another signature", a->type);
    }
    fd_text ranges = {.arena = &report->arena};
    for (uint32_t i = 0; i < a->regions; i++) {
        if (a->words[i] == b->words[i]) {
            continue;
        }
        const fd_byte_range range = fd_region_bytes(a, i);
        FD_PUSH(&report->arena, seen->regions, range);
        if (seen->regions.count <= MOST_REGIONS_NAMED) {
            fd_append(&ranges, "%s[%" PRIu64 ", %" PRIu64 ")", ranges.chars.count ? ", " : "",
                      range.start, range.end);
        }
    }
    return fd_report_format(report, "%zu of %" PRIu32 " regions of a %s, bytes %s%s",
                            seen->regions.count, a->regions, a->type, fd_text_string(&ranges),
                            seen->regions.count > MOST_REGIONS_NAMED ? " and more" : "");
}

/* Without a relative error, as when A is 0 or one side is not finite, only a gross change shows. */
static fd_size size_of(const fd_observation *seen, fd_dtype dtype) {
    if (!isnan(seen->relative_error)) {
        return seen->relative_error > fd_rounding_limit(dtype) ? FD_BEYOND_ROUNDING : FD_ROUNDING;
    }
    for (size_t i = 0; i < seen->values[0].count; i++) {
        if (!isfinite(seen->values[0].items[i].real) != !isfinite(seen->values[1].items[i].real)) {
            return FD_BEYOND_ROUNDING;
        }
    }
    return fd_dtype_is_float(dtype) ? FD_SIZE_UNKNOWN : FD_BEYOND_ROUNDING;
}

static void observe_tensors(fd_report *report, const fd_signature *a, const fd_signature *b,
                            fd_observation *seen) {
    fd_arena *arena = &report->arena;
    seen->values[0] = elements_of(arena, a);
    seen->values[1] = elements_of(arena, b);
    if (!fd_equal(a->type, b->type)) {
        seen->contrast = fd_report_format(report, "a %s against a %s", a->type, b->type);
    } else if (seen->values[0].count && seen->values[0].count == seen->values[1].count) {
        seen->contrast = fd_report_format(report, "%s against %s",
                                          fd_elements_text(arena, a->dtype, &seen->values[0]),
                                          fd_elements_text(arena, b->dtype, &seen->values[1]));
        seen->relative_error = fd_elements_error(seen->values);
        seen->size = size_of(seen, a->dtype);
    } else {
        seen->contrast = differing_regions(report, a, b, seen);
    }
}

static bool observe_lists(fd_report *report, const char *noun, const fd_signatures *a,
                          const fd_signatures *b, fd_observation *seen) {
    if (a->count != b->count) {
        seen->tensor = fd_report_format(report, "the number of %ss", noun);
        seen->contrast = fd_report_format(report, "%zu against %zu", a->count, b->count);
        return true;
    }
    /* Another type outranks another value; and of values, one that can be read says the most. */
    const fd_likeness worst = fd_compare_lists(a, b);
    size_t chosen = a->count;
    for (size_t i = 0; i < a->count && worst >= FD_OTHER_VALUE; i++) {
        if (fd_compare_signatures(&a->items[i], &b->items[i]) == worst &&
            (chosen == a->count || fd_is_exact(&a->items[i]) > fd_is_exact(&a->items[chosen]))) {
            chosen = i;
        }
    }
    if (chosen < a->count) {
        seen->tensor = fd_report_format(report, "%s %zu", noun, chosen);
        observe_tensors(report, &a->items[chosen], &b->items[chosen], seen);
    }
    return chosen < a->count;
}

/* Calls that agree still have numbers to show, if their first tensor is small. */
static void observe_agreement(fd_report *report, const fd_seen_call calls[2],
                              fd_observation *seen) {
    for (int side = 0; side < 2; side++) {
        const fd_signatures *list =
            calls[side].outputs.count ? &calls[side].outputs : &calls[side].inputs;
        if (list->count) {
            seen->values[side] = elements_of(&report->arena, &list->items[0]);
        }
    }
    seen->relative_error = fd_elements_error(seen->values);
}

bool fd_observe_calls(fd_report *report, const fd_seen_call calls[2], fd_observation *seen) {
    *seen = (fd_observation){.rank = calls[0].rank,
                             .op = calls[0].op,
                             .tensor = "",
                             .contrast = "",
                             .relative_error = NAN};
    if (!fd_equal(calls[0].op, calls[1].op)) {
        seen->tensor = "the op";
        seen->contrast = fd_report_format(report, "%s against %s", calls[0].op, calls[1].op);
        return true;
    }
    if (observe_lists(report, "input", &calls[0].inputs, &calls[1].inputs, seen) ||
        observe_lists(report, "output", &calls[0].outputs, &calls[1].outputs, seen)) {
        return true;
    }
    observe_agreement(report, calls, seen);
    return false;
}
