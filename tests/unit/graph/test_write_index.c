/* The index of a storage's writes finds what going through them all would. */
#include <limits.h>

#include "graph/write_index.h"
#include "support/check.h"

enum { STORAGE = 7, PIECE = 4 };

static fd_layout layouts[PIECE + 1];

/* Writes of up to PIECE bytes, or of none. Without `chance` they lie side by side. */
static void write_pieces(fd_step_graph *graph, fd_node *node, size_t count, uint64_t *chance) {
    fd_arena *arena = &graph->step.arena;
    *node = (fd_node){.graph = graph};
    graph->values = FD_NEW(arena, fd_value, count);
    fd_access *accesses = FD_NEW(arena, fd_access, count);
    for (size_t i = 0; i < count; i++) {
        const size_t size = chance ? next_random(chance) % (PIECE + 1) : PIECE;
        layouts[size].high = (int64_t)size;
        accesses[i] =
            (fd_access){.layout = &layouts[size],
                        .storage = STORAGE,
                        .offset = (int64_t)(chance ? next_random(chance) % 200 : i * PIECE)};
        graph->values[i] = (fd_value){.access = &accesses[i],
                                      .node = node,
                                      .previous_write = i ? &graph->values[i - 1] : NULL};
    }
    fd_map_put(arena, &graph->last_old_writes, STORAGE, count);
}

static void it_finds_the_latest_overlap(void) {
    uint64_t chance = 1;
    for (size_t count = 1; count < 140; count++) {
        fd_step_graph graph = {0};
        fd_node node;
        write_pieces(&graph, &node, count, &chance);
        for (int query = 0; query < 200; query++) {
            fd_value *from = &graph.values[next_random(&chance) % count];
            fd_span wanted = {.start = (int64_t)(next_random(&chance) % 210)};
            wanted.end = wanted.start + (int64_t)(next_random(&chance) % 6);
            const fd_value *expected = from;
            while (expected && !fd_span_overlaps(wanted, fd_access_hull(expected->access))) {
                expected = expected->previous_write;
            }
            int tries = INT_MAX;
            CHECK(fd_latest_overlap(from, wanted, &tries) == expected);
        }
        fd_arena_free(&graph.step.arena);
    }
}

static void a_piece_of_a_bucket_takes_few_tries(void) {
    enum { COUNT = 10000 };
    fd_step_graph graph = {0};
    fd_node node;
    write_pieces(&graph, &node, COUNT, NULL);
    for (int64_t i = 0; i < COUNT; i++) {
        int tries = 64;
        CHECK(fd_latest_overlap(&graph.values[COUNT - 1], (fd_span){i * PIECE, (i + 1) * PIECE},
                                &tries) == &graph.values[i]);
    }
    int tries = 8;
    CHECK(!fd_latest_overlap(&graph.values[COUNT - 1], (fd_span){0, 1}, &tries) && tries <= 0);
    fd_arena_free(&graph.step.arena);
}

int main(void) {
    RUN(it_finds_the_latest_overlap);
    RUN(a_piece_of_a_bucket_takes_few_tries);
    return finish();
}
