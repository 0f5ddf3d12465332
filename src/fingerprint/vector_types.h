/* The vector kernels are written once, in the compiler's generic vectors. An instruction set's
 * file defines VECTOR_BYTES, includes this header, supplies the operations declared here, and then
 * includes vector_sums.h, vector_columns.h, vector_lanes.h and vector_transpose.h. */
#ifndef FD_FINGERPRINT_VECTOR_TYPES_H
#define FD_FINGERPRINT_VECTOR_TYPES_H

#include <string.h>

#include "fingerprint/kernel.h"
#include "fingerprint/keys.h"

typedef uint32_t u32s __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t i32s __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t u64s __attribute__((vector_size(VECTOR_BYTES)));
typedef float f32s __attribute__((vector_size(VECTOR_BYTES)));
typedef double f64s __attribute__((vector_size(VECTOR_BYTES)));

enum {
    WIDTH = VECTOR_BYTES / 4,
    PARTS = FD_GROUP / WIDTH, /* vectors in a group */
    CELL_BYTES = 16,          /* most shuffles work within cells of this size */
    CELLS = VECTOR_BYTES / CELL_BYTES,
    /* The CPU's own prefetcher stops at each page, so long runs ask for memory two pages early. */
    STREAM_AHEAD_BYTES = 8192,
    SHORTEST_STREAM_BYTES = 256 * 1024
};

static const uint32_t SIGN_BIT = 0x80000000U;

FD_SPECIALISED u32s load(const void *from) {
    u32s words;
    memcpy(&words, from, sizeof words);
    return words;
}

/* Compilers like to load a vector again for each use, but loads are what these loops run out of. */
FD_SPECIALISED u32s load_once(const void *from) {
    u32s words = load(from);
#if defined(__x86_64__)
    __asm__("" : "+v"(words));
#endif
    return words;
}

FD_SPECIALISED void store(void *to, u32s words) { memcpy(to, &words, sizeof words); }

/* To the second-level cache. The address may be outside the tensor, which a prefetch allows and
 * pointer arithmetic does not. */
FD_SPECIALISED void prefetch(const uint8_t *base, size_t bytes_ahead) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch((const void *)((uintptr_t)base + bytes_ahead), 0, 2);
}

/* A digest alone keeps up with memory unaided, and is slower with prefetches. */
FD_SPECIALISED bool should_prefetch(size_t run_bytes, fd_pass pass) {
    return pass != FD_PASS_DIGEST && run_bytes >= SHORTEST_STREAM_BYTES;
}

/* Puts `count` bytes at `offset` in a zeroed group of `group_bytes`, reading nothing else. */
FD_SPECIALISED void pad_group(uint8_t *group, size_t group_bytes, size_t offset,
                              const uint8_t *from, size_t count);
/* WIDTH integers of `size` 1 or 2, zero-extended. */
FD_SPECIALISED u32s load_widened(const uint8_t *from, size_t size);
FD_SPECIALISED f32s load_float16(const uint8_t *from);
/* Lane i takes lane sources[i] % WIDTH. */
FD_SPECIALISED f32s permute(f32s values, u32s sources);
/* As above, for sources whose two halves are equal. */
FD_SPECIALISED f32s load_bfloat16_permuted(const uint8_t *from, u32s sources);
/* Adds each word times its key to some lane of `sums`. */
FD_SPECIALISED u64s add_products(u64s sums, u32s words, const uint32_t *keys);
/* Words 1, 3, 5 and so on, in the low halves of the 64-bit lanes. */
FD_SPECIALISED u64s load_odd_words(const uint32_t *from);
/* Multiplies the low halves of the 64-bit lanes. */
FD_SPECIALISED u64s multiply_low(u64s a, u64s b);
FD_SPECIALISED f32s multiply_add(f32s a, f32s b, f32s addend);
/* max(largest, |values|); anything where there is a NaN. */
FD_SPECIALISED f32s keep_largest(f32s largest, f32s values);
FD_SPECIALISED float largest_lane(f32s values);
FD_SPECIALISED uint64_t sum_of_integers(u64s values);
FD_SPECIALISED double sum_of_doubles(f64s values);
FD_SPECIALISED f64s half_as_doubles(f32s values, int half);
/* In each cell, interleaves the elements of `size` bytes from one half of a and of b. */
FD_SPECIALISED u32s interleave(u32s a, u32s b, size_t size, int half);
/* Transposes a square of CELLS by CELLS cells. */
FD_SPECIALISED void transpose_cells(u32s *rows);

#endif
