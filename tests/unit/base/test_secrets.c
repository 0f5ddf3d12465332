/* Each kind of secret, beside the harmless text that is most like it. All values are made up. */
#include "base/secrets.h"
#include "base/source_secrets.h"
#include "base/text.h"
#include "support/check.h"

#define RANDOM "Zq81mXo4Tb7Lw2Kd9Rv5"

static fd_arena arena;

/* NULL as the second of a pair says that the text stays as it is. */
static void check_all(const char *(*mask)(fd_arena *, const char *), const char *const (*cases)[2],
                      size_t count) {
    for (size_t i = 0; i < count; i++) {
        const char *expected = cases[i][1] ? cases[i][1] : cases[i][0];
        const char *masked = mask(&arena, cases[i][0]);
        if (!fd_equal(masked, expected)) {
            fprintf(stderr, "%s\nbecame\n%s\n", cases[i][0], masked);
        }
        CHECK(fd_equal(masked, expected));
        CHECK(fd_equal(mask(&arena, masked), masked));
    }
}

static void commands_lose_each_kind(void) {
    static const char *const cases[][2] = {
        {"train.py hf_" RANDOM " --hub=ghp_" RANDOM, "train.py *** --hub=***"},
        {"x glpat-aB3-dE6_gH9-jK2_mN5 eyJ" RANDOM ".e30.c2ln x", "x *** *** x"},
        {"wandb login 0123456789abcdef0123456789abcdef01234567", "wandb login ***"},
        {"hf_model_config_overrides hf_Llama-3-8B-Instruct sk-learn-baseline-large", NULL},
        {"--revision 0123456789abcdef0123456789abcdef01234567 login node", NULL},
        {"--pwd a --db-pw=b DBPWD=c x", "--pwd *** --db-pw=*** DBPWD=*** x"},
        {"auth=(me, it) x", "auth=*** x"},
        {"mysql://me:a/b@db/x", "mysql://***@db/x"},
        {"mysql://me:/ab@db", "mysql://***@db"},
        {"mysql://me:12/ab@db.invalid/x", "mysql://***@db.invalid/x"},
        {"mysql://me:a@b/c@db.invalid/x@y", "mysql://***@db.invalid/x@y"},
        {"http://localhost:80/model@v1.0 http://[::1]:80/a@b hf://data/set@main", NULL},
        {"https://hooks.chat.invalid/services/a/b x", "https://hooks.chat.invalid/*** x"},
        {"https://chat.invalid/api/webhooks/1/b", "https://chat.invalid/api/webhooks/***"},
        {"https://me:it@a.webhook.invalid/b", "https://***"},
        {"https://docs.invalid/notes/hooks.html", NULL},
        {"/home/someone/train.py /home/earlier", NULL}};
    CHECK(!setenv("PWD", "/home/someone", 1) && !setenv("OLDPWD", "/home/earlier", 1));
    check_all(fd_mask_secrets, cases, FD_COUNT(cases));
}

static void files_lose_each_kind(void) {
    static const char *const cases[][2] = {
        {"get(url, auth=(\"me\", \"it\"), tag=\"a\")",
         "get(url, auth=(\"***\", \"***\"), tag=\"a\")"},
        {"HTTPBasicAuth(name(), 'it'), 'a'", "HTTPBasicAuth(name(), '***'), 'a'"},
        {"auth = (\r\n  user,\r\n  'it',\r\n)\r\nx = 'a'",
         "auth = (\r\n  user,\r\n  '***',\r\n)\r\nx = 'a'"},
        {"password = 'it'", "password = '***'"},
        {"token = (\n  'abcdefgh'\n)\n'abcdefgh'", "token = (\n  '***'\n)\n'abcdefgh'"},
        {"secret = '''ab\ncd\nef'''\nx = 1\n", "secret = '''***\n***\n***'''\nx = 1\n"},
        {"-----BEGIN PRIVATE KEY-----\nab+/\ncd==\n-----END\nx",
         "-----BEGIN PRIVATE KEY-----\n***\n***\n-----END\nx"},
        {"add('--api-key', default='ab')\nadd('--name', default='ab')",
         "add('--api-key', default='***')\nadd('--name', default='ab')"},
        {"run it with hf_" RANDOM "  # or ghp_" RANDOM, "run it with ***  # or ***"},
        {"see ftp://me:a#b@host", "see ftp://***@host"},
        {"keys = ['input_ids', 'labels']\nkeys = (\n  'input_ids',\n)", NULL},
        {"token = tokenizer('some words')\neos_token = '</s>'", NULL},
        {"sorted(rows, key=lambda row: row['length'])", NULL},
        {"def f(key):\n  '''Some words\n  and more.'''", NULL},
        {"name = 'in-the-environment'", NULL}};
    CHECK(!setenv("SAMPLE_TOKEN", "in-the-environment", 1));
    check_all(fd_mask_source_file, cases, FD_COUNT(cases));
}

static size_t count_lines(const char *text) {
    size_t count = 0;
    for (; *text; text++) {
        count += *text == '\n';
    }
    return count;
}

static void any_file_keeps_its_line_numbers(void) {
    static const char *const pieces[] = {
        "auth", "token", "=",      " ",      "'",     "\"",   "'''",
        "(",    ")",     "\\",     "\n",     "#",     "a://", "@",
        ":",    "/",     "hooks.", "login ", "--pwd", RANDOM, "-----BEGIN PRIVATE KEY-----"};
    uint64_t seed = 5;
    for (size_t trial = 0; trial < 20000; trial++) {
        fd_text text = {.arena = &arena};
        for (size_t count = next_random(&seed) % 14; count > 0; count--) {
            fd_append(&text, "%s", pieces[next_random(&seed) % FD_COUNT(pieces)]);
        }
        /* On the heap, where the sanitizer sees a read past its end. */
        char *exact = strdup(fd_text_string(&text));
        const char *masked = fd_mask_source_file(&arena, exact);
        CHECK(count_lines(masked) == count_lines(exact));
        CHECK(fd_equal(masked, exact) || strstr(masked, FD_MASK));
        CHECK(fd_equal(fd_mask_secrets(&arena, exact), exact) ||
              strstr(fd_mask_secrets(&arena, exact), FD_MASK));
        free(exact);
        fd_arena_free(&arena);
    }
}

int main(void) {
    RUN(commands_lose_each_kind);
    RUN(files_lose_each_kind);
    RUN(any_file_keeps_its_line_numbers);
    return finish();
}
