/* Arenas, vectors, maps and the masking of secrets. */
#include "base/map.h"
#include "base/number_set.h"
#include "base/secrets.h"
#include "base/text.h"
#include "support/check.h"

static fd_arena arena;

static void allocations_are_zeroed_aligned_and_apart(void) {
    uint8_t *blocks[300];
    size_t sizes[FD_COUNT(blocks)];
    uint64_t seed = 1;
    for (size_t i = 0; i < FD_COUNT(blocks); i++) {
        sizes[i] = next_random(&seed) % (i % 3 ? 100 : 20000);
        blocks[i] = FD_NEW(&arena, uint8_t, sizes[i]);
        CHECK((uintptr_t)blocks[i] % 16 == 0);
        for (size_t at = 0; at < sizes[i]; at++) {
            CHECK(blocks[i][at] == 0);
        }
        memset(blocks[i], (uint8_t)i, sizes[i]);
    }
    for (size_t i = 0; i < FD_COUNT(blocks); i++) {
        CHECK(!sizes[i] || (blocks[i][0] == (uint8_t)i && blocks[i][sizes[i] - 1] == (uint8_t)i));
    }
}

static void vectors_that_grow_in_turns_keep_their_items(void) {
    FD_VECTOR(size_t) vectors[3] = {0};
    for (size_t value = 0; value < 90000; value++) {
        FD_PUSH(&arena, vectors[value % 3], value);
    }
    for (size_t value = 0; value < 90000; value++) {
        CHECK(vectors[value % 3].items[value / 3] == value);
    }
}

static fd_status ask_for_too_much(void *context, fd_error *error) {
    if (context) {
        *(fd_status *)context = fd_catch_oom(ask_for_too_much, NULL, error);
    }
    fd_allocate(&arena, SIZE_MAX / 2, 4);
    return FD_OK;
}

static void running_out_of_memory_returns_to_the_innermost_guard(void) {
    fd_status inner = FD_OK;
    fd_error error;
    CHECK(fd_catch_oom(ask_for_too_much, &inner, &error) == FD_NO_MEMORY && inner == FD_NO_MEMORY);
    CHECK(strstr(error.message, "out of memory"));
}

static void a_map_agrees_with_an_array(void) {
    static uint64_t expected[5000];
    fd_map map = {0};
    uint64_t seed = 2;
    for (size_t trial = 0; trial < 40000; trial++) {
        const size_t index = next_random(&seed) % FD_COUNT(expected);
        const uint64_t key = (uint64_t)index << 40;
        CHECK(fd_map_get(&map, key) == expected[index]);
        const uint64_t value = next_random(&seed) | 1;
        CHECK(fd_map_put(&arena, &map, key, value) == expected[index]);
        expected[index] = value;
        if (trial == 30000) {
            fd_map_clear(&map);
            memset(expected, 0, sizeof expected);
        }
    }
}

static void secrets_are_masked_and_the_rest_is_kept(void) {
    static const char *const cases[][2] = {
        {"train.py --hf-token abc --lr 3", "train.py --hf-token *** --lr 3"},
        {"--apiKey=abc wandb.password=abc x", "--apiKey=*** wandb.password=*** x"},
        {"--secret 'a b' x", "--secret *** x"},
        {"'--secret=a b' x", "'--secret=***' x"},
        {"'{\"token\": \"a b\", \"lr\": 1}'", "'{\"token\": ***, \"lr\": 1}'"},
        {"-H 'Authorization: Bearer abc' x", "-H 'Authorization: ***' x"},
        {"git+https://me:p@ss@example.org/a@b", "git+https://***@example.org/a@b"},
        {"https://example.org/x?sig=abc", "https://example.org/x?sig=***"},
        {"run-from-the-environment-2", "run-***-2"},
        {"--tokenizer gpt2 --max_tokens 8 --use-auth --fast", NULL},
        {"tcp://example.org:1/a@b short", NULL},
        {"--token", NULL},
        {"", NULL}};
    CHECK(!setenv("SAMPLE_TOKEN", "from-the-environment", 1) && !setenv("SAMPLE_KEY", "short", 1));
    for (size_t i = 0; i < FD_COUNT(cases); i++) {
        CHECK(fd_equal(fd_mask_secrets(&arena, cases[i][0]), cases[i][cases[i][1] != NULL]));
    }
}

static void masking_survives_any_text(void) {
    static const char *const pieces[] = {"--key", "=", " ", "'", "\"", "://", "@", ":", "x", "/"};
    uint64_t seed = 3;
    for (size_t trial = 0; trial < 5000; trial++) {
        fd_text text = {.arena = &arena};
        for (size_t count = next_random(&seed) % 9; count > 0; count--) {
            fd_append(&text, "%s", pieces[next_random(&seed) % FD_COUNT(pieces)]);
        }
        /* On the heap, where the sanitizer sees a read past its end. */
        char *exact = strdup(fd_text_string(&text));
        const char *masked = fd_mask_secrets(&arena, exact);
        CHECK(fd_equal(masked, exact) || strstr(masked, "***"));
        free(exact);
    }
}

static void only_variables_that_bear_on_numerics_are_kept(void) {
    CHECK(fd_is_relevant_variable("NCCL_ALGO=Ring", 9));
    CHECK(!fd_is_relevant_variable("NCCL_API_KEY=x", 12) && !fd_is_relevant_variable("HOME=/", 4));
}

static void a_set_has_just_the_numbers_that_were_added(void) {
    fd_number_set set = {0};
    for (uint64_t number = UINT64_MAX - 299; number != 300; number += 3) {
        fd_set_add(&arena, &set, number);
    }
    for (uint64_t i = 0; i < 700; i++) {
        CHECK(fd_set_has(&set, UINT64_MAX - 299 + i) == (i < 600 && i % 3 == 0));
    }
}

int main(void) {
    RUN(a_set_has_just_the_numbers_that_were_added);
    RUN(allocations_are_zeroed_aligned_and_apart);
    RUN(vectors_that_grow_in_turns_keep_their_items);
    RUN(running_out_of_memory_returns_to_the_innermost_guard);
    RUN(a_map_agrees_with_an_array);
    RUN(secrets_are_masked_and_the_rest_is_kept);
    RUN(masking_survives_any_text);
    RUN(only_variables_that_bear_on_numerics_are_kept);
    fd_arena_free(&arena);
    return finish();
}
