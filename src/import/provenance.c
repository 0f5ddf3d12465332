/* Starts from the names in the observed statement and walks up to the function's start. An
 * assignment replaces its target by the names that it reads. The value was received if the walk
 * meets a collective that writes one of the names; a collective on another tensor does not count.
 */
#include "import/provenance.h"

#include "import/call.h"
#include "trace/op_classes.h"

#define MODULES                                                                                \
    "torch F dist comm funcol np math nn torch.nn.functional nn.functional torch.distributed " \
    "torch.linalg torch.special torch.fft"
#define WRAPPER_PREFIX "opguard_wrapped_"

enum { MOST_NAMES = 64, LONGEST_NAME = 127 };

typedef struct walk {
    const fd_code *code;
    fd_word names[MOST_NAMES];
    size_t name_count;
    fd_history history;
} walk;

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
    value = fd_word_is(&tail, "data") && tail.length < value.length ? owner_of(&value) : value;
    if (word->is_attribute || (word->follower == '=' && word->depth > 0) ||
        fd_word_is(&value, "self for in if elif else return and or not is None " MODULES)) {
        value.length = 0;
    }
    return value;
}

static bool covers(const fd_word *whole, const fd_word *part) {
    return whole->length && whole->length <= part->length &&
           memcmp(whole->text, part->text, whole->length) == 0 &&
           (whole->length == part->length || part->text[whole->length] == '.');
}

static bool is_followed(const walk *at, const fd_word *word) {
    const fd_word value = value_of(word);
    for (size_t i = 0; i < at->name_count; i++) {
        if (covers(&value, &at->names[i])) {
            return true;
        }
    }
    return false;
}

static void follow(walk *at, const fd_word *word) {
    const fd_word value = value_of(word);
    if (value.length && at->name_count < MOST_NAMES) {
        at->names[at->name_count++] = value;
    }
}

static void forget(walk *at, const fd_word *word) {
    const fd_word value = value_of(word);
    size_t kept = 0;
    for (size_t i = 0; i < at->name_count; i++) {
        if (!covers(&value, &at->names[i])) {
            at->names[kept++] = at->names[i];
        }
    }
    at->name_count = kept;
}

/* OpGuard rewrites `f(x)` as `opguard_wrapped__f(12)(f, x)`, so a comma may follow a callee. */
static bool is_collective(const fd_word *word) {
    const fd_word owner = owner_of(word);
    const fd_word tail = tail_of(word);
    const bool is_called = word->follower == '(' || (word->follower == ',' && owner.length);
    char name[LONGEST_NAME + 1] = "";
    memcpy(name, tail.text, is_called && tail.length <= LONGEST_NAME ? tail.length : 0);
    return !fd_starts_with(name, WRAPPER_PREFIX) &&
           (fd_op_is(name, FD_CALL_COLLECTIVE) ||
            (fd_is_one_of(name, "reduce gather scatter") &&
             fd_word_is(&owner, "dist comm torch.distributed accelerator self.accelerator")));
}

/* The first argument that is a tensor, or NULL. */
static const fd_word *destination_of(const fd_word *callee, const fd_word *end) {
    for (const fd_word *word = callee + 1; word < end; word++) {
        const bool is_setting =
            word[-1].follower == '=' && fd_word_is(&word[-1], "op group src dst async_op");
        if (!is_setting && value_of(word).length) {
            return word;
        }
    }
    return NULL;
}

static void receive(walk *at, const fd_word *callee) {
    fd_history *history = &at->history;
    history->role = FD_RECEIVED;
    if (history->collective_count < FD_MOST_COLLECTIVES) {
        history->collectives[history->collective_count++] = *callee;
    }
}

static bool writes_followed(const walk *at, const fd_statement *statement) {
    const fd_word *words = at->code->words.items;
    for (size_t i = statement->first_word; i < statement->first_value; i++) {
        if (words[i].depth == 0 && is_followed(at, &words[i])) {
            return true;
        }
    }
    const fd_word *first = &words[statement->first_word];
    const fd_word method = tail_of(first);
    return first->follower == '(' && is_followed(at, first) &&
           (method.text[method.length - 1] == '_' || fd_word_is(&method, "append extend"));
}

/* Returns whether the walk goes on. */
static bool visit(walk *at, const fd_statement *statement) {
    const fd_word *words = at->code->words.items;
    const fd_word *end = &words[statement->end_word];
    const bool writes = writes_followed(at, statement);
    for (const fd_word *word = &words[statement->first_value]; word < end; word++) {
        const fd_word *destination = is_collective(word) ? destination_of(word, end) : NULL;
        if (destination && (writes || is_followed(at, destination))) {
            receive(at, word);
        }
    }
    if (!writes) {
        return true;
    }
    for (size_t i = statement->first_word; i < statement->first_value; i++) {
        if (!statement->keeps_target) {
            forget(at, &words[i]);
        }
    }
    for (const fd_word *word = &words[statement->first_value]; word < end; word++) {
        follow(at, word);
    }
    return at->history.role != FD_RECEIVED;
}

static bool starts_with(const fd_code *code, size_t statement, const char *keywords) {
    return fd_word_is(&code->words.items[code->statements.items[statement].first_word], keywords);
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

fd_history fd_trace_value(const fd_code *code, const char *op, bool is_input) {
    walk at = {.code = code, .history.role = FD_LOCAL};
    const size_t last = code->statements.count - 1;
    const fd_statement *observed = &code->statements.items[last];
    const size_t start = observed->keeps_target ? observed->first_word : observed->first_value;
    for (size_t i = start; i < observed->end_word; i++) {
        const fd_word *word = &code->words.items[i];
        if (is_collective(word)) {
            receive(&at, word);
        } else if (!is_input || !names_op(word, op)) {
            follow(&at, word);
        }
    }
    size_t indent = observed->indent;
    for (size_t i = last; i-- > 0;) {
        const fd_statement *statement = &code->statements.items[i];
        const bool encloses = statement->indent < indent || i + 1 == last;
        indent = statement->indent < indent ? statement->indent : indent;
        if (encloses && starts_with(code, i, "else elif")) {
            i = skip_other_branches(code, i);
        } else if (starts_with(code, i, "def class async") || !visit(&at, statement)) {
            break;
        }
    }
    return at.history;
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
        if (word->is_attribute || (owner.length && !fd_word_is(&owner, MODULES))) {
            return false;
        }
        is_function = true;
    }
    return is_function;
}
