/* Reads a catalogue: entries of `[name]` and then `key = value` lines, where an indented line goes
 * on with the value above it. A slip in a condition would make an entry match too much, or never,
 * and nobody would notice. So whatever is not understood is an error, with its line. */
#include <ctype.h>
#include <errno.h>
#include <unistd.h>

#include "base/files.h"
#include "base/hash.h"
#include "base/map.h"
#include "base/text.h"
#include "catalogue/known_issue.h"
#include "catalogue/version.h"
#include "trace/describe.h"

enum { LARGEST_FILE_MB = 4 };

extern const unsigned char fd_known_issues[];

static const char *const field_names[FD_ENTRY_FIELDS] = {"summary", "test",     "workaround", "url",
                                                         "package", "versions", "checked"};
static const char *const attribute_names[FD_ATTRIBUTE_KINDS] = {
    "file",    "function",  "source",   "op",    "module", "setting",
    "differs", "parameter", "sharding", "cause", "phase",  "symptom"};

typedef struct catalogue_parser {
    fd_arena *arena;
    const char *origin;
    const char *rest;
    size_t lines_read;
    size_t line; /* which a message is about */
    fd_error *error;
    fd_catalogue *catalogue;
    fd_map names; /* the line of each entry of this file, or FROM_EARLIER_FILE */
    fd_known_issue entry;
    size_t entry_line;
} catalogue_parser;

#define FROM_EARLIER_FILE UINT64_MAX

static FD_PRINTF(2) void set_error(const catalogue_parser *parser, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *problem = fd_vformat(parser->arena, format, arguments);
    va_end(arguments);
    fd_set_message(parser->error, "%s:%zu: %s", parser->origin, parser->line, problem);
}

#define REFUSE(...) (set_error(__VA_ARGS__), FD_INVALID)

static char *trimmed(fd_arena *arena, const char *text, size_t length) {
    while (length && strchr(" \t", *text)) {
        text++;
        length--;
    }
    while (length && strchr(" \t", text[length - 1])) {
        length--;
    }
    return fd_copy_string(arena, text, length);
}

/* A comment starts with `#` or `;`, at the start of a line or after a space. But "issue #12" is
 * text, as is the `#` inside a URL. */
static char *without_comment(fd_arena *arena, char *line) {
    for (size_t i = 0; line[i]; i++) {
        const bool is_reference = line[i] == '#' && isdigit((unsigned char)line[i + 1]);
        if (strchr("#;", line[i]) &&
            (i == 0 || (isblank((unsigned char)line[i - 1]) && !is_reference))) {
            return trimmed(arena, line, i);
        }
    }
    return line;
}

/* A line ends in LF, CRLF or CR. */
static const char *take_line(catalogue_parser *parser) {
    const size_t length = strcspn(parser->rest, "\r\n");
    char *line = trimmed(parser->arena, parser->rest, length);
    parser->rest += length;
    parser->rest += *parser->rest == '\r';
    parser->rest += *parser->rest == '\n';
    parser->lines_read++;
    return without_comment(parser->arena, line);
}

/* Joins the indented lines that follow. */
static const char *take_value(catalogue_parser *parser, const char *start) {
    fd_text value = {.arena = parser->arena};
    fd_append(&value, "%s", start + strspn(start, " \t"));
    while (*parser->rest == ' ' || *parser->rest == '\t') {
        const char *more = take_line(parser);
        if (*more) {
            fd_append(&value, "%s%s", value.chars.count ? " " : "", more);
        }
    }
    return fd_text_string(&value);
}

static fd_status split_choices(const catalogue_parser *parser, const char *value,
                               fd_strings *choices) {
    for (const char *at = value;; at++) {
        const size_t length = strcspn(at, "|");
        const char *choice = trimmed(parser->arena, at, length);
        if (!*choice) {
            return REFUSE(parser, "a choice beside '|' is empty; remove that '|'");
        }
        FD_PUSH(parser->arena, *choices, choice);
        at += length;
        if (!*at) {
            return FD_OK;
        }
    }
}

static size_t position(const char *name, const char *const *names, size_t count) {
    size_t i = 0;
    while (i < count && !fd_equal(name, names[i])) {
        i++;
    }
    return i;
}

/* The words that attributes of a kind are drawn from, or "" if they are free text. */
static const char *vocabulary(fd_arena *arena, fd_attribute_kind kind) {
    fd_text words = {.arena = arena};
    for (int cause = 0; kind == FD_ATTRIBUTE_CAUSE && cause <= FD_CAUSE_MISSING_SYNC; cause++) {
        fd_append(&words, "%s%s", cause ? " " : "", fd_cause_name((fd_cause)cause));
    }
    for (int phase = 0; kind == FD_ATTRIBUTE_PHASE && phase <= FD_OTHER; phase++) {
        fd_append(&words, "%s%s", phase ? " " : "", fd_phase_name((fd_phase)phase));
    }
    return kind == FD_ATTRIBUTE_SYMPTOM ? FD_SYMPTOMS : fd_text_string(&words);
}

static fd_status add_condition(catalogue_parser *parser, fd_condition condition,
                               const char *value) {
    FD_TRY(split_choices(parser, value, &condition.patterns));
    const char *words = vocabulary(parser->arena, condition.kind);
    for (size_t i = 0; i < condition.patterns.count; i++) {
        const char *pattern = condition.patterns.items[i];
        if (*words && !fd_is_one_of(pattern, words)) {
            return REFUSE(parser, "'%.80s' is not a %s; choose from these, with '|' between: %s",
                          pattern, attribute_names[condition.kind], words);
        }
        if (condition.kind != FD_ATTRIBUTE_SOURCE && strstr(pattern, " #")) {
            return REFUSE(parser,
                          "'%.80s' would never match; put a space after the '#' of a comment",
                          pattern);
        }
        if (condition.kind == FD_ATTRIBUTE_SETTING && !strchr(pattern, '=')) {
            return REFUSE(parser, "the setting '%.80s' has no value; write NAME=VALUE, or NAME=*",
                          pattern);
        }
    }
    FD_PUSH(parser->arena, parser->entry.conditions, condition);
    return FD_OK;
}

static fd_status set_field(catalogue_parser *parser, size_t field, const char *value) {
    if (parser->entry.fields[field]) {
        return REFUSE(parser, "this entry has '%s' already; keep one", field_names[field]);
    }
    parser->entry.fields[field] = value;
    if (field == FD_ENTRY_VERSIONS) {
        FD_TRY(split_choices(parser, value, &parser->entry.ranges));
        for (size_t i = 0; i < parser->entry.ranges.count; i++) {
            if (!fd_is_range(parser->entry.ranges.items[i])) {
                return REFUSE(parser,
                              "'%.80s' is no range of versions; write one like '>=1.2, <1.4'",
                              parser->entry.ranges.items[i]);
            }
        }
    }
    return FD_OK;
}

static fd_status refuse_key(const catalogue_parser *parser, const char *key) {
    fd_text keys = {.arena = parser->arena};
    for (size_t i = 0; i < FD_ENTRY_FIELDS; i++) {
        fd_append(&keys, "%s, ", field_names[i]);
    }
    fd_append(&keys, "or, with or without 'unless' before it");
    for (size_t i = 0; i < FD_ATTRIBUTE_KINDS; i++) {
        fd_append(&keys, ", %s", attribute_names[i]);
    }
    return REFUSE(parser, "unknown key '%.80s'; use %s", key, fd_text_string(&keys));
}

static fd_status read_pair(catalogue_parser *parser, const char *line) {
    const char *equals = strchr(line, '=');
    if (!equals || !parser->entry.name) {
        return REFUSE(parser, "expected %s, and found '%.80s'",
                      parser->entry.name
                          ? "'key = value', or an indented line that goes on with one"
                          : "an entry's name in brackets, such as [my-issue]",
                      line);
    }
    const char *key = trimmed(parser->arena, line, (size_t)(equals - line));
    const char *value = take_value(parser, equals + 1);
    if (!*value) {
        return REFUSE(parser, "'%.80s' has no value; give one, or remove the line", key);
    }
    const size_t field = position(key, field_names, FD_ENTRY_FIELDS);
    if (field < FD_ENTRY_FIELDS) {
        return set_field(parser, field, value);
    }
    const size_t prefix = fd_starts_with(key, "unless ") ? strlen("unless ") : 0;
    const size_t kind = position(key + prefix, attribute_names, FD_ATTRIBUTE_KINDS);
    if (kind == FD_ATTRIBUTE_KINDS) {
        return refuse_key(parser, key);
    }
    return add_condition(parser, (fd_condition){(fd_attribute_kind)kind, prefix > 0, {0}}, value);
}

static const char *what_is_missing(const fd_known_issue *entry) {
    if (!entry->fields[FD_ENTRY_SUMMARY]) {
        return "a summary: what goes wrong";
    }
    if (!entry->fields[FD_ENTRY_TEST]) {
        return "a test: the experiment that would settle it";
    }
    if (entry->ranges.count && !entry->fields[FD_ENTRY_PACKAGE]) {
        return "the package that its versions are of";
    }
    for (size_t i = 0; i < entry->conditions.count; i++) {
        if (!entry->conditions.items[i].is_exception) {
            return NULL;
        }
    }
    return "a condition, such as file, op or cause, or it would fit every finding";
}

static fd_status end_entry(catalogue_parser *parser) {
    if (!parser->entry.name) {
        return FD_OK;
    }
    const char *missing = what_is_missing(&parser->entry);
    if (missing) {
        parser->line = parser->entry_line;
        return REFUSE(parser, "[%.80s] needs %s", parser->entry.name, missing);
    }
    if (fd_map_put(parser->arena, &parser->names, fd_hash_string(parser->entry.name),
                   parser->entry_line) != FROM_EARLIER_FILE) {
        FD_PUSH(parser->arena, *parser->catalogue, parser->entry);
    }
    return FD_OK;
}

static fd_status begin_entry(catalogue_parser *parser, const char *line) {
    FD_TRY(end_entry(parser));
    const char *name =
        fd_ends_with(line, "]") ? trimmed(parser->arena, line + 1, strlen(line) - 2) : "";
    if (!*name) {
        return REFUSE(parser, "expected a name in brackets, such as [my-issue], and found '%.80s'",
                      line);
    }
    const uint64_t earlier = fd_map_get(&parser->names, fd_hash_string(name));
    if (earlier && earlier != FROM_EARLIER_FILE) {
        return REFUSE(parser, "[%.80s] is on line %zu too; rename one", name, (size_t)earlier);
    }
    parser->entry = (fd_known_issue){.name = name};
    parser->entry_line = parser->line;
    return FD_OK;
}

/* Text that is pasted from a web page has no-break spaces, with which a pattern never matches. */
static const char *with_plain_spaces(fd_arena *arena, const char *text) {
    char *copy = fd_copy_string(arena, text, strlen(text));
    fd_replace_all(copy, "\xc2\xa0", ' ');
    return copy;
}

fd_status fd_parse_catalogue(fd_arena *arena, const char *origin, const char *text,
                             fd_catalogue *catalogue, fd_error *error) {
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    catalogue_parser parser = {
        .arena = arena, .origin = origin, .error = error, .catalogue = catalogue};
    text = with_plain_spaces(arena, text);
    parser.rest = text + (fd_starts_with(text, byte_order_mark) ? strlen(byte_order_mark) : 0);
    for (size_t i = 0; i < catalogue->count; i++) {
        fd_map_put(arena, &parser.names, fd_hash_string(catalogue->items[i].name),
                   FROM_EARLIER_FILE);
    }
    while (*parser.rest) {
        const char *line = take_line(&parser);
        parser.line = parser.lines_read;
        if (*line) {
            FD_TRY(*line == '[' ? begin_entry(&parser, line) : read_pair(&parser, line));
        }
    }
    if (!parser.entry_line) {
        return FD_FAIL(error, FD_INVALID,
                       "%s: this catalogue has no entry; add one that begins with [name], or leave "
                       "the file out",
                       origin);
    }
    return end_entry(&parser);
}

fd_status fd_read_catalogue(fd_arena *arena, const char *path, fd_catalogue *catalogue,
                            fd_error *error) {
    if (access(path, R_OK) != 0) {
        return FD_FAIL(error, FD_IO, "cannot read the catalogue '%s': %s; check its path", path,
                       strerror(errno));
    }
    size_t size = 0;
    const char *text = fd_read_file(arena, path, (size_t)LARGEST_FILE_MB << 20, &size);
    if (!text || strlen(text) != size) {
        return FD_FAIL(error, FD_INVALID,
                       "'%s' is no catalogue; give a regular file of UTF-8 text, of at most %d MB",
                       path, LARGEST_FILE_MB);
    }
    return fd_parse_catalogue(arena, path, text, catalogue, error);
}

fd_status fd_read_built_in_catalogue(fd_arena *arena, fd_catalogue *catalogue, fd_error *error) {
    return fd_parse_catalogue(arena, "known-issues.ini", (const char *)fd_known_issues, catalogue,
                              error);
}
