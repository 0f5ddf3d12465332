/* Cut and garbled evidence, under the sanitizers. `make fuzz` searches much further. */
#include <string.h>

#include "base/files.h"
#include "base/source_secrets.h"
#include "base/text.h"
#include "import/call.h"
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

static void nan_and_inf_count_only_as_whole_words(void) {
    CHECK(fd_mentions_not_finite("1 against NaN") && fd_mentions_not_finite("min=-inf, max=1"));
    CHECK(!fd_mentions_not_finite("nano is 1, is_inf 2") && !fd_mentions_not_finite(""));
}

/* Whether a timeline in which run B's float32 result has these bits shows it as not finite. */
static bool shows_not_finite(unsigned bits) {
    static const char format[] =
        "{\"ph\":\"X\",\"cat\":\"opguard\",\"args\":{\"run\":\"%s\",\"fn\":\"torch.sum\",\"io\":"
        "{\"outputs\":[{\"dtype\":\"float32\",\"shape\":[],\"xor_signature\":%u}]}}}";
    fd_arena arena = {0};
    const char *text = fd_format(&arena, "[%s,%s]", fd_format(&arena, format, "a", 0x3f800000U),
                                 fd_format(&arena, format, "b", bits));
    fd_report *report = explain_text(text, strlen(text));
    CHECK(report && report->findings.count == 1);
    const bool shows = report->findings.items[0].shows_not_finite;
    fd_report_free(report);
    fd_arena_free(&arena);
    return shows;
}

static void a_finding_knows_that_its_value_is_not_finite(void) {
    CHECK(shows_not_finite(0x7fc00000) && shows_not_finite(0xff800000));
    CHECK(!shows_not_finite(0x40000000));
}

int main(void) {
    RUN(nan_and_inf_count_only_as_whole_words);
    RUN(a_finding_knows_that_its_value_is_not_finite);
    RUN(cut_evidence_is_never_accepted);
    RUN(garbled_evidence_is_refused_or_read_soundly);
    RUN(source_loses_its_secrets_and_keeps_its_code);
    return finish();
}
