#include "base/utf16.h"

#include <stdbool.h>

enum { REPLACEMENT = 0xfffd, HIGH_HALF = 0xd800, LOW_HALF = 0xdc00, HALF_BITS = 10 };

static size_t encode(uint32_t character, char *out) {
    static const uint32_t leads[] = {0, 0, 0xc0, 0xe0, 0xf0};
    const size_t length = 1U + (character > 0x7f) + (character > 0x7ff) + (character > 0xffff);
    for (size_t i = length - 1; i > 0; i--) {
        out[i] = (char)(0x80 | (character & 0x3f));
        character >>= 6;
    }
    out[0] = (char)(leads[length] | character);
    return length;
}

size_t fd_flush_utf16(uint32_t *high, char *out) {
    const size_t length = *high ? encode(REPLACEMENT, out) : 0;
    *high = 0;
    return length;
}

size_t fd_encode_utf16_unit(uint32_t unit, uint32_t *high, char *out) {
    const bool is_low = unit >> HALF_BITS == LOW_HALF >> HALF_BITS;
    if (*high && is_low) {
        const uint32_t character = 0x10000 + ((*high - HIGH_HALF) << HALF_BITS) + unit - LOW_HALF;
        *high = 0;
        return encode(character, out);
    }
    const size_t used = fd_flush_utf16(high, out);
    if (unit >> HALF_BITS == HIGH_HALF >> HALF_BITS) {
        *high = unit;
        return used;
    }
    return used + encode(is_low || unit == 0 ? REPLACEMENT : unit, out + used);
}
