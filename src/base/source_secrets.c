#include "base/source_secrets.h"

#include <ctype.h>

#include "base/secrets.h"
#include "base/text.h"

enum { SHORTEST_SECRET = 6, SHORTEST_TOKEN = 20 };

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

/* As in `token = "`, `token: str = "`, `["TOKEN"] = "`, `"token": "` and `getenv("TOKEN", "`. */
static bool follows_secret_name(const char *line, const char *quote) {
    const char *end = quote;
    for (;;) {
        while (end > line && strchr(" =:,]\"'", end[-1])) {
            end--;
        }
        const char *start = end;
        while (start > line && is_name_character(start[-1])) {
            start--;
        }
        const size_t length = (size_t)(end - start);
        const bool is_filler = (length == 1 && end == quote) ||
                               (length == strlen("str") && fd_starts_with(start, "str"));
        if (!is_filler) {
            return fd_is_secret_name(start, length);
        }
        end = start;
    }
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

const char *fd_mask_source(fd_arena *arena, const char *line) {
    fd_text masked = {.arena = arena};
    for (const char *at = line;;) {
        const char *code = fd_copy_string(arena, at, strcspn(at, "\"'#"));
        at += strlen(code);
        fd_append(&masked, "%s", reads_as_command(code) ? fd_mask_secrets(arena, code) : code);
        if (!*at) {
            return fd_text_string(&masked);
        }
        /* A comment is often code that was set aside. */
        if (*at == '#') {
            fd_append_bytes(&masked, at++, 1);
            continue;
        }
        const char *end = string_end(at);
        const size_t length = (size_t)(end - at - 1);
        const bool is_secret = looks_like_token(at + 1, length) ||
                               (length >= SHORTEST_SECRET && follows_secret_name(line, at));
        fd_append(&masked, "%c%s%.1s", *at,
                  is_secret ? "***" : fd_mask_secrets(arena, fd_copy_string(arena, at + 1, length)),
                  end);
        at = end + (*end != '\0');
    }
}
