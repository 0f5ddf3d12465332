/* Each line is split into strings and the code between them, with no more parsing than that, so a
 * damaged or foreign file does no harm. A little is carried from line to line, for a value in
 * brackets or triple quotes that spans several. */
#include "base/source_secrets.h"

#include <ctype.h>
#include <strings.h>

#include "base/secrets.h"
#include "base/text.h"

enum { SHORTEST_SECRET = 6, SHORTEST_TOKEN = 20 };
/* A bracket in prose may never be closed, and must not cost the rest of the file its strings. */
enum { MOST_LINES_IN_BRACKETS = 8 };

typedef struct masker {
    fd_arena *arena;
    const char *(*mask_text)(fd_arena *arena, const char *text);
    fd_text out;
    int depth; /* of the brackets that hold a secret, as in auth=(user, password) */
    int lines_in_brackets;
    bool is_continued;     /* the line before ended in `token = \` or `token = (` */
    bool is_secret_option; /* a string such as "--api-key" has come, and no other option since */
    bool is_in_private_key;
    const char *block_end; /* what ends the secret that fills these lines, or NULL */
} masker;

typedef struct name {
    const char *start;
    size_t length;
} name;

static bool is_name_character(char c) { return isalnum((unsigned char)c) || c == '_' || c == '-'; }

static bool looks_like_token(const char *text, size_t length) {
    static const char *const prefixes[] = {"hf_",  "sk-",   "ghp_",  "github_pat_", "glpat-",
                                           "AKIA", "xoxb-", "xoxp-", "Bearer "};
    for (size_t i = 0; i < FD_COUNT(prefixes) && length >= SHORTEST_TOKEN; i++) {
        if (fd_starts_with(text, prefixes[i])) {
            return true;
        }
    }
    return false;
}

/* The name that a value is given to, as in `token = "`, `token: str = "`, `["TOKEN"] = "`,
 * `"token": "` and `getenv("TOKEN", "`. */
static name name_before(const char *line, const char *value) {
    const char *end = value;
    for (;;) {
        while (end > line && strchr(" =:,]\"'", end[-1])) {
            end--;
        }
        const char *start = end;
        while (start > line && is_name_character(start[-1])) {
            start--;
        }
        const size_t length = (size_t)(end - start);
        const bool is_filler = (length == 1 && end == value && *value != '(' && *value != '[') ||
                               (length == strlen("str") && fd_starts_with(start, "str"));
        if (!is_filler) {
            return (name){start, length};
        }
        end = start;
    }
}

static bool name_ends_with(name given, const char *ending) {
    const size_t length = strlen(ending);
    return given.length >= length &&
           strncasecmp(given.start + given.length - length, ending, length) == 0;
}

/* Unlike `key` and `token`, these mean nothing else in a training script. So whatever they are
 * given is masked, however short, and in brackets too. */
static bool is_password_name(name given) {
    static const char *const endings[] = {"auth",       "creds",    "credential", "credentials",
                                          "login",      "password", "passwd",     "pwd",
                                          "passphrase", "secret",   "api_key",    "api_keys"};
    for (size_t i = 0; i < FD_COUNT(endings); i++) {
        if (name_ends_with(given, endings[i])) {
            return true;
        }
    }
    return false;
}

/* A docstring's lines have no quote marks, and may show how the job is launched. */
static bool reads_as_command(const char *code) {
    const char *equals = strchr(code, '=');
    return strstr(code, "://") || strstr(code, "--") ||
           (equals && equals > code && isupper((unsigned char)equals[-1]));
}

static const char *string_end(const char *quote) {
    const char *at = quote + 1;
    while (*at && *at != *quote) {
        at += *at == '\\' && at[1] ? 2 : 1;
    }
    return at;
}

static void append(masker *state, const char *text) {
    fd_append_bytes(&state->out, text, strlen(text));
}

/* Follows the brackets of the code from `start` to the next string or comment, and returns that. */
static const char *mask_code(masker *state, const char *line, const char *start) {
    const char *end = start;
    for (; *end && *end != '"' && *end != '\''; end++) {
        /* A comment is often code that was set aside, so it is masked in the same way. */
        if (*end == '#' && end > start && end[-1] == ' ') {
            break;
        }
        if (*end == '(' || *end == '[') {
            state->depth += state->depth || is_password_name(name_before(line, end));
        } else if ((*end == ')' || *end == ']') && state->depth) {
            state->depth--;
        }
    }
    const char *code = fd_copy_string(state->arena, start, (size_t)(end - start));
    append(state, reads_as_command(code) ? state->mask_text(state->arena, code)
                                         : fd_mask_tokens(state->arena, code));
    return end;
}

static bool is_given_to_secret(const masker *state, const char *line, const char *quote,
                               size_t length) {
    const name given = name_before(line, quote);
    const bool is_default = state->is_secret_option && name_ends_with(given, "default");
    const bool is_named =
        given.length ? fd_is_secret_name(given.start, given.length) : state->is_continued;
    return (length && (state->depth || is_default || (is_named && is_password_name(given)))) ||
           (length >= SHORTEST_SECRET && is_named);
}

/* Returns what follows the string. */
static const char *mask_string(masker *state, const char *line, const char *quote) {
    const char *triple = *quote == '"' ? "\"\"\"" : "'''";
    if (fd_starts_with(quote, triple) && !strstr(quote + 3, triple)) {
        const name given = name_before(line, quote);
        const bool is_assigned =
            given.start[given.length + strspn(given.start + given.length, " ")] == '=';
        if (is_assigned && fd_is_secret_name(given.start, given.length)) {
            state->block_end = triple;
            fd_append(&state->out, "%s%s", triple, quote[3] ? FD_MASK : "");
            return quote + strlen(quote);
        }
    }
    const char *end = string_end(quote);
    const size_t length = (size_t)(end - quote - 1);
    const char *content = fd_copy_string(state->arena, quote + 1, length);
    const bool is_option = fd_starts_with(content, "--");
    const bool is_secret = looks_like_token(content, length) ||
                           (strstr(content, "PRIVATE KEY-----") && strstr(content, "\\n")) ||
                           is_given_to_secret(state, line, quote, length);
    state->is_secret_option =
        is_option ? fd_is_secret_name(content, length) : state->is_secret_option;
    fd_append_bytes(&state->out, quote, 1);
    append(state, is_secret ? FD_MASK : state->mask_text(state->arena, content));
    fd_append_bytes(&state->out, end, *end != '\0');
    return end + (*end != '\0');
}

/* Whether the line ends in `NAME = \` or `NAME = (`. A plural more likely opens a list of keys. */
static bool continues_secret(const char *line) {
    const size_t length = strlen(line);
    if (length < 2 || !strchr("\\(", line[length - 1]) || !strchr(" =", line[length - 2])) {
        return false;
    }
    const name given = name_before(line, line + length - 1);
    return fd_is_secret_name(given.start, given.length) && !name_ends_with(given, "s");
}

/* The body of a private key has no name or prefix, only long lines of base64. */
static bool is_base64_line(const char *line) {
    line += strspn(line, " \t\"'");
    const char *end = line;
    while (isalnum((unsigned char)*end) || (*end && strchr("+/=", *end))) {
        end++;
    }
    return end > line && !end[strspn(end, " \"'\\n,")];
}

static void mask_line(masker *state, const char *line) {
    const char *at = line;
    if (state->block_end) {
        at = strstr(line, state->block_end);
        append(state, at == line ? "" : FD_MASK);
        if (!at) {
            return;
        }
        append(state, state->block_end);
        at += strlen(state->block_end);
        state->block_end = NULL;
    } else if (state->is_in_private_key && is_base64_line(line)) {
        append(state, FD_MASK);
        return;
    }
    while (*(at = mask_code(state, line, at))) {
        at = *at == '#' ? at : mask_string(state, line, at);
    }
    state->is_in_private_key = strstr(line, "-----BEGIN") && strstr(line, "PRIVATE KEY");
    state->is_continued = continues_secret(line);
    state->lines_in_brackets = state->depth ? state->lines_in_brackets + 1 : 0;
    state->depth = state->lines_in_brackets < MOST_LINES_IN_BRACKETS ? state->depth : 0;
}

const char *fd_mask_source(fd_arena *arena, const char *line) {
    masker state = {.arena = arena, .mask_text = fd_mask_secrets, .out.arena = arena};
    mask_line(&state, line);
    return fd_text_string(&state.out);
}

const char *fd_mask_source_file(fd_arena *arena, const char *text) {
    masker state = {.arena = arena, .mask_text = fd_mask_patterns, .out.arena = arena};
    while (*text) {
        const size_t length = strcspn(text, "\r\n");
        const size_t breaks = strspn(text + length, "\r\n");
        mask_line(&state, fd_copy_string(arena, text, length));
        fd_append_bytes(&state.out, text + length, breaks);
        text += length + breaks;
    }
    return fd_text_string(&state.out);
}
