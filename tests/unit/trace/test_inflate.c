/* Our inflate against zlib's, on streams of every kind of block, whole and damaged. */
#include <string.h>
#include <zlib.h>

#include "support/check.h"
#include "trace/inflate.h"

enum { LONGEST = 70000, LONGEST_DAMAGED = 600 };

static uint8_t original[LONGEST];
static uint8_t packed[2 * LONGEST];

/* Skewed bytes give long codes, and the repeats have all lengths and distances. */
static void make_bytes(size_t size, uint64_t *chance) {
    const uint64_t repeats = next_random(chance) % 4;
    const bool is_skewed = next_random(chance) % 2;
    for (size_t at = 0; at < size;) {
        const uint64_t number = next_random(chance) | 1;
        if (at && next_random(chance) % 8 < repeats) {
            const size_t distance = 1 + (number >> 8) % (1 + (at - 1) % (2U << number / 2 % 16));
            for (size_t left = (number >> 32) % (2U << (number >> 48) % 9); left && at < size;
                 left--, at++) {
                original[at] = original[at - distance];
            }
        } else {
            original[at++] = is_skewed ? __builtin_clzll(number) * 8 + number / 2 % 8 : number >> 8;
        }
    }
}

static size_t pack(size_t size, uint64_t *chance) {
    z_stream stream = {
        .next_in = original, .avail_in = size, .next_out = packed, .avail_out = sizeof packed};
    const int level = (int)(next_random(chance) % 10);
    const int memory = 1 + (int)(next_random(chance) % 9);
    CHECK(deflateInit2(&stream, level, Z_DEFLATED, -MAX_WBITS, memory,
                       next_random(chance) % (Z_FIXED + 1)) == Z_OK);
    CHECK(deflate(&stream, Z_FINISH) == Z_STREAM_END && deflateEnd(&stream) == Z_OK);
    return stream.total_out;
}

/* In blocks of just the size that it may use, so that the sanitizer sees any other byte. */
static bool unpack(size_t packed_size, size_t size, const uint8_t *expected) {
    uint8_t *in = memcpy(malloc(packed_size + !packed_size), packed, packed_size);
    uint8_t *out = malloc(size + FD_INFLATE_SLACK);
    const bool is_sound = fd_inflate(in, packed_size, out, size);
    CHECK(!is_sound || !expected || !memcmp(out, expected, size));
    free(in);
    free(out);
    return is_sound;
}

static void it_undoes_deflate(void) {
    uint64_t chance = 1;
    for (size_t trial = 0; trial < 400; trial++) {
        const size_t size = trial < 100 ? trial : next_random(&chance) % (LONGEST >> trial % 5);
        make_bytes(size, &chance);
        const size_t packed_size = pack(size, &chance);
        CHECK(unpack(packed_size, size, original) && unpack(packed_size + 4, size, original));
        CHECK(!unpack(packed_size - 1, size, NULL) && !unpack(packed_size, size + 1, NULL));
        CHECK(!size || !unpack(packed_size, size - 1, NULL));
    }
}

static void it_reads_a_damaged_stream_if_zlib_does(void) {
    uint64_t chance = 2;
    size_t outcomes[2] = {0, 0};
    for (size_t trial = 0; trial < 300; trial++) {
        const size_t size = next_random(&chance) % LONGEST_DAMAGED;
        make_bytes(size, &chance);
        const size_t packed_size = pack(size, &chance);
        for (int round = 0; round < 40; round++) {
            const size_t bit = next_random(&chance) % (8 * packed_size);
            packed[bit / 8] ^= 1U << bit % 8;
            z_stream stream = {.next_in = packed,
                               .avail_in = packed_size,
                               .next_out = original,
                               .avail_out = size};
            CHECK(inflateInit2(&stream, -MAX_WBITS) == Z_OK);
            const bool is_sound = inflate(&stream, Z_FINISH) == Z_STREAM_END && !stream.avail_out;
            CHECK(inflateEnd(&stream) == Z_OK);
            const bool is_read = unpack(packed_size, size, is_sound ? original : NULL);
            CHECK(is_read || !is_sound);
            outcomes[is_read]++;
            packed[bit / 8] ^= (round % 8 != 7) << bit % 8;
        }
    }
    CHECK(outcomes[0] > 1000 && outcomes[1] > 1000);
}

int main(void) {
    RUN(it_undoes_deflate);
    RUN(it_reads_a_damaged_stream_if_zlib_does);
    return finish();
}
