#include "import/statements.h"

#include <ctype.h>

#include "base/text.h"

enum { LINES_BEFORE = 60, LINES_AFTER = 20, MOST_WORDS = 200, LONGEST_KEYWORD = 31 };

typedef struct scanner {
    fd_code *code;
    fd_statement statement;
    int depth;
    const char *long_quote; /* the triple quote that is open, or NULL */
} scanner;

bool fd_word_is(const fd_word *word, const char *words) {
    char text[LONGEST_KEYWORD + 1] = "";
    memcpy(text, word->text, word->length <= LONGEST_KEYWORD ? word->length : 0);
    return *text && fd_is_one_of(text, words);
}

static bool is_name_character(char c) { return isalnum((unsigned char)c) || c == '_' || c & 0x80; }

static const char *long_quote_at(const char *text) {
    if (fd_starts_with(text, "\"\"\"")) {
        return "\"\"\"";
    }
    return fd_starts_with(text, "'''") ? "'''" : NULL;
}

/* A first triple quote that ends its line, and follows no sign that expects a string, closes one.
 */
static const char *quote_open_at(const fd_window *window, size_t start, size_t end) {
    char before = '\0';
    for (size_t i = start; i < end; i++) {
        for (const char *at = window->lines.items[i]; *at; at++) {
            const char *quote = long_quote_at(at);
            if (quote) {
                return !at[strlen(quote)] && before && !strchr(":=(,", before) ? quote : NULL;
            }
            before = (char)(isspace((unsigned char)*at) ? before : *at);
        }
    }
    return NULL;
}

static const char *skip_string(const char *at) {
    const char quote = *at++;
    while (*at && *at != quote) {
        at += *at == '\\' && at[1] ? 2 : 1;
    }
    return at + (*at != '\0');
}

static const char *read_word(scanner *scan, const char *at, uint32_t line, bool is_attribute) {
    fd_word word = {.text = at, .line = line, .depth = scan->depth, .is_attribute = is_attribute};
    while (is_name_character(*at) || (*at == '.' && is_name_character(at[1]))) {
        at++;
    }
    word.length = (size_t)(at - word.text);
    const char *next = at + strspn(at, " \t");
    word.follower = (char)(fd_starts_with(next, "==") ? '?' : *next);
    fd_code *code = scan->code;
    fd_statement *statement = &scan->statement;
    const size_t count = code->words.count - statement->first_word;
    if (isdigit((unsigned char)*word.text) || count == MOST_WORDS) {
        return at;
    }
    if (count && statement->first_value == statement->first_word && fd_word_is(&word, "in") &&
        fd_word_is(&code->words.items[statement->first_word], "for")) {
        statement->first_value = code->words.count;
    }
    FD_PUSH(code->arena, code->words, word);
    return at;
}

static void read_sign(scanner *scan, const char *at, char before) {
    fd_statement *statement = &scan->statement;
    if (strchr("([{", *at)) {
        statement->keeps_target |=
            *at == '[' && scan->depth == 0 && statement->first_value == statement->first_word;
        scan->depth++;
    } else if (strchr(")]}", *at)) {
        scan->depth -= scan->depth > 0;
    } else if (*at == '=' && scan->depth == 0 && at[1] != '=' && !strchr("=!<>", before)) {
        statement->first_value = scan->code->words.count;
        statement->keeps_target |= strchr("+-*/%@&|^", before) != NULL;
    }
}

static void read_line(scanner *scan, const char *text, uint32_t line) {
    for (const char *at = text; *at && (*at != '#' || scan->long_quote);) {
        const char before = (char)(at > text ? at[-1] : ' ');
        if (scan->long_quote) {
            const char *close = strstr(at, scan->long_quote);
            at = close ? close + strlen(scan->long_quote) : at + strlen(at);
            scan->long_quote = close ? NULL : scan->long_quote;
        } else if (long_quote_at(at)) {
            scan->long_quote = long_quote_at(at);
            at += strlen(scan->long_quote);
        } else if (*at == '"' || *at == '\'') {
            at = skip_string(at);
        } else if (is_name_character(*at)) {
            at = read_word(scan, at, line, before == '.');
        } else {
            read_sign(scan, at++, before);
        }
    }
}

bool fd_read_code(fd_code *code, const fd_window *window, uint32_t line) {
    const size_t index = line - window->first;
    const size_t start = index > LINES_BEFORE ? index - LINES_BEFORE : 0;
    const size_t end =
        index + LINES_AFTER < window->lines.count ? index + LINES_AFTER : window->lines.count;
    scanner scan = {.code = code, .long_quote = quote_open_at(window, start, index)};
    code->words.count = 0;
    code->statements.count = 0;
    bool is_open = false;
    for (size_t i = start; i < end; i++) {
        const char *text = window->lines.items[i];
        const uint32_t number = window->first + (uint32_t)i;
        if (!is_open) {
            scan.statement = (fd_statement){.first_word = code->words.count,
                                            .first_value = code->words.count,
                                            .first_line = number,
                                            .indent = strspn(text, " \t")};
        }
        read_line(&scan, text, number);
        is_open = i + 1 < end && (scan.depth > 0 || scan.long_quote || fd_ends_with(text, "\\"));
        scan.statement.end_word = code->words.count;
        scan.statement.last_line = number;
        const bool has_words = code->words.count > scan.statement.first_word;
        if (!is_open && has_words) {
            FD_PUSH(code->arena, code->statements, scan.statement);
        }
        if (!is_open && i >= index) {
            return has_words;
        }
    }
    return false;
}
