/* Cut and garbled evidence, under the sanitizers. `make fuzz` searches much further. */
#include <string.h>

#include "base/files.h"
#include "base/source_secrets.h"
#include "base/text.h"
#include "support/check.h"
#include "support/explain_support.h"

static const char *const samples[] = {"packet.txt", "own-packet-1.txt", "timeline.json"};

static char *load(fd_arena *arena, size_t sample, size_t *size) {
    char *text = fd_read_file(arena, fd_format(arena, FD_TEST_DATA "/evidence/%s", samples[sample]),
                              1 << 20, size);
    CHECK(text && explains_soundly(text, *size));
    return text;
}

/* From a block of its exact size, so that a read past the end is caught. */
static bool accepts(const char *text, size_t size) {
    char *copy = malloc(size);
    CHECK(copy);
    const bool accepted = explains_soundly(memcpy(copy, text, size), size);
    free(copy);
    return accepted;
}

static void cut_evidence_is_never_accepted(void) {
    for (size_t sample = 0; sample < FD_COUNT(samples); sample++) {
        fd_arena arena = {0};
        size_t size = 0;
        const char *text = load(&arena, sample, &size);
        const size_t whole = (size_t)(strrchr(text, '}') - text);
        for (size_t length = 1; length <= whole; length += 7) {
            CHECK(!accepts(text, length));
        }
        fd_arena_free(&arena);
    }
}

static void garbled_evidence_is_refused_or_read_soundly(void) {
    static const char characters[] = "0123456789-\"\\{}[],:. \nxe\xff";
    uint64_t state = 5;
    for (size_t sample = 0; sample < FD_COUNT(samples); sample++) {
        fd_arena arena = {0};
        size_t size = 0;
        char *text = load(&arena, sample, &size);
        size_t accepted = 0;
        for (int trial = 0; trial < 300; trial++) {
            char *at = text + next_random(&state) % size;
            const char original = *at;
            *at = characters[next_random(&state) % sizeof characters];
            accepted += accepts(text, size);
            *at = original;
        }
        CHECK(accepted > 30 && accepted < 270);
        fd_arena_free(&arena);
    }
}

static void source_loses_its_secrets_and_keeps_its_code(void) {
    static const char *const lines[][2] = {
        {"token = \"abcdefgh\"", "token = \"***\""},
        {"api_key: str = f'abcdefgh'  # old", "api_key: str = f'***'  # old"},
        {"os.environ[\"HF_TOKEN\"] = \"abcdefgh\"", "os.environ[\"HF_TOKEN\"] = \"***\""},
        {"# login(\"hf_abcdefghijklmnopqrstu\")", "# login(\"***\")"},
        {"get('https://me:pw@host/x')", "get('https://***@host/x')"},
        {"WANDB_API_KEY=abcdefgh python train.py", "WANDB_API_KEY=*** python train.py"},
        {"sorted(names, key=len)", NULL},
        {"def attend(query, key: Tensor, token=None):", NULL},
        {"batch[\"input_ids\"] = \"unclosed\\", NULL}};
    fd_arena arena = {0};
    for (size_t i = 0; i < FD_COUNT(lines); i++) {
        const char *expected = lines[i][1] ? lines[i][1] : lines[i][0];
        CHECK(fd_equal(fd_mask_source(&arena, lines[i][0]), expected));
    }
    fd_arena_free(&arena);
}

int main(void) {
    RUN(cut_evidence_is_never_accepted);
    RUN(garbled_evidence_is_refused_or_read_soundly);
    RUN(source_loses_its_secrets_and_keeps_its_code);
    return finish();
}
