/* A page points into the one that faces it, so the two always go together. */
#include "align/memory.h"

#include <stdlib.h>

enum { DEFAULT_MEGABYTES = 256, MOST_MEGABYTES = 1 << 30, BYTES_FOR_A_RECORD = 600, MOST_FAR = 64 };

fd_status fd_memory_budget(size_t *bytes, fd_error *error) {
    const char *text = getenv("FIRSTDIFF_MEMORY_MB");
    const bool is_set = text && *text;
    const unsigned long long megabytes = is_set ? strtoull(text, NULL, 10) : DEFAULT_MEGABYTES;
    if (is_set && (strspn(text, "0123456789") != strlen(text) || megabytes > MOST_MEGABYTES)) {
        return FD_FAIL(error, FD_INVALID,
                       "FIRSTDIFF_MEMORY_MB is '%.40s'; set it to a whole number of megabytes, "
                       "such as 1000, or unset it",
                       text);
    }
    *bytes = (size_t)megabytes << 20;
    return FD_OK;
}

size_t fd_page_bytes(const fd_step_entry *entry) {
    return entry && !entry->is_dropped ? entry->op_count * BYTES_FOR_A_RECORD : 0;
}

static void forget_what_goes(const fd_page *page) {
    for (size_t i = 0; i < page->value_count; i++) {
        fd_value *value = &page->values[i];
        value->ancestry = NULL;
        if (value->downstream && !value->downstream->node->page->stays) {
            value->downstream = NULL;
        }
    }
}

static void free_those_that_go(fd_cohort *cohort) {
    size_t kept = 0;
    for (size_t i = 0; i < cohort->loaded.count; i++) {
        fd_page *page = cohort->loaded.items[i];
        // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): no listed page is NULL
        if (page->stays) {
            cohort->loaded.items[kept++] = page;
        } else {
            fd_shelf_of(page->track, page->entry)->page = NULL;
            fd_arena arena = page->step.arena;
            fd_arena_free(&arena);
        }
    }
    cohort->loaded.count = kept;
}

/* The pages of both cohorts, one after another; NULL beyond the last. */
static fd_page *page_at(fd_cohort *const cohorts[2], size_t index) {
    const size_t first_count = cohorts[0]->loaded.count;
    if (index < first_count) {
        return cohorts[0]->loaded.items[index];
    }
    return cohorts[1] && index - first_count < cohorts[1]->loaded.count
               ? cohorts[1]->loaded.items[index - first_count]
               : NULL;
}

static void drop_pages(fd_cohort *const cohorts[2]) {
    for (size_t i = 0; page_at(cohorts, i); i++) {
        fd_page *page = page_at(cohorts, i);

        if (page->stays) {
            forget_what_goes(page);
        }
    }
    for (int side = 0; side < 2 && cohorts[side]; side++) {
        free_those_that_go(cohorts[side]);
    }
}

void fd_cohort_close(fd_cohort *cohort) {
    for (size_t i = 0; i < cohort->loaded.count; i++) {
        cohort->loaded.items[i]->stays = false;
    }
    free_those_that_go(cohort);
}

void fd_cohort_release(fd_cohort *cohort, fd_cohort *other) {
    fd_cohort *const cohorts[] = {cohort, other};
    for (size_t i = 0; page_at(cohorts, i); i++) {
        fd_page *page = page_at(cohorts, i);
        page->stays = page->track->is_pinned;
    }
    drop_pages(cohorts);
}

/* Earlier steps that are read again and again, such as the one that loaded frozen weights. */
typedef struct far_steps {
    int64_t numbers[MOST_FAR];
    size_t count;
} far_steps;

static bool is_among(const far_steps *far, int64_t number) {
    for (size_t i = 0; i < far->count; i++) {
        if (far->numbers[i] == number) {
            return true;
        }
    }
    return false;
}

void fd_cohort_trim(fd_cohort *cohort, fd_cohort *other, int64_t current_step) {
    fd_cohort *const cohorts[] = {cohort, other};
    far_steps far = {.count = 0};
    size_t bytes = 0;
    size_t used_bytes = 0;
    for (size_t i = 0; page_at(cohorts, i); i++) {
        fd_page *page = page_at(cohorts, i);

        if (page->was_used && page->number < current_step - 1 && far.count < MOST_FAR &&
            !is_among(&far, page->number)) {
            far.numbers[far.count++] = page->number;
        }
        bytes += page->step.arena.bytes;
        used_bytes += page->was_used ? page->step.arena.bytes : 0;
        page->was_used = false;
    }
    /* Well within the budget, since memory that is used again soon is still in the CPU's cache. */
    if (bytes <= cohort->budget / 16) {
        return;
    }
    far.count = used_bytes <= cohort->budget ? far.count : 0;
    for (size_t i = 0; page_at(cohorts, i); i++) {
        fd_page *page = page_at(cohorts, i);

        page->stays = page->number == current_step || page->number == current_step + 1 ||
                      is_among(&far, page->number);
    }
    drop_pages(cohorts);
}
