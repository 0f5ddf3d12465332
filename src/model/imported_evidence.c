#include "model/imported_evidence.h"

#include <inttypes.h>
#include <math.h>

#include "base/text.h"
#include "fingerprint/dtype.h"
#include "trace/describe.h"

static fd_element element_at(fd_dtype dtype, const uint8_t *bytes) {
    fd_element element = {.real = fd_dtype_value(dtype, bytes)};
    if (dtype == FD_INT64 || dtype == FD_UINT64) {
        memcpy(&element.integer, bytes, sizeof element.integer);
        element.is_integer = dtype == FD_INT64 || element.integer >= 0;
    } else if (!fd_dtype_is_float(dtype)) {
        element.integer = (int64_t)element.real;
        element.is_integer = true;
    }
    return element;
}

fd_elements fd_elements_of(fd_arena *arena, fd_dtype dtype, const uint8_t *bytes, size_t size) {
    fd_elements elements = {0};
    if (fd_dtype_is_known(dtype)) {
        const fd_dtype part = fd_dtypes[dtype].part;
        for (size_t at = 0; at + fd_dtype_size(part) <= size; at += fd_dtype_size(part)) {
            FD_PUSH(arena, elements, element_at(part, bytes + at));
        }
    }
    return elements;
}

const char *fd_elements_text(fd_arena *arena, fd_dtype dtype, const fd_elements *elements) {
    fd_text text = {.arena = arena};
    for (size_t i = 0; i < elements->count; i++) {
        const fd_element *element = &elements->items[i];
        fd_append(&text, "%s", i ? ", " : "");
        if (dtype == FD_BOOL) {
            fd_append(&text, "%s", element->integer ? "true" : "false");
        } else if (element->is_integer) {
            fd_append(&text, "%" PRId64, element->integer);
        } else {
            const bool single = fd_dtype_size(fd_dtypes[dtype].part) < sizeof(double);
            fd_append(&text, "%s", fd_number_text(arena, element->real, single));
        }
    }
    return elements->count == 1 ? fd_text_string(&text)
                                : fd_format(arena, "[%s]", fd_text_string(&text));
}

/* Wide enough that two 64-bit integers which differ do not round to one number. */
static long double wide(const fd_element *element) {
    return element->is_integer ? (long double)element->integer : element->real;
}

double fd_elements_error(const fd_elements values[2]) {
    if (values[0].count != values[1].count) {
        return NAN;
    }
    long double distance = 0;
    long double norm = 0;
    for (size_t i = 0; i < values[0].count; i++) {
        distance = hypotl(distance, wide(&values[0].items[i]) - wide(&values[1].items[i]));
        norm = hypotl(norm, wide(&values[0].items[i]));
    }
    const double error = norm > 0 ? (double)(distance / norm) : NAN;
    return isfinite(error) ? error : NAN;
}

const char *fd_provenance_name(fd_provenance role) {
    static const char *const names[] = {
        [FD_PROVENANCE_UNKNOWN] = "unknown", [FD_LOCAL] = "local", [FD_RECEIVED] = "received"};
    return names[role];
}

const char *fd_numbered_op_text(fd_arena *arena, const fd_numbered_op *op) {
    return fd_format(arena, "op %" PRId64 " (%s at %s:%" PRIu32 ")", op->counter, op->name,
                     *op->file ? fd_base_name(op->file) : "?", op->line);
}
