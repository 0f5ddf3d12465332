/* A secret is known by its name (`--pwd VALUE`), by its shape (`hf_...`), by its place in a URL, or
 * as the value of a secret variable. The rules lean to masking too much, but they spare what
 * training jobs are full of: hashes of commits, model names, `tokenizer` and `max_tokens`. */
#include "base/secrets.h"

#include <ctype.h>
#include <unistd.h>

#include "base/text.h"

/* Masking a shorter value everywhere would hide ordinary words and numbers. */
enum { SHORTEST_SECRET = 6, LONGEST_WORD = 63 };
/* Issued tokens are longer than this, and have more letters and digits in a row than a name has. */
enum { SHORTEST_TOKEN = 20, SHORTEST_RANDOM_RUN = 16 };

/* Whole words and endings, so that `tokenizer` and `max_tokens` stay readable. */
static bool is_secret_word(const char *word) {
    static const char *const endings[] = {"token",      "secret",      "secrets",    "password",
                                          "passwd",     "passphrase",  "apikey",     "accesskey",
                                          "credential", "credentials", "privatekey", "pwd",
                                          "passcode",   "secretkey"};
    for (size_t i = 0; i < FD_COUNT(endings); i++) {
        if (fd_ends_with(word, endings[i])) {
            return true;
        }
    }
    return fd_is_one_of(word, "key keys pass pat auth authorization bearer cookie creds dsn sig "
                              "signature webhook pw");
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
    static const char *const prefixes[] = {"ACCELERATE_",
                                           "ATEN_",
                                           "CUBLAS",
                                           "CUDA_",
                                           "CUDNN_",
                                           "DNNL_",
                                           "DS_",
                                           "FSDP_",
                                           "GLOO_",
                                           "GOMP_",
                                           "KMP_",
                                           "MKL_",
                                           "NCCL_",
                                           "NVIDIA_",
                                           "NVTE_",
                                           "OMP_",
                                           "ONEDNN_",
                                           "OPENBLAS_",
                                           "PYTORCH_",
                                           "TORCH_",
                                           "TRITON_",
                                           "TORCHINDUCTOR_",
                                           "TORCHDYNAMO",
                                           "PYTHONHASHSEED",
                                           "LD_PRELOAD",
                                           "PL_GLOBAL_SEED",
                                           "FLASH_ATTENTION_"};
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
        fd_append(&masked, "%.*s" FD_MASK, (int)(found - text), text);
    }
    fd_append(&masked, "%s", text);
    return fd_text_string(&masked);
}

static bool is_name_character(char c) { return isalnum((unsigned char)c) || c == '_' || c == '-'; }

/* Empty, with `start` NULL, if there is no secret. */
typedef struct span {
    const char *start;
    const char *end;
} span;

static bool has_prefix_in(const char *text, const char *const *prefixes) {
    while (*prefixes && !fd_starts_with(text, *prefixes)) {
        prefixes++;
    }
    return *prefixes != NULL;
}

static bool has_random_run(const char *word, size_t length) {
    size_t run = 0;
    for (size_t i = 0; i < length && run < SHORTEST_RANDOM_RUN; i++) {
        run = isalnum((unsigned char)word[i]) ? run + 1 : 0;
    }
    return run == SHORTEST_RANDOM_RUN;
}

/* Where a token that may have dots and base64 in it ends. */
static const char *token_end(const char *token) {
    while (is_name_character(*token) || (*token && strchr("./+~=", *token))) {
        token++;
    }
    return token;
}

/* A token that shows by its issuer's prefix, or by the word before it. */
static span bare_token(const char *word, size_t length) {
    static const char *const unmistakable[] = {
        "github_pat_", "glpat-", "xoxb-",  "xoxp-",     "xoxa-",     "xapp-", "sk-ant-",
        "sk-proj-",    "AIza",   "nvapi-", "dckr_pat_", "wandb_v1_", NULL};
    /* These also begin names, such as hf_model_config_overrides. */
    static const char *const ambiguous[] = {
        "hf_",  "api_org_", "sk-",  "sk_live_", "sk_test_", "rk_live_", "ghp_",  "gho_", "ghu_",
        "ghs_", "ghr_",     "AKIA", "ASIA",     "gsk_",     "npm_",     "pypi-", "dapi", NULL};
    static const char *const dotted[] = {"eyJ", "ya29.", NULL}; /* JSON Web Tokens, and Google's */
    static const char *const introducers[] = {"Bearer ", "bearer ", "Basic ", "login ", NULL};
    if (length >= SHORTEST_TOKEN &&
        (has_prefix_in(word, unmistakable) ||
         (has_prefix_in(word, ambiguous) && has_random_run(word, length)))) {
        return (span){word, word + length};
    }
    const bool is_introduced = has_prefix_in(word, introducers);
    if (!is_introduced && !has_prefix_in(word, dotted)) {
        return (span){0};
    }
    const char *start = is_introduced ? word + length + 1 : word;
    const char *end = token_end(start);
    return has_random_run(start, (size_t)(end - start)) ? (span){start, end} : (span){0};
}

/* Whether `text` begins with a name such as db.example.org. */
static bool is_domain(const char *text) {
    const char *last_dot = NULL;
    for (; is_name_character(*text) || *text == '.'; text++) {
        last_dot = *text == '.' ? text : last_dot;
    }
    return last_dot && isalpha((unsigned char)last_dot[1]);
}

/* The @ that ends a URL's credentials, or NULL. `host` is what follows "://". A password may hold
 * slashes and @, and so may a path. So the first slash is taken to end the host only if what comes
 * before it reads as one: in u:p/w@db it does not, and in example.org:1/a@b it does. */
static const char *credentials_end(const char *host, const char *end) {
    const char *slash = memchr(host, '/', (size_t)(end - host));
    slash = slash ? slash : end;
    const char *found = memrchr(host, '@', (size_t)(slash - host));
    const char *colon = *host == '[' ? NULL : memchr(host, ':', (size_t)(slash - host));
    if (!colon) {
        return found;
    }
    const bool is_port = colon + 1 < slash && colon + 1 + strspn(colon + 1, "0123456789") == slash;
    for (const char *at = slash; at < end; at++) {
        if (*at == '@' &&
            ((!found && !is_port) || (is_domain(at + 1) && !is_domain(found ? found + 1 : host)))) {
            found = at;
        }
    }
    return found;
}

/* A webhook's address is itself the credential. Gives the path after the part that marks it. */
static span webhook_path(const char *host, const char *end) {
    static const char *const marks[] = {"hook/", "hooks/", "hook.", "hooks.", "api.telegram.org/",
                                        NULL};
    for (const char *part = host, *slash; (slash = memchr(part, '/', (size_t)(end - part)));
         part = slash + 1) {
        if (has_prefix_in(part, marks) ||
            memmem(part, (size_t)(slash - part), "webhook", strlen("webhook"))) {
            return slash + 1 < end ? (span){slash + 1, end} : (span){0};
        }
    }
    return (span){0};
}

/* A URL may have both kinds, so the credentials go with a webhook's path. */
static span url_secret(const char *host) {
    const char *end = host + strcspn(host, " \t\n'\"");
    const char *credentials = credentials_end(host, end);
    const span path = webhook_path(credentials ? credentials + 1 : host, end);
    return credentials ? (span){host, path.start ? path.end : credentials} : path;
}

static const char *value_end(const char *value, bool in_quotes) {
    static const char openers[] = "'\"([";
    const char *opener = *value ? strchr(openers, *value) : NULL;
    const char *closing = opener ? strchr(value + 1, "'\")]"[opener - openers]) : NULL;
    return closing ? closing + 1 : value + strcspn(value, in_quotes ? "'" : " '\"");
}

/* The secret that a word is, or that it introduces. */
static span secret_at(const char *word, size_t length, bool in_quotes) {
    const char *after = word + length;
    if (fd_starts_with(after, "://")) {
        return url_secret(after + strlen("://"));
    }
    const span token = bare_token(word, length);
    if (token.start || !fd_is_secret_name(word, length)) {
        return token;
    }
    const char *value = after + 1;
    const bool is_option = word[0] == '-' && after[0] == ' ' && after[1] != '-';
    if (after[0] != '=' && !is_option) {
        /* A key of JSON, or a header. */
        after += after[0] == '"';
        if (after[0] != ':') {
            return (span){0};
        }
        value = after + 1 + strspn(after + 1, " ");
    }
    return (span){value, value_end(value, in_quotes)};
}

static const char *mask_words(fd_arena *arena, const char *text, bool only_tokens) {
    fd_text masked = {.arena = arena};
    const char *copied = text;
    for (const char *at = text; *at;) {
        size_t length = 0;
        while (is_name_character(at[length])) {
            length++;
        }
        span secret = {0};
        if (length) {
            secret = only_tokens ? bare_token(at, length)
                                 : secret_at(at, length, at > text && at[-1] == '\'');
        }
        if (secret.start) {
            fd_append(&masked, "%.*s" FD_MASK, (int)(secret.start - copied), copied);
            at = copied = secret.end;
        } else {
            at += length ? length : 1;
        }
    }
    if (copied == text) {
        return text;
    }
    fd_append(&masked, "%s", copied);
    return fd_text_string(&masked);
}

const char *fd_mask_tokens(fd_arena *arena, const char *text) {
    return mask_words(arena, text, true);
}

const char *fd_mask_patterns(fd_arena *arena, const char *text) {
    return mask_words(arena, text, false);
}

const char *fd_mask_secrets(fd_arena *arena, const char *text) {
    for (char **variable = environ; variable && *variable; variable++) {
        const char *equals = strchr(*variable, '=');
        const bool is_directory =
            fd_starts_with(*variable, "PWD=") || fd_starts_with(*variable, "OLDPWD=");
        if (equals && !is_directory && fd_is_secret_name(*variable, (size_t)(equals - *variable))) {
            text = mask_value(arena, text, equals + 1);
        }
    }
    return fd_format(arena, "%s", fd_mask_patterns(arena, text));
}
