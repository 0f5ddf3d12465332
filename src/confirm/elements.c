/* One pass over two tensors measures their errors and notes where they differ. The shape of a
 * difference often names its cause, so it also looks for a single flipped bit, and for the same
 * elements in another order. */
#include "confirm/elements.h"
#include "base/hash.h"
#include "fingerprint/dtype.h"
#include "trace/describe.h"
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static uint64_t hash_at(const fd_tensor *tensor, uint64_t position) {
    const size_t width = fd_dtype_size(tensor->dtype);
    return fd_hash_bytes((const char *)tensor->data + position * width, width);
}

static int by_bytes(const void *a, const void *b, void *width) {
    return memcmp(a, b, *(const size_t *)width);
}

/* The elements of `tensor` that are not those of `other`, sorted. */
static const char *sorted_differing(fd_arena *arena, const fd_tensor *tensor,
                                    const fd_tensor *other, uint64_t elements, size_t *count) {
    size_t width = fd_dtype_size(tensor->dtype);
    char *strays = fd_allocate(arena, elements, width);
    *count = 0;
    for (size_t at = 0; at < elements * width; at += width) {
        if (memcmp((const char *)tensor->data + at, (const char *)other->data + at, width) != 0) {
            memcpy(strays + (*count)++ * width, (const char *)tensor->data + at, width);
        }
    }
    qsort_r(strays, *count, width, by_bytes, &width);
    return strays;
}

/* Whether two tensors of one dtype and shape hold the same elements in another order. */
static bool is_permutation(fd_arena *arena, const fd_tensor *a, const fd_tensor *b,
                           uint64_t elements) {
    /* A sum ignores order, and spares nearly all other pairs the sorting. */
    uint64_t balance = 0;
    for (uint64_t position = 0; position < elements; position++) {
        balance += hash_at(a, position) - hash_at(b, position);
    }
    if (balance) {
        return false;
    }
    size_t count = 0;
    const char *from_a = sorted_differing(arena, a, b, elements, &count);
    const char *from_b = sorted_differing(arena, b, a, elements, &count);
    return memcmp(from_a, from_b, count * fd_dtype_size(a->dtype)) == 0;
}

static uint64_t sum_of_slices(fd_arena *arena, const fd_tensor *tensor, uint64_t elements,
                              uint64_t length, uint64_t stride) {
    uint64_t *slices = FD_NEW(arena, uint64_t, length);
    for (uint64_t position = 0; position < elements; position++) {
        uint64_t *slice = &slices[position / stride % length];
        *slice = fd_mix(*slice, hash_at(tensor, position));
    }
    uint64_t sum = 0;
    for (uint64_t index = 0; index < length; index++) {
        sum += slices[index];
    }
    return sum;
}

/* The first dimension along which whole slices of several elements were reordered, or -1. It goes
 * by the slices' 64-bit hashes. */
static int permuted_axis(fd_arena *arena, const fd_tensor *a, const fd_tensor *b,
                         uint64_t elements) {
    uint64_t stride = elements;
    for (int dim = 0; dim < a->ndim; dim++) {
        const uint64_t length = (uint64_t)a->shape[dim];
        stride /= length;
        if (length > 1 && length < elements &&
            sum_of_slices(arena, a, elements, length, stride) ==
                sum_of_slices(arena, b, elements, length, stride)) {
            return dim;
        }
    }
    return -1;
}

/* An element as its real and imaginary halves. */
typedef struct number {
    double values[2];
    uint64_t codes[2];
} number;

typedef struct tally {
    const fd_tensor *tensors[2];
    fd_discrepancy found;
    uint8_t *touched[FD_MAX_DIMS]; /* a flag for each index */
    uint64_t flipped[2];           /* every bit that differs somewhere */
    double squared_norm;
    double squared_error;
} tally;

static bool is_complex(fd_dtype dtype) { return fd_dtypes[dtype].part != dtype; }

static unsigned half_bits(fd_dtype dtype) {
    return 8 * (unsigned)fd_dtype_size(fd_dtypes[dtype].part);
}

static number number_at(const fd_tensor *tensor, uint64_t position) {
    const size_t half = half_bits(tensor->dtype) / 8;
    const char *bytes = (const char *)tensor->data + position * fd_dtype_size(tensor->dtype);
    number read = {0};
    for (size_t i = 0; i < 1U + is_complex(tensor->dtype); i++) {
        read.values[i] = fd_dtype_value(tensor->dtype, bytes + i * half);
        memcpy(&read.codes[i], bytes + i * half, half);
    }
    return read;
}

static bool is_finite(const number *value) {
    return isfinite(value->values[0]) && isfinite(value->values[1]);
}

static bool is_signed_integer(fd_dtype dtype) { return dtype >= FD_INT8 && dtype <= FD_INT64; }

/* A code's place among its dtype's values in rising order. Both zeros have the same. */
static uint64_t ordinal(fd_dtype dtype, uint64_t code) {
    const uint64_t sign = (uint64_t)1 << (half_bits(dtype) - 1);
    if (fd_dtype_is_float(dtype) && dtype != FD_FLOAT8_E8M0FNU) {
        return code & sign ? sign - (code ^ sign) : sign + code;
    }
    return is_signed_integer(dtype) ? code ^ sign : code;
}

static uint64_t steps_between(fd_dtype dtype, const number *a, const number *b) {
    uint64_t most = 0;
    for (int half = 0; half < 2; half++) {
        const uint64_t from = ordinal(dtype, a->codes[half]);
        const uint64_t to = ordinal(dtype, b->codes[half]);
        const uint64_t steps = from < to ? to - from : from - to;
        most = steps > most ? steps : most;
    }
    return most;
}

static bool are_equal(bool same_dtype, const number *a, const number *b) {
    bool equal = true;
    for (int half = 0; half < 2; half++) {
        equal &= same_dtype ? a->codes[half] == b->codes[half]
                            : a->values[half] == b->values[half] ||
                                  (isnan(a->values[half]) && isnan(b->values[half]));
    }
    return equal;
}

void fd_element_index(const fd_tensor *tensor, uint64_t position, int64_t index[FD_MAX_DIMS]) {
    for (int dim = tensor->ndim; dim-- > 0;) {
        index[dim] = (int64_t)(position % (uint64_t)tensor->shape[dim]);
        position /= (uint64_t)tensor->shape[dim];
    }
}

static void measure(tally *sums, uint64_t position, const number *a, const number *b) {
    fd_discrepancy *found = &sums->found;
    const fd_dtype dtype = sums->tensors[0]->dtype;
    const uint64_t steps = found->same_dtype ? steps_between(dtype, a, b) : 0;
    /* A double cannot tell large integers apart. */
    const double error = found->same_dtype && !fd_dtype_is_float(dtype)
                             ? (double)steps
                             : hypot(a->values[0] - b->values[0], a->values[1] - b->values[1]);
    const double size = hypot(a->values[0], a->values[1]);
    found->signed_zeros += error == 0;
    if (isnan(found->absolute) || error > found->absolute) {
        found->absolute = error;
        found->worst = position;
    }
    found->relative = size > 0 ? fmax(found->relative, error / size) : found->relative;
    found->has_ulps = found->same_dtype && fd_dtype_is_float(dtype);
    found->ulps = found->has_ulps && steps > found->ulps ? steps : found->ulps;
    sums->squared_error += error * error;
}

static void add_difference(tally *sums, uint64_t position, const number *a, const number *b) {
    fd_discrepancy *found = &sums->found;
    if (found->differing < FD_MOST_SAMPLES) {
        found->samples[found->differing] = position;
    }
    found->differing++;
    int64_t index[FD_MAX_DIMS];
    fd_element_index(sums->tensors[0], position, index);
    for (int dim = 0; dim < sums->tensors[0]->ndim; dim++) {
        sums->touched[dim][index[dim]] = 1;
    }
    sums->flipped[0] |= a->codes[0] ^ b->codes[0];
    sums->flipped[1] |= a->codes[1] ^ b->codes[1];
    if (is_finite(a) && is_finite(b)) {
        measure(sums, position, a, b);
    } else {
        found->not_finite++;
    }
}

static fd_differing_axis axis_of(const uint8_t *touched, int64_t length) {
    fd_differing_axis axis = {0};
    for (int64_t index = 0; index < length; index++) {
        if (touched[index]) {
            if (axis.count < FD_MOST_INDICES) {
                axis.first[axis.count] = index;
            }
            axis.count++;
            axis.last = index;
        }
    }
    return axis;
}

static int only_bit(const tally *sums) {
    const uint64_t *flipped = sums->flipped;
    if (__builtin_popcountll(flipped[0]) + __builtin_popcountll(flipped[1]) != 1) {
        return -1;
    }
    return flipped[0] ? __builtin_ctzll(flipped[0])
                      : __builtin_ctzll(flipped[1]) + (int)half_bits(sums->tensors[0]->dtype);
}

static void walk(fd_arena *arena, tally *sums) {
    const fd_tensor *a = sums->tensors[0];
    fd_discrepancy *found = &sums->found;
    for (int dim = 0; dim < a->ndim; dim++) {
        sums->touched[dim] = FD_NEW(arena, uint8_t, (size_t)a->shape[dim]);
    }
    for (uint64_t position = 0; position < found->elements; position++) {
        const number pair[] = {number_at(a, position), number_at(sums->tensors[1], position)};
        if (is_finite(&pair[0]) && is_finite(&pair[1])) {
            sums->squared_norm +=
                pair[0].values[0] * pair[0].values[0] + pair[0].values[1] * pair[0].values[1];
        }
        if (!are_equal(found->same_dtype, &pair[0], &pair[1])) {
            add_difference(sums, position, &pair[0], &pair[1]);
        }
    }
    for (int dim = 0; dim < a->ndim; dim++) {
        found->axes[dim] = axis_of(sums->touched[dim], a->shape[dim]);
    }
    if (!isnan(found->absolute) && sums->squared_norm > 0 && isfinite(sums->squared_norm)) {
        found->relative_l2 = sqrt(sums->squared_error / sums->squared_norm);
    }
}

fd_discrepancy fd_compare_elements(fd_arena *arena, const fd_tensor *a, const fd_tensor *b) {
    tally sums = {.tensors = {a, b},
                  .found = {.same_shape = a->ndim == b->ndim,
                            .same_dtype = a->dtype == b->dtype,
                            .elements = 1,
                            .axes = FD_NEW(arena, fd_differing_axis, (size_t)a->ndim),
                            .absolute = NAN,
                            .relative = NAN,
                            .relative_l2 = NAN,
                            .only_bit = -1,
                            .permuted_axis = -1}};
    fd_discrepancy *found = &sums.found;
    for (int dim = 0; dim < a->ndim; dim++) {
        found->same_shape = found->same_shape && a->shape[dim] == b->shape[dim];
        found->elements *= (uint64_t)a->shape[dim];
    }
    if (!found->same_shape || !found->elements ||
        (found->same_dtype &&
         !memcmp(a->data, b->data, found->elements * fd_dtype_size(a->dtype)))) {
        return *found;
    }
    walk(arena, &sums);
    if (found->same_dtype) {
        found->only_bit = only_bit(&sums);
        found->is_permutation = is_permutation(arena, a, b, found->elements);
    }
    if (found->is_permutation) {
        found->permuted_axis = permuted_axis(arena, a, b, found->elements);
    }
    return *found;
}

const char *fd_element_text(fd_arena *arena, const fd_tensor *tensor, uint64_t position) {
    const fd_dtype dtype = tensor->dtype;
    const number value = number_at(tensor, position);
    if (dtype == FD_BOOL) {
        return value.codes[0] ? "True" : "False";
    }
    if (!fd_dtype_is_float(dtype)) {
        const bool is_negative = value.values[0] < 0;
        const uint64_t size =
            is_negative ? steps_between(dtype, &value, &(number){0}) : value.codes[0];
        return fd_format(arena, "%s%" PRIu64, is_negative ? "-" : "", size);
    }
    const bool is_single = half_bits(dtype) <= 32;
    const char *real = fd_number_text(arena, value.values[0], is_single);
    return is_complex(dtype)
               ? fd_format(arena, "%s%s%sj", real, signbit(value.values[1]) ? "" : "+",
                           fd_number_text(arena, value.values[1], is_single))
               : real;
}

const char *fd_bit_field(fd_dtype dtype, int bit) {
    if (!fd_dtype_is_float(dtype)) {
        return "";
    }
    bit %= (int)half_bits(dtype);
    if (bit < -ilogb(fd_dtype_epsilon(dtype))) {
        return "mantissa";
    }
    return bit + 1 == (int)half_bits(dtype) && dtype != FD_FLOAT8_E8M0FNU ? "sign" : "exponent";
}
