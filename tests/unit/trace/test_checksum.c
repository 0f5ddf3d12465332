/* The checksum is CRC-32, at any length and alignment. */
#include "support/check.h"
#include "trace/chunk.h"

static void it_equals_the_definition(void) {
    uint8_t bytes[1100];
    uint64_t chance = 1;
    for (size_t i = 0; i < sizeof bytes; i++) {
        bytes[i] = (uint8_t)next_random(&chance);
    }
    for (size_t start = 0; start < 17; start++) {
        uint32_t remainder = UINT32_MAX;
        for (size_t end = start; end < sizeof bytes; end++) {
            CHECK(fd_checksum(bytes + start, end - start) == ~remainder);
            remainder ^= bytes[end];
            for (int bit = 0; bit < 8; bit++) {
                remainder = remainder >> 1 ^ (remainder & 1 ? 0xedb88320U : 0);
            }
        }
    }
}

int main(void) {
    RUN(it_equals_the_definition);
    return finish();
}
