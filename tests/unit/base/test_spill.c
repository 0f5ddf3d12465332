/* Arenas that exceed their budget, and the windows of their files. */
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/map.h"
#include "base/paging.h"
#include "base/spill.h"
#include "base/workers.h"
#include "support/check.h"

enum { MEGABYTE = 1 << 20, BUDGET = MEGABYTE, ITEMS = 300000 };

/* Returns the most that it held on the heap. */
static size_t fill_and_check(fd_spill *spill) {
    fd_arena arena = {.spill = spill};
    FD_VECTOR(size_t) vectors[3] = {0};
    FD_VECTOR(size_t *) small = {0};
    fd_map map = {0};
    size_t most = 0;
    for (size_t value = 0; value < ITEMS; value++) {
        FD_PUSH(&arena, vectors[value % 3], value);
        FD_PUSH(&arena, small, fd_copy(&arena, &value, sizeof value));
        fd_map_put(&arena, &map, value, value + 1);
        most = spill->heap_bytes > most ? spill->heap_bytes : most;
    }
    for (size_t value = 0; value < ITEMS; value++) {
        CHECK(vectors[value % 3].items[value / 3] == value && *small.items[value] == value);
        CHECK(fd_map_get(&map, value) == value + 1);
    }
    fd_arena_free(&arena);
    CHECK(arena.spill == spill && !spill->heap_bytes && !spill->file_bytes);
    return most;
}

static void the_heap_keeps_to_the_budget(void) {
    fd_spill spill = fd_new_spill(BUDGET);
    CHECK(fill_and_check(&spill) <= BUDGET && !spill.has_failed);
    fd_spill_close(&spill);
}

static void freed_parts_of_the_files_are_joined_and_used_again(void) {
    fd_spill spill = fd_new_spill(BUDGET);
    fill_and_check(&spill);
    const size_t mapped = spill.mapped_bytes;
    CHECK(mapped && spill.unused.count <= spill.files.count);
    for (int round = 0; round < 4; round++) {
        fd_arena arenas[] = {{.spill = &spill}, {.spill = &spill}};
        for (size_t i = 0; i < mapped / 2 / FD_OWN_BLOCK; i++) {
            fd_allocate(&arenas[i % 2], FD_OWN_BLOCK, 1);
        }
        fd_arena_free(&arenas[round % 2]);
        fd_arena_free(&arenas[!(round % 2)]);
    }
    CHECK(spill.mapped_bytes == mapped && spill.unused.count <= spill.files.count);
    fd_spill_close(&spill);
}

static void the_heap_does_where_no_file_can_be_made(void) {
    fd_spill spill = fd_new_spill(BUDGET);
    CHECK(setenv("TMPDIR", "missing folder", 1) == 0);
    CHECK(fill_and_check(&spill) > BUDGET && spill.has_failed);
    CHECK(unsetenv("TMPDIR") == 0);

    fd_spill_close(&spill);
    spill = fd_new_spill(BUDGET);
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_FSIZE, &limit) == 0);
    CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){MEGABYTE, limit.rlim_max}) == 0);
    CHECK(fill_and_check(&spill) > BUDGET && spill.has_failed);
    CHECK(setrlimit(RLIMIT_FSIZE, &limit) == 0);
    fd_spill_close(&spill);
}

static size_t resident_file_bytes(void) {
    FILE *status = fopen("/proc/self/status", "r");
    char line[256] = "";
    while (status && fgets(line, sizeof line, status) && strncmp(line, "RssFile:", 8) != 0) {
    }
    CHECK(status && fclose(status) == 0);
    return strtoull(line + 8, NULL, 10) << 10;
}

enum { LARGE = 96 * MEGABYTE, PAGE = 4096, THREADS = 3 };

static void number_pages(void *context, size_t first) {
    for (size_t page = first; page < LARGE / PAGE; page += THREADS) {
        memcpy((char *)context + page * PAGE, &page, sizeof page);
    }
}

static void only_some_windows_are_resident(void) {
    fd_spill spill = fd_new_spill(BUDGET);
    fd_arena arena = {.spill = &spill};
    const size_t before = resident_file_bytes();
    char *bytes = fd_take_room(&arena, LARGE, 1);
    fd_share_work(THREADS, THREADS, number_pages, bytes);
    for (size_t page = 0; page < LARGE / PAGE; page++) {
        CHECK(memcmp(bytes + page * PAGE, &page, sizeof page) == 0);
        CHECK(page % 512 || resident_file_bytes() < before + LARGE / 2);
    }
    fd_arena_free(&arena);
    fd_spill_close(&spill);
}

static void another_fault_still_ends_the_process(void) {
    fflush(stdout);
    const pid_t child = fork();
    if (!child) {
        close(STDERR_FILENO);
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        *(volatile char *)mmap(NULL, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) = 1;
        _exit(0);
    }
    int status = 0;
    CHECK(waitpid(child, &status, 0) == child && status != 0);
}

int main(void) {
    CHECK(unsetenv("TMPDIR") == 0);
    RUN(the_heap_does_where_no_file_can_be_made);
    fd_spill probe = fd_new_spill(0);
    const bool has_room = fd_spill_take(&probe, LARGE);
    fd_spill_close(&probe);
    if (!has_room) {
        puts("skipped the rest: neither /tmp nor /var/tmp is on a disk with room");
        return finish();
    }
    RUN(freed_parts_of_the_files_are_joined_and_used_again);
    RUN(the_heap_keeps_to_the_budget);
    fd_allow_paging();
    RUN(the_heap_keeps_to_the_budget);
    RUN(only_some_windows_are_resident);
    RUN(another_fault_still_ends_the_process);
    return finish();
}
