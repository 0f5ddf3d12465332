/* Chooses the steps and ranks to draw, and moves from one to the next. */
#include "report/view/sampler.h"

#include <stdbool.h>
#include <stdlib.h>

enum { LONGEST_WORD = 240 };

void fd_sampler_move(fd_sampler *sampler, fd_sample_point point, fd_rank_trace *traces[2]) {
    fd_arena_free(&sampler->scratch);
    for (int side = 0; side < 2; side++) {
        fd_run_view_close(&sampler->run_views[side]);
        traces[side] = fd_find_rank(&sampler->run_views[side].traces, point.ranks[side]);
    }
    for (int side = 0; side < 2; side++) {
        if (traces[side]) {
            traces[side]->partner = traces[1 - side];
        }
    }
}

const char *fd_intern(fd_sampler *sampler, const char *text) {
    const uint64_t key = fd_hash_string(text);
    if (!fd_map_get(&sampler->words, key)) {
        const char *cut = strlen(text) > LONGEST_WORD ? "..." : "";
        FD_PUSH(&sampler->arena, sampler->interned,
                fd_report_format(sampler->report, "%.*s%s", LONGEST_WORD, text, cut));
        fd_map_put(&sampler->arena, &sampler->words, key, sampler->interned.count);
    }
    return sampler->interned.items[fd_map_get(&sampler->words, key) - 1];
}

typedef struct choice {
    bool *is_taken;
    size_t count;
    size_t room;
} choice;

static int by_value(const void *a, const void *b) {
    const int64_t x = *(const int64_t *)a;
    const int64_t y = *(const int64_t *)b;
    return (x > y) - (x < y);
}

void fd_sort_numbers(fd_numbers *numbers) {
    if (!numbers->count) {
        return;
    }
    qsort(numbers->items, numbers->count, sizeof *numbers->items, by_value);
    size_t kept = 1;
    for (size_t i = 1; i < numbers->count; i++) {
        if (numbers->items[i] != numbers->items[kept - 1]) {
            numbers->items[kept++] = numbers->items[i];
        }
    }
    numbers->count = kept;
}

/* An index that has wrapped below 0 is out of range too. */
static void take(choice *chosen, size_t index) {
    if (chosen->room && index < chosen->count && !chosen->is_taken[index]) {
        chosen->is_taken[index] = true;
        chosen->room--;
    }
}

static size_t index_of(const fd_numbers *all, int64_t number) {
    const int64_t *found = bsearch(&number, all->items, all->count, sizeof number, by_value);
    return found ? (size_t)(found - all->items) : SIZE_MAX;
}

/* What follows an origin says more than what comes before it. */
static void take_around(choice *chosen, size_t centre, size_t count) {
    const size_t room_after = chosen->room > count ? chosen->room - count : 0;
    for (size_t far = 1; far <= 3 * chosen->count && chosen->room > room_after; far++) {
        take(chosen, centre + far - 1);
        if (far % 3 == 0 && chosen->room > room_after) {
            take(chosen, centre - far / 3);
        }
    }
}

fd_numbers fd_sample_numbers(fd_arena *arena, const fd_numbers *all, const fd_numbers *keys,
                             size_t most, size_t nearby) {
    if (all->count <= most) {
        return *all;
    }
    choice chosen = {FD_NEW(arena, bool, all->count), all->count, most};
    for (size_t i = 0; i < keys->count; i++) {
        take(&chosen, index_of(all, keys->items[i]));
    }
    const size_t centre = keys->count ? index_of(all, keys->items[0]) : 0;
    take_around(&chosen, centre < all->count ? centre : 0, nearby);
    const size_t spread = chosen.room;
    for (size_t i = 0; i < spread; i++) {
        take(&chosen, (all->count - 1) - i * (all->count - 1) / (spread > 1 ? spread - 1 : 1));
    }
    fd_numbers sample = {0};
    for (size_t i = 0; i < all->count; i++) {
        if (chosen.is_taken[i]) {
            FD_PUSH(arena, sample, all->items[i]);
        }
    }
    return sample;
}
