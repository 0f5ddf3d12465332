/* zlib must be able to stop and go on at any byte, and its inflate took a sixth of a comparison.
 * With all input and output at hand, bits can be fetched eight bytes at a time, and matches copied
 * sixteen at a time. A table decodes the short codes, and the rare long ones are read bit by bit.
 */
#include "trace/inflate.h"

#include <string.h>

enum {
    TABLE_BITS = 10,
    LONGEST_CODE = 15,
    END_OF_BLOCK = 256,
    LITERAL_SYMBOLS = 288,
    DISTANCE_SYMBOLS = 32,
    LENGTH_SYMBOLS = 19,
    COPY_BYTES = FD_INFLATE_SLACK / 2
};

/* Past the end it gives zeros. */
typedef struct bit_reader {
    const uint8_t *bytes;
    size_t size;
    size_t next;
    uint64_t bits;
    unsigned count;
} bit_reader;

/* Leaves at least 56 bits, which is enough for a whole match. */
static inline void refill(bit_reader *in) {
    uint64_t word = 0;
    if (__builtin_expect(in->next + sizeof word <= in->size, 1)) {
        memcpy(&word, in->bytes + in->next, sizeof word);
    } else {
        for (size_t at = in->size; at > in->next; at--) {
            word = word << 8 | in->bytes[at - 1];
        }
    }
    in->bits |= word << in->count;
    in->next += (63 - in->count) / 8;
    in->count |= 56;
}

static inline unsigned take_bits(bit_reader *in, unsigned count) {
    const unsigned value = (unsigned)in->bits & ((1U << count) - 1);
    in->bits >>= count;
    in->count -= count;
    return value;
}

static bool has_overrun(const bit_reader *in) { return in->next - in->count / 8 > in->size; }

typedef enum symbol_kind { INVALID, LITERAL, MATCH, END } symbol_kind;

/* What a code stands for: `base` plus a number in the `extra` bits after it. */
typedef struct symbol {
    uint16_t base;
    uint8_t length; /* of the code; 0 where the table has no room for it */
    uint8_t extra : 4;
    uint8_t kind : 4;
} symbol;

static symbol plain_symbol(unsigned number) { return (symbol){.base = number, .kind = LITERAL}; }

static symbol literal_or_length(unsigned number) {
    if (number <= END_OF_BLOCK) {
        return number < END_OF_BLOCK ? plain_symbol(number) : (symbol){.kind = END};
    }
    const unsigned n = number - END_OF_BLOCK - 1;
    if (n >= 28) {
        return (symbol){.base = 258, .kind = n == 28 ? MATCH : INVALID};
    }
    const unsigned extra = n < 4 ? 0 : n / 4 - 1;
    return (symbol){.base = 3 + (n < 4 ? n : (4 + n % 4) << extra), .extra = extra, .kind = MATCH};
}

static symbol distance_symbol(unsigned n) {
    const unsigned extra = n < 2 ? 0 : n / 2 - 1;
    return (symbol){.base = 1 + (n < 2 ? n : (2 + n % 2) << extra),
                    .extra = extra,
                    .kind = n < 30 ? MATCH : INVALID};
}

typedef struct huffman_code {
    symbol table[1 << TABLE_BITS]; /* by the next bits */
    symbol in_order[LITERAL_SYMBOLS];
    uint16_t counts[LONGEST_CODE + 1]; /* by length */
} huffman_code;

/* Codes are stored with their highest bit first. This counts such a reversed number up. */
static unsigned next_reversed(unsigned bits, unsigned length) {
    unsigned bit = 1U << (length - 1);
    for (; bits & bit; bit >>= 1) {
        bits ^= bit;
    }
    return bits | bit;
}

/* False if there are more codes than their lengths allow. */
static bool build_code(huffman_code *code, const uint8_t *lengths, unsigned count,
                       symbol (*meaning)(unsigned number)) {
    memset(code->counts, 0, sizeof code->counts);
    for (unsigned i = 0; i < count; i++) {
        code->counts[lengths[i]]++;
    }
    unsigned places[LONGEST_CODE + 2] = {0};
    int left = 1;
    for (unsigned length = 1; length <= LONGEST_CODE; length++) {
        places[length + 1] = places[length] + code->counts[length];
        left = 2 * left - code->counts[length];
    }
    if (left < 0) {
        return false;
    }
    for (unsigned i = 0; i < count; i++) {
        if (lengths[i]) {
            symbol *own = &code->in_order[places[lengths[i]]++];
            *own = meaning(i);
            own->length = lengths[i];
        }
    }
    /* The table for one more bit is the last one twice over, with the codes of that length. */
    code->table[0] = (symbol){0};
    for (unsigned length = 1, bits = 0, next = 0; length <= TABLE_BITS; length++) {
        const size_t half = (size_t)1 << (length - 1);
        memcpy(code->table + half, code->table, half * sizeof(symbol));
        for (; next < places[length]; next++) {
            code->table[bits] = code->in_order[next];
            bits = next_reversed(bits, length);
        }
    }
    return true;
}

/* The codes of one length are consecutive numbers. */
static symbol find_long_code(const huffman_code *code, uint64_t bits) {
    for (unsigned length = 1, rank = 0, first = 0; length <= LONGEST_CODE; length++, bits >>= 1) {
        rank = 2 * rank + (bits & 1);
        if (rank < code->counts[length]) {
            return code->in_order[first + rank];
        }
        rank -= code->counts[length];
        first += code->counts[length];
    }
    return (symbol){.kind = INVALID};
}

static inline symbol take_symbol(bit_reader *in, const huffman_code *code) {
    symbol found = code->table[in->bits % (1 << TABLE_BITS)];
    if (__builtin_expect(!found.length, 0)) {
        found = find_long_code(code, in->bits);
    }
    take_bits(in, found.length);
    return found;
}

typedef struct block_codes {
    huffman_code literals; /* and the lengths of matches */
    huffman_code distances;
} block_codes;

static bool build_codes(block_codes *codes, const uint8_t *lengths, unsigned literal_count,
                        unsigned distance_count) {
    return build_code(&codes->literals, lengths, literal_count, literal_or_length) &&
           build_code(&codes->distances, lengths + literal_count, distance_count, distance_symbol);
}

static bool use_fixed_codes(block_codes *codes) {
    uint8_t lengths[LITERAL_SYMBOLS + DISTANCE_SYMBOLS];
    memset(lengths, 8, LITERAL_SYMBOLS);
    memset(lengths + 144, 9, 256 - 144);
    memset(lengths + 256, 7, 280 - 256);
    memset(lengths + LITERAL_SYMBOLS, 5, DISTANCE_SYMBOLS);
    return build_codes(codes, lengths, LITERAL_SYMBOLS, DISTANCE_SYMBOLS);
}

/* The lengths of a block's codes are themselves in a code, whose last three symbols are runs. */
static bool read_codes(bit_reader *in, block_codes *codes) {
    static const uint8_t order[LENGTH_SYMBOLS] = {16, 17, 18, 0, 8,  7, 9,  6, 10, 5,
                                                  11, 4,  12, 3, 13, 2, 14, 1, 15};
    const unsigned literal_count = take_bits(in, 5) + 257;
    const unsigned total = literal_count + take_bits(in, 5) + 1;
    uint8_t lengths[LITERAL_SYMBOLS + DISTANCE_SYMBOLS] = {0};
    for (unsigned i = 0, count = take_bits(in, 4) + 4; i < count; i++) {
        refill(in);
        lengths[order[i]] = take_bits(in, 3);
    }
    if (!build_code(&codes->literals, lengths, LENGTH_SYMBOLS, plain_symbol)) {
        return false;
    }
    for (unsigned i = 0; i < total;) {
        refill(in);
        const symbol next = take_symbol(in, &codes->literals);
        const unsigned run = next.base < 16    ? 1
                             : next.base == 16 ? 3 + take_bits(in, 2)
                             : next.base == 17 ? 3 + take_bits(in, 3)
                                               : 11 + take_bits(in, 7);
        if (next.kind == INVALID || run > total - i || (next.base == 16 && !i)) {
            return false;
        }
        memset(lengths + i, next.base < 16 ? next.base : next.base == 16 ? lengths[i - 1] : 0, run);
        i += run;
    }
    return build_codes(codes, lengths, literal_count, total - literal_count);
}

/* Few matches are longer than the first two pieces. */
static inline void copy_match(uint8_t *to, size_t distance, size_t length) {
    const uint8_t *from = to - distance;
    if (distance < COPY_BYTES) {
        for (size_t i = 0; i < length; i++) {
            to[i] = from[i];
        }
        return;
    }
    for (size_t i = 0; i < length; i += (size_t)2 * COPY_BYTES) {
        memcpy(to + i, from + i, COPY_BYTES);
        memcpy(to + i + COPY_BYTES, from + i + COPY_BYTES, COPY_BYTES);
    }
}

typedef struct output {
    uint8_t *bytes;
    size_t size;
    size_t count;
} output;

/* It works on copies, which can stay in registers. */
static bool read_symbols(bit_reader *source, const block_codes *codes, output *target) {
    bit_reader in = *source;
    output out = *target;
    for (;;) {
        refill(&in);
        const symbol next = take_symbol(&in, &codes->literals);
        if (next.kind == LITERAL && out.count < out.size) {
            out.bytes[out.count++] = (uint8_t)next.base;
            continue;
        }
        if (next.kind != MATCH) {
            *source = in;
            *target = out;
            return next.kind == END;
        }
        const size_t length = next.base + take_bits(&in, next.extra);
        const symbol back = take_symbol(&in, &codes->distances);
        const size_t distance = back.base + take_bits(&in, back.extra);
        if (back.kind != MATCH || distance > out.count || length > out.size - out.count) {
            return false;
        }
        copy_match(out.bytes + out.count, distance, length);
        out.count += length;
    }
}

static bool read_stored(bit_reader *in, output *out) {
    take_bits(in, in->count % 8);
    const size_t size = take_bits(in, 16);
    if ((size ^ take_bits(in, 16)) != UINT16_MAX || has_overrun(in)) {
        return false;
    }
    const size_t start = in->next - in->count / 8;
    if (size > in->size - start || size > out->size - out->count) {
        return false;
    }
    memcpy(out->bytes + out->count, in->bytes + start, size);
    out->count += size;
    *in = (bit_reader){.bytes = in->bytes, .size = in->size, .next = start + size};
    return true;
}

bool fd_inflate(const uint8_t *packed, size_t packed_size, uint8_t *out, size_t size) {
    enum { STORED, FIXED, DYNAMIC };
    bit_reader in = {.bytes = packed, .size = packed_size};
    output unpacked = {.size = size};
    unpacked.bytes = out;
    block_codes codes;
    for (bool is_last = false; !is_last;) {
        refill(&in);
        is_last = take_bits(&in, 1);
        const unsigned type = take_bits(&in, 2);
        const bool has_codes =
            type == FIXED ? use_fixed_codes(&codes) : type == DYNAMIC && read_codes(&in, &codes);
        const bool is_sound = has_codes ? read_symbols(&in, &codes, &unpacked)
                                        : type == STORED && read_stored(&in, &unpacked);
        if (!is_sound || has_overrun(&in)) {
            return false;
        }
    }
    return unpacked.count == size;
}
