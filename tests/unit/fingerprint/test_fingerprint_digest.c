/* The digest is fixed for ever, and sees the changes that an XOR or a norm misses. */
#include "fingerprint/keys.h"
#include "support/fingerprint_support.h"

/* These also stand in docs/internals/fingerprint.md. Byte i of the data is i % 251. */
static void test_published_vectors(void) {
    static const struct {
        fd_dtype dtype;
        size_t count;
        uint64_t digest;
    } vectors[] = {
        {FD_FLOAT32, 1, 0x1090e93c9ef13300U},    {FD_FLOAT32, 3000, 0x51acb1bc74de9e36U},
        {FD_UINT8, 3000, 0x8be69c231100e372U},   {FD_BFLOAT16, 3000, 0x3a5dd143b48c1f84U},
        {FD_FLOAT64, 3000, 0x5536ea4f2634d9b6U}, {FD_COMPLEX64, 3000, 0x407467817c68efcaU},
    };
    static uint8_t data[3000 * 16];
    for (size_t i = 0; i < sizeof data; i++) {
        data[i] = (uint8_t)(i % 251);
    }
    for (size_t i = 0; i < COUNT_OF(vectors); i++) {
        CHECK(digest_of(data, vectors[i].dtype, vectors[i].count) == vectors[i].digest);
        CHECK(of_array(data, vectors[i].dtype, vectors[i].count).digest == vectors[i].digest);
    }
    static const float sketch[] = {-2592, -984,  3265,  -2701, 1471, -874,  1152, -1094,
                                   -694,  -1504, -3734, 225,   807,  -1522, -562, 653};
    const fd_fingerprint result = of_array(data, FD_UINT8, 3000);
    for (int lane = 0; lane < FD_SKETCH_LANES; lane++) {
        CHECK(result.sketch[lane] == sketch[lane]);
    }
}

/* Otherwise swapping two elements of one block could go unseen. */
static void test_keys_are_odd_and_distinct(void) {
    for (int i = 0; i < FD_KEYS; i++) {
        CHECK(fd_tables.keys[i] % 2 == 1);
        for (int j = 0; j < i; j++) {
            CHECK(fd_tables.keys[i] != fd_tables.keys[j]);
        }
    }
}

static void test_any_flipped_bit_shows(void) {
    for (fd_dtype dtype = FD_FLOAT32; dtype < FD_DTYPE_COUNT; dtype++) {
        for (size_t count = 19; count < 2000; count += 1100) {
            const size_t bits = count * fd_dtype_size(dtype) * 8;
            uint8_t *data = random_finite(bits / 8, dtype);
            const uint64_t original = digest_of(data, dtype, count);
            for (size_t bit = 0; bit < bits; bit += count == 19 ? 1 : 1 + random_below(bits / 50)) {
                data[bit / 8] ^= 1U << bit % 8;
                CHECK(digest_of(data, dtype, count) != original);
                data[bit / 8] ^= 1U << bit % 8;
            }
            free(data);
        }
    }
}

static void test_swapped_rows_show(void) {
    enum { ROWS = 6 };
    static const size_t widths[] = {1, 2, 16, 100, 512, 1024, 2048};
    for (size_t w = 0; w < COUNT_OF(widths); w++) {
        const size_t width = widths[w];
        float *values = random_floats(ROWS * width);
        uint64_t seen[ROWS];
        for (size_t row = 0; row < ROWS; row++) {
            for (size_t i = 0; i < width; i++) {
                const float first = values[i];
                values[i] = values[row * width + i];
                values[row * width + i] = first;
            }
            seen[row] = digest_of(values, FD_FLOAT32, ROWS * width);
            for (size_t earlier = 0; earlier < row; earlier++) {
                CHECK(seen[earlier] != seen[row]);
            }
        }
        free(values);
    }
}

static void test_paired_sign_flips_show(void) {
    static const fd_dtype dtypes[] = {FD_FLOAT8_E5M2, FD_BFLOAT16, FD_FLOAT32, FD_FLOAT64};
    enum { COUNT = 2100 };
    for (size_t d = 0; d < COUNT_OF(dtypes); d++) {
        const size_t size = fd_dtype_size(dtypes[d]);
        uint8_t *data = random_finite(COUNT * size, dtypes[d]);
        for (int trial = 0; trial < 120; trial++) {
            const uint64_t before = digest_of(data, dtypes[d], COUNT);
            const size_t first = random_below(COUNT / 2);
            const size_t second = first + ((size_t)1 << trial % 11);
            data[first * size + size - 1] ^= 0x80;
            data[second * size + size - 1] ^= 0x80;
            CHECK(digest_of(data, dtypes[d], COUNT) != before);
        }
        free(data);
    }
}

static void test_constant_tensors_differ(void) {
    static const double constants[] = {0, -0.0, 1, -1, 2, 0.5, 1e-30};
    static const fd_dtype dtypes[] = {FD_FLOAT32, FD_FLOAT64};
    for (int64_t count = 1; count <= 8192; count *= 2) {
        for (size_t d = 0; d < COUNT_OF(dtypes); d++) {
            uint64_t seen[COUNT_OF(constants)];
            for (size_t i = 0; i < COUNT_OF(constants); i++) {
                const float narrow = (float)constants[i];
                const void *data = dtypes[d] == FD_FLOAT32 ? (const void *)&narrow : &constants[i];
                const fd_tensor tensor = {data, dtypes[d], 1, &count, DIMS(0), NULL, NULL};
                seen[i] = fingerprint_of(tensor, FD_DIGEST_ONLY).digest;
                for (size_t earlier = 0; earlier < i; earlier++) {
                    CHECK(seen[earlier] != seen[i]);
                }
            }
            CHECK(seen[0] == 0);
        }
    }
}

/* Some paths sum pieces of the keys in 32 bits, and these words push each such sum furthest. */
static void test_extreme_words_do_not_overflow(void) {
    uint16_t words[FD_BLOCK];
    for (int bit = 0; bit <= 32; bit++) {
        for (int flip = 0; flip < 2; flip++) {
            uint64_t sum = 0;
            for (int i = 0; i < FD_BLOCK; i++) {
                words[i] = ((uint64_t)fd_tables.keys[i] >> bit & 1) == (uint64_t)flip ? 0xffff : 0;
                sum += (uint64_t)words[i] * fd_tables.keys[i];
            }
            CHECK(digest_of(words, FD_UINT16, FD_BLOCK) == sum * (fd_block_bits(0) | 1));
        }
    }
}

int main(void) {
    RUN_ON_EVERY_PATH(test_published_vectors);
    RUN(test_keys_are_odd_and_distinct);
    RUN_ON_EVERY_PATH(test_any_flipped_bit_shows);
    RUN_ON_EVERY_PATH(test_swapped_rows_show);
    RUN_ON_EVERY_PATH(test_paired_sign_flips_show);
    RUN_ON_EVERY_PATH(test_constant_tensors_differ);
    RUN_ON_EVERY_PATH(test_extreme_words_do_not_overflow);
    return finish();
}
