#include "base/json_reader.h"
#include <ctype.h>
#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { END = -1, LONGEST_NUMBER = 400, LONGEST_ESCAPE = 6, QUOTED_BYTES = 20 };

#define WHERE "%s: line %" PRIu64 ", column %" PRIu64 ": "
#define HERE(input) (input)->name, (input)->line, fd_input_stream_column(input)

static fd_status expected(const fd_json_reader *reader, const char *what, fd_error *error) {
    const fd_input_stream *input = reader->input;
    if (input->at == input->end) {
        return FD_FAIL(error, FD_DAMAGED,
                       WHERE "the JSON is cut short where %s should follow; copy all of it again",
                       HERE(input), what);
    }
    char found[QUOTED_BYTES + 1] = "";
    size_t length = 0;
    while (length < QUOTED_BYTES && length < fd_input_stream_size(input) &&
           input->at[length] >= ' ' && input->at[length] <= '~') {
        found[length] = input->at[length];
        length++;
    }
    if (length == 0) {
        snprintf(found, sizeof found, "\\x%02x", (unsigned char)*input->at);
    }
    return FD_FAIL(error, FD_DAMAGED,
                   WHERE "the JSON needs %s, but has `%s`; mend it there, or copy it again",
                   HERE(input), what, found);
}

static fd_status too_large(const fd_json_reader *reader, fd_error *error) {
    return FD_FAIL(error, FD_INVALID,
                   WHERE "a JSON value is over the limit of %d MB of memory; leave some of it out",
                   HERE(reader->input), FD_JSON_LARGEST_VALUE >> 20);
}

static fd_status need(fd_input_stream *input, size_t bytes, fd_error *error) {
    return fd_input_stream_size(input) >= bytes ? FD_OK : fd_input_stream_fill(input, bytes, error);
}

/* Passes white space, and gives the byte after it, or END. */
static fd_status peek(fd_input_stream *input, int *byte, fd_error *error) {
    for (;;) {
        FD_TRY(need(input, 1, error));
        *byte = input->at < input->end ? (unsigned char)*input->at : END;
        if (*byte == '\n') {
            fd_input_stream_advance(input, 1);
        } else if (*byte == ' ' || *byte == '\t' || *byte == '\r') {
            input->at++;
        } else {
            return FD_OK;
        }
    }
}

/* A word that the end of the input interrupts is reported as a cut, not as a wrong word. */
static fd_status expected_within(fd_json_reader *reader, size_t length, const char *what,
                                 fd_error *error) {
    if (length >= fd_input_stream_size(reader->input)) {
        fd_input_stream_advance(reader->input, fd_input_stream_size(reader->input));
    }
    return expected(reader, what, error);
}

static fd_status read_escape(fd_json_reader *reader, uint32_t *unit, fd_error *error) {
    static const char letters[] = "\"\\/bfnrt";
    static const char meanings[] = "\"\\/\b\f\n\r\t";
    fd_input_stream *input = reader->input;
    FD_TRY(need(input, LONGEST_ESCAPE, error));
    const size_t size = fd_input_stream_size(input);
    const char *letter = size > 1 ? memchr(letters, input->at[1], sizeof letters - 1) : NULL;
    if (letter) {
        *unit = (uint32_t)meanings[letter - letters];
        input->at += 2;
        return FD_OK;
    }
    char digits[LONGEST_ESCAPE] = "";
    size_t length = size > 1 && input->at[1] == 'u' ? 2 : 1;
    while (length > 1 && length < LONGEST_ESCAPE && length < size &&
           isxdigit((unsigned char)input->at[length])) {
        digits[length - 2] = input->at[length];
        length++;
    }
    if (length < LONGEST_ESCAPE) {
        return expected_within(reader, length, "an escape such as \\n or \\u00e9", error);
    }
    *unit = (uint32_t)strtoul(digits, NULL, 16);
    input->at += length;
    return FD_OK;
}

enum { REPLACEMENT = 0xfffd, HIGH_HALF = 0xd800, LOW_HALF = 0xdc00, HALF_BITS = 10, UNIT_ROOM = 6 };

static size_t encode_utf8(uint32_t character, char *out) {
    static const uint32_t leads[] = {0, 0, 0xc0, 0xe0, 0xf0};
    const size_t length = 1U + (character > 0x7f) + (character > 0x7ff) + (character > 0xffff);
    for (size_t i = length - 1; i > 0; i--) {
        out[i] = (char)(0x80 | (character & 0x3f));
        character >>= 6;
    }
    out[0] = (char)(leads[length] | character);
    return length;
}

/* Writes the U+FFFD that a waiting half becomes, if there is one. */
static size_t flush_half(uint32_t *high, char *out) {
    const size_t length = *high ? encode_utf8(REPLACEMENT, out) : 0;
    *high = 0;
    return length;
}

/* A \u escape is a unit of UTF-16. The first half of a pair waits in `*high` for the second. A lone
 * half, and NUL, become U+FFFD. Returns how many bytes it wrote, at most UNIT_ROOM. */
static size_t encode_unit(uint32_t unit, uint32_t *high, char *out) {
    const bool is_low = unit >> HALF_BITS == LOW_HALF >> HALF_BITS;
    if (*high && is_low) {
        const uint32_t character = 0x10000 + ((*high - HIGH_HALF) << HALF_BITS) + unit - LOW_HALF;
        *high = 0;
        return encode_utf8(character, out);
    }
    const size_t used = flush_half(high, out);
    if (unit >> HALF_BITS == HIGH_HALF >> HALF_BITS) {
        *high = unit;
        return used;
    }
    return used + encode_utf8(is_low || unit == 0 ? REPLACEMENT : unit, out + used);
}

/* Reads what is neither plain text nor the closing quote, as a unit of UTF-16. */
static fd_status read_special(fd_json_reader *reader, uint32_t *unit, fd_error *error) {
    fd_input_stream *input = reader->input;
    FD_TRY(need(input, 2, error));
    const int byte = input->at < input->end ? *input->at : END;
    if (byte == '\\') {
        return read_escape(reader, unit, error);
    }
    if (!reader->joins_lines || (byte != '\n' && byte != '\r' && byte != '\t')) {
        return expected(reader, "the end of a string", error);
    }
    fd_input_stream_advance(
        input, byte == '\r' && fd_input_stream_size(input) > 1 && input->at[1] == '\n' ? 2 : 1);
    *unit = ' ';
    return FD_OK;
}

/* Into `reader->scratch`, if it is to be kept. */
static fd_status read_string(fd_json_reader *reader, bool keep, fd_error *error) {
    fd_input_stream *input = reader->input;
    fd_text *text = &reader->scratch;
    text->chars.count = 0;
    input->at++;
    uint32_t high = 0;
    char encoded[UNIT_ROOM];
    while (text->chars.count <= FD_JSON_LARGEST_VALUE) {
        FD_TRY(need(input, 1, error));
        const char *stop = input->at;
        while (stop < input->end && *stop != '"' && *stop != '\\' && (unsigned char)*stop >= ' ') {
            stop++;
        }
        const size_t plain = (size_t)(stop - input->at);
        const bool closes = stop < input->end && *stop == '"';
        if (plain == 0 && !closes) {
            uint32_t unit = 0;
            FD_TRY(read_special(reader, &unit, error));
            if (keep) {
                fd_append_bytes(text, encoded, encode_unit(unit, &high, encoded));
            }
            continue;
        }
        if (high) {
            fd_append_bytes(text, encoded, flush_half(&high, encoded));
        }
        if (keep) {
            fd_append_bytes(text, input->at, plain);
        }
        input->at = stop + closes;
        if (closes) {
            return FD_OK;
        }
    }
    return too_large(reader, error);
}

static size_t count_digits(const char *at, const char *end) {
    const char *next = at;
    while (next < end && *next >= '0' && *next <= '9') {
        next++;
    }
    return (size_t)(next - at);
}

/* The length of the number at `at`, as far as it is one. `*whole` is that of its integer part. */
static size_t measure_number(const char *at, const char *end, size_t *whole) {
    const char *next = at + (*at == '-');
    size_t digits = count_digits(next, end);
    next += digits && *next == '0' ? 1 : digits;
    *whole = (size_t)(next - at);
    if (digits && next < end && *next == '.') {
        digits = count_digits(next + 1, end);
        next += 1 + digits;
    }
    if (digits && next < end && (*next == 'e' || *next == 'E')) {
        next += next + 1 < end && (next[1] == '+' || next[1] == '-') ? 2 : 1;
        next += count_digits(next, end);
    }
    return (size_t)(next - at);
}

/* The host program's locale may expect a decimal comma. */
static double real_value(const char *digits) {
    locale_t plain = newlocale(LC_ALL_MASK, "C", NULL);
    if (!plain) {
        fd_throw_oom();
    }
    const double value = strtod_l(digits, NULL, plain);
    freelocale(plain);
    return value;
}

static void convert_number(const char *digits, bool is_whole, fd_json_node *node) {
    if (is_whole) {
        node->integer = strtoll(digits, NULL, 10);
        node->number = (double)node->integer;
        node->is_integer =
            (node->integer != INT64_MAX || fd_equal(digits, "9223372036854775807")) &&
            (node->integer != INT64_MIN || fd_equal(digits, "-9223372036854775808"));
    }
    if (!node->is_integer) {
        node->number = real_value(digits);
        node->is_integer = fabs(node->number) <= 0x1p53 && node->number == floor(node->number);
        node->integer = node->is_integer ? (int64_t)node->number : 0;
    }
}

static fd_status read_number(fd_json_reader *reader, fd_json_node *node, fd_error *error) {
    fd_input_stream *input = reader->input;
    size_t whole = 0;
    const size_t length = measure_number(input->at, input->end, &whole);
    if (length > LONGEST_NUMBER) {
        return FD_FAIL(error, FD_INVALID, WHERE "a number is over the limit of %d characters",
                       HERE(input), LONGEST_NUMBER);
    }
    if (!isdigit((unsigned char)input->at[length - 1])) {
        return expected_within(reader, length, "a number", error);
    }
    if (node) {
        char digits[LONGEST_NUMBER + 1];
        memcpy(digits, input->at, length);
        digits[length] = '\0';
        convert_number(digits, length == whole, node);
    }
    input->at += length;
    return FD_OK;
}

/* `node` is NULL when the value is skipped. */
static fd_status read_bare(fd_json_reader *reader, fd_json_node *node, fd_error *error) {
    static const struct {
        const char *word;
        double number;
    } words[] = {{"null", 0},
                 {"true", 1},
                 {"false", 0},
                 {"NaN", NAN},
                 {"Infinity", INFINITY},
                 {"-Infinity", -INFINITY}};
    fd_input_stream *input = reader->input;
    FD_TRY(need(input, LONGEST_NUMBER + 1, error));
    const size_t size = fd_input_stream_size(input);
    const char *start = input->at;
    if (isdigit((unsigned char)*start) || (*start == '-' && (size < 2 || start[1] != 'I'))) {
        return read_number(reader, node, error);
    }
    for (size_t i = 0; i < FD_COUNT(words); i++) {
        const size_t length = strlen(words[i].word);
        if (memcmp(start, words[i].word, length < size ? length : size) != 0) {
            continue;
        }
        if (length > size) {
            return expected_within(reader, length, "the rest of a value", error);
        }
        if (node) {
            node->number = words[i].number;
            node->integer = words[i].number == 1;
        }
        input->at += length;
        return FD_OK;
    }
    return expected(reader, "a value", error);
}

fd_status fd_json_peek(fd_json_reader *reader, fd_json_type *type, fd_error *error) {
    int byte = END;
    FD_TRY(peek(reader->input, &byte, error));
    if (byte == '{' || byte == '[') {
        *type = byte == '{' ? FD_JSON_OBJECT : FD_JSON_ARRAY;
    } else if (byte == '"' || byte == 'n') {
        *type = byte == '"' ? FD_JSON_STRING : FD_JSON_NULL;
    } else if (byte == 't' || byte == 'f') {
        *type = FD_JSON_FLAG;
    } else if (byte == '-' || byte == 'N' || byte == 'I' || isdigit(byte)) {
        *type = FD_JSON_NUMBER;
    } else {
        return expected(reader, "a value", error);
    }
    return FD_OK;
}

fd_status fd_json_enter(fd_json_reader *reader, fd_json_type type, fd_error *error) {
    int byte = END;
    FD_TRY(peek(reader->input, &byte, error));
    if (byte != (type == FD_JSON_OBJECT ? '{' : '[')) {
        return expected(reader, type == FD_JSON_OBJECT ? "an object" : "an array", error);
    }
    if (reader->depth == FD_JSON_DEEPEST) {
        return FD_FAIL(error, FD_INVALID,
                       WHERE "the JSON's nesting is over the limit of %d levels; check that this "
                             "is the right file",
                       HERE(reader->input), FD_JSON_DEEPEST);
    }
    reader->input->at++;
    reader->in_object[++reader->depth] = type == FD_JSON_OBJECT;
    reader->has_members = false;
    return FD_OK;
}

static fd_status read_key(fd_json_reader *reader, fd_error *error) {
    int byte = END;
    FD_TRY(peek(reader->input, &byte, error));
    if (byte != '"') {
        return expected(reader, "a key in double quotes", error);
    }
    FD_TRY(read_string(reader, true, error));
    FD_TRY(peek(reader->input, &byte, error));
    if (byte != ':') {
        return expected(reader, "a colon", error);
    }
    reader->input->at++;
    return FD_OK;
}

fd_status fd_json_next(fd_json_reader *reader, bool *more, fd_error *error) {
    const bool in_object = reader->in_object[reader->depth];
    int byte = END;
    FD_TRY(peek(reader->input, &byte, error));
    *more = byte != (in_object ? '}' : ']');
    if (*more && reader->has_members && byte != ',') {
        return expected(reader, in_object ? "a comma or }" : "a comma or ]", error);
    }
    reader->input->at += !*more || reader->has_members;
    reader->depth -= !*more;
    reader->has_members = true;
    return *more && in_object ? read_key(reader, error) : FD_OK;
}

const char *fd_json_key(const fd_json_reader *reader) { return fd_text_string(&reader->scratch); }

/* Where a value goes. With no arena it is skipped. */
typedef struct destination {
    fd_arena *arena;
    size_t most_bytes;
} destination;

static fd_status read_value(fd_json_reader *reader, destination target, fd_json_node *node,
                            fd_error *error);

static const char *keep_scratch(const fd_json_reader *reader, fd_arena *arena) {
    return fd_copy_string(arena, reader->scratch.chars.items, reader->scratch.chars.count);
}

static fd_status read_members(fd_json_reader *reader, destination target, fd_json_node *node,
                              fd_error *error) {
    fd_json_node *last = NULL;
    for (;;) {
        bool more = false;
        FD_TRY(fd_json_next(reader, &more, error));
        if (!more) {
            return FD_OK;
        }
        if (node) {
            fd_json_node *member = FD_NEW(target.arena, fd_json_node, 1);
            member->key = node->type == FD_JSON_OBJECT ? keep_scratch(reader, target.arena) : "";
            *(last ? &last->next : &node->first) = member;
            node->count++;
            last = member;
        }
        FD_TRY(read_value(reader, target, last, error));
    }
}

static fd_status read_value(fd_json_reader *reader, destination target, fd_json_node *node,
                            fd_error *error) {
    fd_json_type type = FD_JSON_NULL;
    FD_TRY(fd_json_peek(reader, &type, error));
    if (node) {
        if (target.arena->bytes > target.most_bytes) {
            return too_large(reader, error);
        }
        node->type = type;
        node->line = (uint32_t)reader->input->line;
        node->column = (uint32_t)fd_input_stream_column(reader->input);
    }
    if (type >= FD_JSON_ARRAY) {
        FD_TRY(fd_json_enter(reader, type, error));
        return read_members(reader, target, node, error);
    }
    if (type != FD_JSON_STRING) {
        return read_bare(reader, node, error);
    }
    FD_TRY(read_string(reader, node != NULL, error));
    if (node) {
        node->text = keep_scratch(reader, target.arena);
    }
    return FD_OK;
}

fd_status fd_json_read(fd_json_reader *reader, fd_arena *arena, const fd_json_node **out,
                       fd_error *error) {
    fd_json_node *node = FD_NEW(arena, fd_json_node, 1);
    node->key = "";
    *out = node;
    return read_value(reader, (destination){arena, arena->bytes + FD_JSON_LARGEST_VALUE}, node,
                      error);
}

fd_status fd_json_skip(fd_json_reader *reader, fd_error *error) {
    return read_value(reader, (destination){0}, NULL, error);
}

fd_status fd_json_end(fd_json_reader *reader, fd_error *error) {
    int byte = END;
    FD_TRY(peek(reader->input, &byte, error));
    return byte == END ? FD_OK : expected(reader, "nothing more", error);
}

const fd_json_node *fd_json_first(const fd_json_node *array_or_object) {
    return array_or_object && array_or_object->type >= FD_JSON_ARRAY ? array_or_object->first
                                                                     : NULL;
}

const fd_json_node *fd_json_member(const fd_json_node *object, const char *key) {
    const fd_json_node *found = NULL;
    FD_JSON_EACH(member, object && object->type == FD_JSON_OBJECT ? object : NULL) {
        if (member->key[0] == key[0] && fd_equal(member->key, key)) {
            found = member;
        }
    }
    return found;
}

const char *fd_json_text_at(const fd_json_node *object, const char *key, const char *absent) {
    const fd_json_node *member = fd_json_member(object, key);
    return member && member->type == FD_JSON_STRING ? member->text : absent;
}

int64_t fd_json_integer_at(const fd_json_node *object, const char *key, int64_t absent) {
    const fd_json_node *member = fd_json_member(object, key);
    return member && member->is_integer ? member->integer : absent;
}

double fd_json_number_at(const fd_json_node *object, const char *key, double absent) {
    const fd_json_node *member = fd_json_member(object, key);
    return member && member->type == FD_JSON_NUMBER ? member->number : absent;
}

bool fd_json_flag_at(const fd_json_node *object, const char *key) {
    const fd_json_node *member = fd_json_member(object, key);
    return member && member->type == FD_JSON_FLAG && member->integer;
}

fd_status fd_json_reject(const char *name, const fd_json_node *node, fd_error *error,
                         const char *format, ...) {
    char reason[sizeof error->message / 2];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    return FD_FAIL(error, FD_DAMAGED, "%s: line %" PRIu32 ", column %" PRIu32 ": %s", name,
                   node->line, node->column, reason);
}
