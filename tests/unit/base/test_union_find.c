/* Random unions, against labels that are rewritten one by one. */
#include "base/union_find.h"
#include "support/check.h"

enum { MOST_MEMBERS = 60 };

static void relabel(size_t *labels, size_t count, size_t old_label, size_t new_label) {
    for (size_t i = 0; i < count; i++) {
        labels[i] = labels[i] == old_label ? new_label : labels[i];
    }
}

static void roots_are_those_of_a_naive_labelling(void) {
    for (uint64_t trial = 0; trial < 200; trial++) {
        uint64_t seed = trial;
        fd_arena arena = {0};
        size_t count = 1 + next_random(&seed) % (MOST_MEMBERS / 2);
        fd_union_find sets = fd_union_find_of(&arena, count);
        size_t labels[MOST_MEMBERS];
        for (size_t i = 0; i < MOST_MEMBERS; i++) {
            labels[i] = i;
        }
        for (int round = 0; round < 80; round++) {
            if (count < MOST_MEMBERS && next_random(&seed) % 4 == 0) {
                CHECK(fd_add_set(&arena, &sets) == count++);
            }
            const size_t kept = next_random(&seed) % count;
            const size_t absorbed = next_random(&seed) % count;
            CHECK(fd_union(&sets, kept, absorbed) == labels[kept]);
            relabel(labels, count, labels[absorbed], labels[kept]);
            /* Only now and then, since a search shortens the paths that later ones would test. */
            for (size_t i = 0; i < count && round % 20 == 19; i++) {
                CHECK(fd_find_root(&sets, i) == labels[i]);
            }
        }
        fd_arena_free(&arena);
    }
}

int main(void) {
    RUN(roots_are_those_of_a_naive_labelling);
    return finish();
}
