#include "fingerprint/pack.h"

FD_SPECIALISED void copy_runs(uint8_t *to, const uint8_t *from, fd_axis outer, size_t run_bytes) {
#pragma GCC unroll 2
    for (size_t run = 0; run < outer.length; run++) {
        fd_copy_short(to + run * run_bytes, from + (ptrdiff_t)run * outer.stride, run_bytes);
    }
}

FD_SPECIALISED void repeat_number(uint8_t *to, const uint8_t *from, size_t count, size_t size) {
    typedef uint64_t pair __attribute__((vector_size(16)));
    uint64_t number = 0;
    memcpy(&number, from, size);
    const uint64_t repeated = number * (UINT64_MAX / (UINT64_MAX >> (64 - 8 * size)));
    const pair pattern = {repeated, repeated};
    for (size_t done = 0; done < count * size; done += FD_PACK_SLACK) {
        UNROLLED for (size_t i = 0; i < FD_PACK_SLACK; i += sizeof pattern) {
            memcpy(to + done + i, &pattern, sizeof pattern);
        }
    }
}

FD_SPECIALISED void gather_numbers(uint8_t *to, const uint8_t *from, fd_axis along, size_t size) {
#pragma GCC unroll 4
    for (size_t i = 0; i < along.length; i++) {
        memcpy(to + i * size, from + (ptrdiff_t)i * along.stride, size);
    }
}

FD_SPECIALISED void gather_runs(uint8_t *to, const uint8_t *from, fd_axis inner, fd_axis outer,
                                size_t size) {
    const size_t run_bytes = inner.length * size;
    for (size_t run = 0; run < outer.length; run++) {
        const uint8_t *first = from + (ptrdiff_t)run * outer.stride;
        if (inner.stride == 0) {
            repeat_number(to + run * run_bytes, first, inner.length, size);
        } else {
            gather_numbers(to + run * run_bytes, first, inner, size);
        }
    }
}

static void pack_dense(uint8_t *to, const uint8_t *from, const fd_axis *outer, size_t run_bytes) {
    /* Small attention heads and their halves have these sizes. Constants need no inner loop. */
    if (run_bytes == 8) {
        copy_runs(to, from, *outer, 8);
    } else if (run_bytes == 16) {
        copy_runs(to, from, *outer, 16);
    } else if (run_bytes == 32) {
        copy_runs(to, from, *outer, 32);
    } else {
        copy_runs(to, from, *outer, run_bytes);
    }
}

void fd_pack(uint8_t *to, const uint8_t *from, const fd_axis *inner, const fd_axis *outer,
             size_t size) {
    if (inner->stride == (ptrdiff_t)size) {
        pack_dense(to, from, outer, inner->length * size);
    } else if (size == 1) {
        gather_runs(to, from, *inner, *outer, 1);
    } else if (size == 2) {
        gather_runs(to, from, *inner, *outer, 2);
    } else if (size == 4) {
        gather_runs(to, from, *inner, *outer, 4);
    } else {
        gather_runs(to, from, *inner, *outer, 8);
    }
}
