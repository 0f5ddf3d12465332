/* Tells from quoted Python whether a value has just been through a collective. The walk starts with
 * the names in the observed statement, and goes up to the start of the function. An assignment
 * replaces its target by the names that it reads. The value was received if the walk meets a
 * collective that writes one of the names.
 *
 *     1  dist.all_reduce(total)     writes `total`, which is followed: received
 *     2  dist.all_reduce(count)     another tensor: it does not count
 *     3  norm = total ** 0.5        follow `total` in place of `norm`
 *     4  log(norm)                  observed: follow `norm`
 *
 * The source is only scanned into statements of dotted names. It cannot be parsed, because a window
 * starts anywhere, even inside a docstring, and may have lost its indentation. */
#include <ctype.h>

#include "base/assert.h"
#include "base/text.h"
#include "import/call.h"
#include "import/provenance.h"
#include "trace/op_classes.h"

/* Scanning. */

/* These bound the work for each rank. */
enum { LINES_BEFORE = 60, LINES_AFTER = 20, MOST_WORDS = 200, LONGEST_KEYWORD = 31 };

typedef struct scanner {
    fd_code *code;
    fd_statement statement;
    int depth;
    const char *long_quote; /* the triple quote that is open, or NULL */
} scanner;

/* Whether the word is one of the space-separated `words`. */
static bool word_is(const fd_word *word, const char *words) {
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

/* A window may start inside a docstring. It does if its first triple quote ends a line and follows
 * none of `:=(,`, after which a string would open. Returns that quote, or NULL. */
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
    if (count && statement->first_value == statement->first_word && word_is(&word, "in") &&
        word_is(&code->words.items[statement->first_word], "for")) {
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

/* The walk. */

#define MODULES                                                                                \
    "torch F dist comm funcol np math nn torch.nn.functional nn.functional torch.distributed " \
    "torch.linalg torch.special torch.fft"

enum { MOST_NAMES = 64, LONGEST_NAME = 127 };

typedef struct name_walk {
    const fd_code *code;
    fd_word names[MOST_NAMES];
    size_t name_count;
    fd_value_history history;
} name_walk;

/* `a.b` of `a.b.c`; empty if there is no dot. */
static fd_word owner_of(const fd_word *word) {
    const char *dot = memrchr(word->text, '.', word->length);
    fd_word owner = *word;
    owner.length = dot ? (size_t)(dot - word->text) : 0;
    return owner;
}

/* `c` of `a.b.c` */
static fd_word tail_of(const fd_word *word) {
    const size_t owner = owner_of(word).length;
    fd_word tail = *word;
    tail.text += owner ? owner + 1 : 0;
    tail.length -= owner ? owner + 1 : 0;
    return tail;
}

static bool names_op(const fd_word *word, const char *op) {
    const fd_word tail = tail_of(word);
    return tail.length == strlen(op) && memcmp(tail.text, op, tail.length) == 0;
}

/* The variable that a word reads; empty if it reads none. */
static fd_word value_of(const fd_word *word) {
    fd_word value = word->follower == '(' ? owner_of(word) : *word;
    const fd_word tail = tail_of(&value);
    value = word_is(&tail, "data") && tail.length < value.length ? owner_of(&value) : value;
    if (word->is_attribute || (word->follower == '=' && word->depth > 0) ||
        word_is(&value, "self for in if elif else return and or not is None " MODULES)) {
        value.length = 0;
    }
    return value;
}

static bool covers(const fd_word *whole, const fd_word *part) {
    return whole->length && whole->length <= part->length &&
           memcmp(whole->text, part->text, whole->length) == 0 &&
           (whole->length == part->length || part->text[whole->length] == '.');
}

static bool is_followed(const name_walk *walk, const fd_word *word) {
    const fd_word value = value_of(word);
    for (size_t i = 0; i < walk->name_count; i++) {
        if (covers(&value, &walk->names[i])) {
            return true;
        }
    }
    return false;
}

static void follow(name_walk *walk, const fd_word *word) {
    const fd_word value = value_of(word);
    if (value.length && walk->name_count < MOST_NAMES) {
        walk->names[walk->name_count++] = value;
    }
}

static void forget(name_walk *walk, const fd_word *word) {
    const fd_word value = value_of(word);
    size_t kept = 0;
    for (size_t i = 0; i < walk->name_count; i++) {
        if (!covers(&value, &walk->names[i])) {
            walk->names[kept++] = walk->names[i];
        }
    }
    walk->name_count = kept;
}

/* OpGuard rewrites `f(x)` as `opguard_wrapped__f(12)(f, x)`, so a comma may follow a callee. */
static bool is_collective(const fd_word *word) {
    const fd_word owner = owner_of(word);
    const fd_word tail = tail_of(word);
    const bool is_called = word->follower == '(' || (word->follower == ',' && owner.length);
    char name[LONGEST_NAME + 1] = "";
    memcpy(name, tail.text, is_called && tail.length <= LONGEST_NAME ? tail.length : 0);
    return !fd_starts_with(name, FD_WRAPPER_PREFIX) &&
           (fd_op_is(name, FD_CALL_COLLECTIVE) ||
            (fd_is_one_of(name, "reduce gather scatter") &&
             word_is(&owner, "dist comm torch.distributed accelerator self.accelerator")));
}

/* The first argument that is a tensor, or NULL. */
static const fd_word *destination_of(const fd_word *callee, const fd_word *end) {
    for (const fd_word *word = callee + 1; word < end; word++) {
        const bool is_setting =
            word[-1].follower == '=' && word_is(&word[-1], "op group src dst async_op");
        if (!is_setting && value_of(word).length) {
            return word;
        }
    }
    return NULL;
}

static void receive(name_walk *walk, const fd_word *callee) {
    fd_value_history *history = &walk->history;
    history->role = FD_RECEIVED;
    if (history->collective_count < FD_MOST_COLLECTIVES) {
        history->collectives[history->collective_count++] = *callee;
    }
}

static bool writes_followed(const name_walk *walk, const fd_statement *statement) {
    const fd_word *words = walk->code->words.items;
    for (size_t i = statement->first_word; i < statement->first_value; i++) {
        if (words[i].depth == 0 && is_followed(walk, &words[i])) {
            return true;
        }
    }
    const fd_word *first = &words[statement->first_word];
    const fd_word method = tail_of(first);
    return first->follower == '(' && is_followed(walk, first) &&
           (method.text[method.length - 1] == '_' || word_is(&method, "append extend"));
}

/* Takes the walk over one statement, and returns whether it goes on. */
static bool visit(name_walk *walk, const fd_statement *statement) {
    const fd_word *words = walk->code->words.items;
    const fd_word *end = &words[statement->end_word];
    const bool writes = writes_followed(walk, statement);
    for (const fd_word *word = &words[statement->first_value]; word < end; word++) {
        const fd_word *destination = is_collective(word) ? destination_of(word, end) : NULL;
        if (destination && (writes || is_followed(walk, destination))) {
            receive(walk, word);
        }
    }
    if (!writes) {
        return true;
    }
    for (size_t i = statement->first_word; i < statement->first_value; i++) {
        if (!statement->keeps_target) {
            forget(walk, &words[i]);
        }
    }
    for (const fd_word *word = &words[statement->first_value]; word < end; word++) {
        follow(walk, word);
    }
    return walk->history.role != FD_RECEIVED;
}

static bool starts_with(const fd_code *code, size_t statement, const char *keywords) {
    return word_is(&code->words.items[code->statements.items[statement].first_word], keywords);
}

/* From an `else` that the observed line is under, back to its `if`: what lies between did not run.
 */
static size_t skip_other_branches(const fd_code *code, size_t branch) {
    const size_t indent = code->statements.items[branch].indent;
    while (branch > 0 &&
           (code->statements.items[branch].indent > indent || !starts_with(code, branch, "if"))) {
        branch--;
    }
    return branch;
}

fd_value_history fd_trace_value(const fd_code *code, const char *op, bool is_input) {
    FD_ASSERT(code->statements.count > 0);
    name_walk walk = {.code = code, .history.role = FD_LOCAL};
    const size_t last = code->statements.count - 1;
    const fd_statement *observed = &code->statements.items[last];
    const size_t start = observed->keeps_target ? observed->first_word : observed->first_value;
    for (size_t i = start; i < observed->end_word; i++) {
        const fd_word *word = &code->words.items[i];
        if (is_collective(word)) {
            receive(&walk, word);
        } else if (!is_input || !names_op(word, op)) {
            follow(&walk, word);
        }
    }
    size_t indent = observed->indent;
    for (size_t i = last; i-- > 0;) {
        const fd_statement *statement = &code->statements.items[i];
        const bool encloses = statement->indent < indent || i + 1 == last;
        indent = statement->indent < indent ? statement->indent : indent;
        if (encloses && starts_with(code, i, "else elif")) {
            i = skip_other_branches(code, i);
        } else if (starts_with(code, i, "def class async") || !visit(&walk, statement)) {
            break;
        }
    }
    return walk.history;
}

bool fd_calls_function(const fd_code *code, const char *op) {
    const fd_statement *observed = &code->statements.items[code->statements.count - 1];
    bool is_function = false;
    for (size_t i = observed->first_value; i < observed->end_word; i++) {
        const fd_word *word = &code->words.items[i];
        const fd_word owner = owner_of(word);
        if (!names_op(word, op)) {
            continue;
        }
        if (word->is_attribute || (owner.length && !word_is(&owner, MODULES))) {
            return false;
        }
        is_function = true;
    }
    return is_function;
}
