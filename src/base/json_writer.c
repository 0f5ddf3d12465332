#include "base/json_writer.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/assert.h"
#include "base/unicode.h"

static void write_escape(FILE *out, uint32_t character) {
    if (character == '\n') {
        fputs("\\n", out);
    } else if (character > 0xffff) {
        const uint32_t beyond = character - 0x10000;
        fprintf(out, "\\u%04x\\u%04x", 0xd800 + (beyond >> 10), 0xdc00 + (beyond & 0x3ff));
    } else {
        fprintf(out, "\\u%04x", character);
    }
}

/* It escapes more than JSON demands, since the document is often printed on a terminal. */
static void write_quoted(FILE *out, const char *text) {
    fputc('"', out);
    while (*text) {
        uint32_t character = 0xfffd;
        const size_t length = fd_decode_utf8(text, &character);
        if (length == 0 || fd_is_unprintable(character)) {
            write_escape(out, character);
        } else if (character == '"' || character == '\\') {
            fprintf(out, "\\%c", *text);
        } else {
            fwrite(text, 1, length, out);
        }
        text += length ? length : 1;
    }
    fputc('"', out);
}

static void new_line(const fd_json *json) { fprintf(json->out, "\n%*s", 2 * json->depth, ""); }

static void begin_value(fd_json *json, const char *key) {
    if (json->depth == 0) {
        return;
    }
    struct fd_json_level *level = &json->levels[json->depth];
    if (level->has_members) {
        fputs(level->one_line ? ", " : ",", json->out);
    }
    level->has_members = true;
    if (!level->one_line) {
        new_line(json);
    }
    if (key) {
        write_quoted(json->out, key);
        fputs(": ", json->out);
    }
}

static void open_level(fd_json *json, const char *key, fd_json_shape shape, const char *brackets) {
    begin_value(json, key);
    fputc(brackets[0], json->out);
    const bool one_line = shape == FD_JSON_ONE_LINE || json->levels[json->depth].one_line;
    json->levels[++json->depth] = (struct fd_json_level){brackets[1], one_line, false};
}

void fd_json_object(fd_json *json, const char *key, fd_json_shape shape) {
    open_level(json, key, shape, "{}");
}

void fd_json_array(fd_json *json, const char *key, fd_json_shape shape) {
    open_level(json, key, shape, "[]");
}

void fd_json_close(fd_json *json) {
    FD_ASSERT(json->depth > 0);
    const struct fd_json_level level = json->levels[json->depth--];
    if (level.has_members && !level.one_line) {
        new_line(json);
    }
    fputc(level.closer, json->out);
    if (json->depth == 0) {
        fputc('\n', json->out);
    }
}

void fd_json_finish(fd_json *json) {
    while (json->depth > 0) {
        fd_json_close(json);
    }
}

void fd_json_string(fd_json *json, const char *key, const char *value) {
    if (!value) {
        fd_json_null(json, key);
        return;
    }
    begin_value(json, key);
    write_quoted(json->out, value);
}

void fd_json_strings(fd_json *json, const char *key, const fd_strings *values,
                     fd_json_shape shape) {
    fd_json_array(json, key, shape);
    for (size_t i = 0; i < values->count; i++) {
        fd_json_string(json, NULL, values->items[i]);
    }
    fd_json_close(json);
}

void fd_json_integer(fd_json *json, const char *key, int64_t value) {
    begin_value(json, key);
    fprintf(json->out, "%" PRId64, value);
}

void fd_json_count(fd_json *json, const char *key, uint64_t value) {
    begin_value(json, key);
    fprintf(json->out, "%" PRIu64, value);
}

void fd_json_real(fd_json *json, const char *key, double value) {
    if (!isfinite(value)) {
        fd_json_null(json, key);
        return;
    }
    char digits[48];
    for (int precision = 15; precision <= 17; precision++) {
        snprintf(digits, sizeof digits, "%.*g", precision, value);
        if (strtod(digits, NULL) == value) {
            break;
        }
    }
    /* The host program's locale may have put something else for the decimal point. */
    const char *const numeric = "0123456789+-e";
    const size_t whole = strspn(digits, numeric);
    const char *fraction = digits + whole + strcspn(digits + whole, numeric);
    begin_value(json, key);
    fprintf(json->out, "%.*s%s%s", (int)whole, digits, *fraction ? "." : "", fraction);
}

void fd_json_flag(fd_json *json, const char *key, bool value) {
    begin_value(json, key);
    fputs(value ? "true" : "false", json->out);
}

void fd_json_null(fd_json *json, const char *key) {
    begin_value(json, key);
    fputs("null", json->out);
}
