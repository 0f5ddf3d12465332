/* Adds runs to a fingerprint's sums, a group of 16 numbers at a time. */
#ifndef FD_FINGERPRINT_VECTOR_SUMS_H
#define FD_FINGERPRINT_VECTOR_SUMS_H

#include "fingerprint/vector_blocks.h"
#include "fingerprint/vector_values.h"

/* Constants at every call of add_runs_as, except the dtype of the rarer ones. */
typedef struct variant {
    fd_pass pass;
    fd_dtype dtype;
    size_t size;
} variant;

FD_SPECIALISED void add_to_digest(level *open, const uint8_t *group, size_t place, size_t size) {
    if (size < 4) {
        UNROLLED for (size_t i = 0; i < FD_GROUP; i += WIDTH) {
            open->digest = add_products(open->digest, load_widened(group + i * size, size),
                                        &fd_tables.keys[place + i]);
        }
        return;
    }
    const size_t words = size / 4;
    UNROLLED for (size_t i = 0; i < FD_GROUP * words; i += WIDTH) {
        open->digest = add_products(open->digest, load_once(group + i * 4),
                                    &fd_tables.keys[place * words + i]);
    }
}

FD_SPECIALISED void add_to_statistics(accumulators *sums, const uint8_t *group, size_t place,
                                      variant kind) {
    UNROLLED for (size_t part = 0; part < PARTS; part++) {
        const size_t slot = place + part * WIDTH;
        const u32s sources = load(&fd_tables.sources[slot]);
        /* The shuffle is an XOR, so one vector's numbers all come from one vector. */
        const uint8_t *from = group + (fd_tables.sources[slot] & (FD_GROUP - WIDTH)) * kind.size;
        const f32s values = kind.size == 2 && kind.dtype == FD_BFLOAT16
                                ? load_bfloat16_permuted(from, sources)
                                : permute(load_values(from, kind.dtype, kind.size), sources);
        const f32s signs = (f32s)load(&fd_tables.signs[slot]);
        sums->open.sketch[part] = multiply_add(values, signs, sums->open.sketch[part]);
        sums->open.squares[part] = multiply_add(values, values, sums->open.squares[part]);
        sums->largest[part] = keep_largest(sums->largest[part], values);
    }
}

FD_SPECIALISED void add_to_extremes(accumulators *sums, const uint8_t *group, variant kind) {
    UNROLLED for (size_t part = 0; part < PARTS; part++) {
        const f32s values = load_values(group + part * WIDTH * kind.size, kind.dtype, kind.size);
        const i32s magnitudes = (i32s)values & INT32_MAX;
        const f32s finite = (f32s)(magnitudes & (magnitudes < (int32_t)INFINITY_BITS));
        const f64s low = half_as_doubles(finite, 0);
        const f64s high = half_as_doubles(finite, 1);
        sums->nans |= magnitudes > (int32_t)INFINITY_BITS;
        sums->infinities |= magnitudes == (int32_t)INFINITY_BITS;
        sums->wide_squares += low * low + high * high;
        sums->largest[part] = keep_largest(sums->largest[part], finite);
    }
}

FD_SPECIALISED void add_group(accumulators *sums, const uint8_t *group, size_t place,
                              variant kind) {
    if (kind.pass == FD_PASS_EXTREMES) {
        add_to_extremes(sums, group, kind);
        return;
    }
    add_to_digest(&sums->open, group, place, kind.size);
    if (kind.pass == FD_PASS_FULL) {
        add_to_statistics(sums, group, place, kind);
    }
}

FD_SPECIALISED void add_partial_group(accumulators *sums, const uint8_t *data, size_t place,
                                      size_t count, variant kind) {
    alignas(VECTOR_BYTES) uint8_t group[FD_GROUP * sizeof(uint64_t)];
    const size_t skipped = place % FD_GROUP;
    pad_group(group, FD_GROUP * kind.size, skipped * kind.size, data, count * kind.size);
    add_group(sums, group, place - skipped, kind);
}

/* Adds the numbers from `place` up to `end` of the open block. */
FD_SPECIALISED void add_span(accumulators *sums, const uint8_t *data, size_t place, size_t end,
                             bool is_stream, variant kind) {
    const size_t group_bytes = FD_GROUP * kind.size;
    if (__builtin_expect(place % FD_GROUP != 0, 0)) {
        const size_t room = FD_GROUP - place % FD_GROUP;
        const size_t count = end - place < room ? end - place : room;
        add_partial_group(sums, data, place, count, kind);
        data += count * kind.size;
        place += count;
    }
    for (; place + 2 * (size_t)FD_GROUP <= end; place += 2 * (size_t)FD_GROUP) {
        if (is_stream) {
            UNROLLED for (size_t line = 0; line < 2 * group_bytes; line += FD_CACHE_LINE) {
                prefetch(data, STREAM_AHEAD_BYTES + line);
            }
        }
        add_group(sums, data, place, kind);
        add_group(sums, data + group_bytes, place + FD_GROUP, kind);
        data += 2 * group_bytes;
    }
    if (place + FD_GROUP <= end) {
        add_group(sums, data, place, kind);
        data += group_bytes;
        place += FD_GROUP;
    }
    if (__builtin_expect(place < end, 0)) {
        add_partial_group(sums, data, place, end - place, kind);
    }
}

/* Adds the runs from `run` on that fit in the open block after `place`, and returns how many. They
 * must be whole groups that follow one another in logical index. Attention's views have many such
 * runs, so short that the general loop would cost more than their numbers do. */
FD_SPECIALISED size_t add_joined_runs(accumulators *sums, const fd_runs *runs, size_t run,
                                      size_t place, variant kind) {
    size_t next = run;
    for (; next < runs->count && place + runs->length <= FD_BLOCK; next++) {
        const uint8_t *data = runs->data + (ptrdiff_t)next * runs->stride;
        const size_t end = place + runs->length;
        do {
            add_group(sums, data, place, kind);
            data += FD_GROUP * kind.size;
            place += FD_GROUP;
        } while (place < end);
    }
    return next - run;
}

FD_SPECIALISED void add_runs_as(fd_sums *out, const fd_runs *given, variant kind) {
    const fd_runs runs = *given;
    const bool is_stream = should_prefetch(runs.length * kind.size, kind.pass);
    const bool are_joined =
        runs.index_stride == runs.length && (runs.index | runs.length) % FD_GROUP == 0;
    accumulators sums = {0};
    uint64_t block = runs.index / FD_BLOCK;
    open_block(&sums.open);
    for (size_t run = 0; run < runs.count; run++) {
        const uint8_t *data = runs.data + (ptrdiff_t)run * runs.stride;
        uint64_t index = runs.index + run * runs.index_stride;
        for (size_t left = runs.length; left > 0;) {
            if (index / FD_BLOCK != block) {
                close_block(&sums, block, out, kind.pass);
                open_block(&sums.open);
                block = index / FD_BLOCK;
            }
            const size_t place = index % FD_BLOCK;
            const size_t count = left < FD_BLOCK - place ? left : FD_BLOCK - place;
            add_span(&sums, data, place, place + count, is_stream, kind);
            data += count * kind.size;
            index += count;
            left -= count;
        }
        if (are_joined) {
            run += add_joined_runs(&sums, &runs, run + 1, index - block * FD_BLOCK, kind);
        }
    }
    close_block(&sums, block, out, kind.pass);
    hand_over(&sums, out, kind.pass);
}

/* One function for each variant, so that none pays for the registers and stack of another. */
#define DEFINE_VARIANT(name, pass, known_dtype, size)                                             \
    __attribute__((noinline)) static void name(fd_sums *out, const fd_runs *runs,                 \
                                               fd_dtype dtype) {                                  \
        const fd_dtype fixed = known_dtype;                                                       \
        add_runs_as(out, runs, (variant){pass, fixed != FD_DTYPE_UNKNOWN ? fixed : dtype, size}); \
    }

DEFINE_VARIANT(digest_1, FD_PASS_DIGEST, FD_DTYPE_UNKNOWN, 1)
DEFINE_VARIANT(digest_2, FD_PASS_DIGEST, FD_DTYPE_UNKNOWN, 2)
DEFINE_VARIANT(digest_4, FD_PASS_DIGEST, FD_DTYPE_UNKNOWN, 4)
DEFINE_VARIANT(digest_8, FD_PASS_DIGEST, FD_DTYPE_UNKNOWN, 8)
DEFINE_VARIANT(full_1, FD_PASS_FULL, FD_DTYPE_UNKNOWN, 1)
DEFINE_VARIANT(full_2, FD_PASS_FULL, FD_DTYPE_UNKNOWN, 2)
DEFINE_VARIANT(full_4, FD_PASS_FULL, FD_DTYPE_UNKNOWN, 4)
DEFINE_VARIANT(full_8, FD_PASS_FULL, FD_DTYPE_UNKNOWN, 8)
DEFINE_VARIANT(full_float32, FD_PASS_FULL, FD_FLOAT32, 4)
DEFINE_VARIANT(full_float16, FD_PASS_FULL, FD_FLOAT16, 2)
DEFINE_VARIANT(full_bfloat16, FD_PASS_FULL, FD_BFLOAT16, 2)
DEFINE_VARIANT(extremes_1, FD_PASS_EXTREMES, FD_DTYPE_UNKNOWN, 1)
DEFINE_VARIANT(extremes_2, FD_PASS_EXTREMES, FD_DTYPE_UNKNOWN, 2)
DEFINE_VARIANT(extremes_4, FD_PASS_EXTREMES, FD_DTYPE_UNKNOWN, 4)

static void add_runs(fd_sums *out, const fd_runs *runs, fd_dtype dtype, fd_pass pass) {
    typedef void adder(fd_sums *, const fd_runs *, fd_dtype);
    static adder *const by_size[][4] = {
        [FD_PASS_DIGEST] = {digest_1, digest_2, digest_4, digest_8},
        [FD_PASS_FULL] = {full_1, full_2, full_4, full_8},
        [FD_PASS_EXTREMES] = {extremes_1, extremes_2, extremes_4,
                              NULL}, /* beyond a float's range */
    };
    static adder *const full_by_dtype[FD_DTYPE_COUNT] = {
        [FD_FLOAT32] = full_float32, [FD_FLOAT16] = full_float16, [FD_BFLOAT16] = full_bfloat16};
    adder *add = pass == FD_PASS_FULL && full_by_dtype[dtype] != NULL
                     ? full_by_dtype[dtype]
                     : by_size[pass][__builtin_ctzl(fd_dtypes[dtype].size)];
    /* e8m0 has no zero to pad a group with. */
    if (add == NULL || (dtype == FD_FLOAT8_E8M0FNU && pass != FD_PASS_DIGEST)) {
        fd_portable_kernels.add_runs(out, runs, dtype, pass);
    } else {
        add(out, runs, dtype);
    }
}

#endif
