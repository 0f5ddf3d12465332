/* The specification in plain C, one number at a time. The vector kernels are tested against it. */
#include <math.h>
#include <string.h>

#include "fingerprint/dtype.h"
#include "fingerprint/kernel.h"
#include "fingerprint/keys.h"

FD_SPECIALISED uint64_t keyed_sum(const uint8_t *data, size_t place, size_t count, size_t size) {
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t word = 0;
        memcpy(&word, data + i * size, size);
        sum += (uint64_t)word * fd_tables.keys[place + i];
    }
    return sum;
}

static uint64_t digest_in_block(const uint8_t *data, size_t place, size_t count, size_t size) {
    switch (size) {
    case 1:
        return keyed_sum(data, place, count, 1);
    case 2:
        return keyed_sum(data, place, count, 2);
    case 4:
        return keyed_sum(data, place, count, 4);
    default:
        return keyed_sum(data, 2 * place, 2 * count, 4);
    }
}

static void add_to_sketch(fd_sums *sums, double value, size_t place, uint64_t block_bits) {
    const size_t slot = place ^ fd_tables.sources[place - place % FD_GROUP] % FD_GROUP;
    const size_t lane = slot % FD_GROUP ^ fd_lane_shuffle(block_bits);
    const double block_sign = 1 - 2.0 * (fd_block_signs(block_bits) >> lane & 1);
    sums->sketch[lane] += value * fd_tables.signs[slot] * block_sign;
}

static void add_to_magnitudes(fd_sums *sums, double value) {
    if (!isfinite(value)) {
        sums->flags |= isnan(value) ? FD_HAS_NAN : FD_HAS_INF;
        return;
    }
    const float magnitude = (float)fabs(value);
    sums->squares += value * value;
    sums->max_abs = magnitude > sums->max_abs ? magnitude : sums->max_abs;
}

static void add_run(fd_sums *sums, const uint8_t *data, uint64_t index, size_t length,
                    fd_dtype dtype, fd_pass pass) {
    const size_t size = fd_dtypes[dtype].size;
    while (length > 0) {
        const uint64_t block_bits = fd_block_bits(index / FD_BLOCK);
        const size_t place = index % FD_BLOCK;
        const size_t count = length < FD_BLOCK - place ? length : FD_BLOCK - place;
        if (pass != FD_PASS_EXTREMES) {
            sums->digest +=
                digest_in_block(data, place, count, size) * fd_block_multiplier(block_bits);
        }
        for (size_t i = 0; pass != FD_PASS_DIGEST && i < count; i++) {
            const double value = fd_dtype_value(dtype, data + i * size);
            add_to_magnitudes(sums, value);
            if (pass == FD_PASS_FULL) {
                add_to_sketch(sums, value, place + i, block_bits);
            }
        }
        data += count * size;
        index += count;
        length -= count;
    }
}

static void add_runs(fd_sums *sums, const fd_runs *runs, fd_dtype dtype, fd_pass pass) {
    for (size_t run = 0; run < runs->count; run++) {
        add_run(sums, runs->data + (ptrdiff_t)run * runs->stride,
                runs->index + run * runs->index_stride, runs->length, dtype, pass);
    }
}

FD_SPECIALISED void transpose_sized(uint8_t *to, fd_matrix from, size_t size) {
    for (size_t row = 0; row < from.rows; row++) {
        const uint8_t *source = from.data + (ptrdiff_t)row * from.stride;
        for (size_t column = 0; column < from.columns; column++) {
            memcpy(to + (column * from.rows + row) * size, source + column * size, size);
        }
    }
}

static void transpose(uint8_t *to, const fd_matrix *from, size_t size) {
    switch (size) {
    case 1:
        transpose_sized(to, *from, 1);
        break;
    case 2:
        transpose_sized(to, *from, 2);
        break;
    case 4:
        transpose_sized(to, *from, 4);
        break;
    default:
        transpose_sized(to, *from, 8);
    }
}

const fd_kernels fd_portable_kernels = {"portable", add_runs, transpose, NULL, NULL};
