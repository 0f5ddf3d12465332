#include "confirm/permutation.h"

#include <stdlib.h>

#include "base/hash.h"

static uint64_t hash_at(const fd_tensor *tensor, uint64_t position) {
    const size_t width = fd_dtype_size(tensor->dtype);
    return fd_hash_bytes((const char *)tensor->data + position * width, width);
}

static int by_bytes(const void *a, const void *b, void *width) {
    return memcmp(a, b, *(const size_t *)width);
}

/* The elements of `tensor` that are not those of `other`, sorted. */
static const char *sorted_strays(fd_arena *arena, const fd_tensor *tensor, const fd_tensor *other,
                                 uint64_t elements, size_t *count) {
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

bool fd_is_permutation(fd_arena *arena, const fd_tensor *a, const fd_tensor *b, uint64_t elements) {
    /* A sum ignores order, and spares nearly all other pairs the sorting. */
    uint64_t balance = 0;
    for (uint64_t position = 0; position < elements; position++) {
        balance += hash_at(a, position) - hash_at(b, position);
    }
    if (balance) {
        return false;
    }
    size_t count = 0;
    const char *from_a = sorted_strays(arena, a, b, elements, &count);
    const char *from_b = sorted_strays(arena, b, a, elements, &count);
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

int fd_permuted_axis(fd_arena *arena, const fd_tensor *a, const fd_tensor *b, uint64_t elements) {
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
