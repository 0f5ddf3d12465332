#include "base/secrets.h"

#include <ctype.h>
#include <unistd.h>

#include "base/text.h"

#define MASK "***"

/* Masking a shorter value everywhere would hide ordinary words and numbers. */
enum { SHORTEST_SECRET = 6, LONGEST_WORD = 63 };

/* Whole words and endings, so that `tokenizer` and `max_tokens` stay readable. */
static bool is_secret_word(const char *word) {
    static const char *const endings[] = {"token",      "secret",      "secrets",   "password",
                                          "passwd",     "passphrase",  "apikey",    "accesskey",
                                          "credential", "credentials", "privatekey"};
    for (size_t i = 0; i < FD_COUNT(endings); i++) {
        if (fd_ends_with(word, endings[i])) {
            return true;
        }
    }
    return fd_is_one_of(word, "key keys pass pat auth authorization bearer cookie creds dsn sig "
                              "signature webhook");
}

bool fd_is_secret_name(const char *name, size_t length) {
    char word[LONGEST_WORD + 1];
    size_t used = 0;
    for (size_t i = 0; i <= length; i++) {
        if (i < length && isalpha((unsigned char)name[i]) && used < LONGEST_WORD) {
            word[used++] = (char)tolower((unsigned char)name[i]);
            continue;
        }
        word[used] = '\0';
        if (used && is_secret_word(word)) {
            return true;
        }
        used = 0;
    }
    return false;
}

bool fd_is_relevant_variable(const char *name, size_t length) {
    static const char *const prefixes[] = {
        "ACCELERATE_", "ATEN_",          "CUBLAS",      "CUDA_",
        "CUDNN_",      "DNNL_",          "DS_",         "FSDP_",
        "GLOO_",       "GOMP_",          "KMP_",        "MKL_",
        "NCCL_",       "NVIDIA_",        "NVTE_",       "OMP_",
        "ONEDNN_",     "OPENBLAS_",      "PYTORCH_",    "TORCH_",
        "TRITON_",     "TORCHINDUCTOR_", "TORCHDYNAMO", "PYTHONHASHSEED",
        "LD_PRELOAD",  "PL_GLOBAL_SEED"};
    for (size_t i = 0; i < FD_COUNT(prefixes); i++) {
        if (fd_starts_with(name, prefixes[i])) {
            return !fd_is_secret_name(name, length);
        }
    }
    return false;
}

static const char *mask_value(fd_arena *arena, const char *text, const char *secret) {
    if (strlen(secret) < SHORTEST_SECRET || !strstr(text, secret)) {
        return text;
    }
    fd_text masked = {.arena = arena};
    for (const char *found; (found = strstr(text, secret)); text = found + strlen(secret)) {
        fd_append(&masked, "%.*s" MASK, (int)(found - text), text);
    }
    fd_append(&masked, "%s", text);
    return fd_text_string(&masked);
}

static bool is_name_character(char c) { return isalnum((unsigned char)c) || c == '_' || c == '-'; }

/* If a secret follows the name at `name`, where it starts; else NULL. */
static const char *secret_after(const char *name, size_t length) {
    const char *after = name + length;
    if (fd_starts_with(after, "://")) {
        const size_t authority = strcspn(after + 3, "/ '\"");
        return memchr(after + 3, '@', authority) ? after + 3 : NULL;
    }
    const bool is_option = name[0] == '-' && after[0] == ' ' && after[1] != '-';
    if (!fd_is_secret_name(name, length)) {
        return NULL;
    }
    if (after[0] == '=' || is_option) {
        return after + 1;
    }
    /* A key of JSON, or a header. */
    after += after[0] == '"';
    return after[0] == ':' ? after + 1 + strspn(after + 1, " ") : NULL;
}

static const char *secret_end(const char *secret, bool in_url, bool in_quotes) {
    if (in_url) {
        return memrchr(secret, '@', strcspn(secret, "/ '\""));
    }
    const char *closing = *secret == '\'' || *secret == '"' ? strchr(secret + 1, *secret) : NULL;
    return closing ? closing + 1 : secret + strcspn(secret, in_quotes ? "'" : " '\"");
}

const char *fd_mask_secrets(fd_arena *arena, const char *text) {
    for (char **variable = environ; variable && *variable; variable++) {
        const char *equals = strchr(*variable, '=');
        if (equals && fd_is_secret_name(*variable, (size_t)(equals - *variable))) {
            text = mask_value(arena, text, equals + 1);
        }
    }
    fd_text masked = {.arena = arena};
    for (const char *at = text; *at;) {
        size_t length = 0;
        while (is_name_character(at[length])) {
            length++;
        }
        const char *secret = length ? secret_after(at, length) : NULL;
        const char *kept_end = secret ? secret : at + (length ? length : 1);
        fd_append_bytes(&masked, at, (size_t)(kept_end - at));
        if (secret) {
            fd_append(&masked, MASK);
            at =
                secret_end(secret, fd_starts_with(at + length, "://"), at > text && at[-1] == '\'');
        } else {
            at = kept_end;
        }
    }
    return fd_text_string(&masked);
}
