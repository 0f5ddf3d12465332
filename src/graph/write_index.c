/* Going back through a bucket's writes one by one would make a step's time grow with the square of
 * its parameters. So a storage that needs it gets a binary tree, whose leaves are its writes in
 * order and whose nodes hold the hull of all below them. Pieces are mostly written in the order of
 * their places, and then a search passes over whole branches. */
#include "graph/write_index.h"

#include "base/assert.h"

enum { WRITES_TRIED_IN_TURN = 3 };

typedef struct fd_write_index {
    fd_value **writes;
    size_t count;
    size_t first_leaf;
    fd_span *hulls; /* the root is 1, and the children of i are 2i and 2i + 1 */
} fd_write_index;

static fd_span joined(fd_span a, fd_span b) {
    if (a.start >= a.end || b.start >= b.end) {
        return a.start < a.end ? a : b;
    }
    return (fd_span){a.start < b.start ? a.start : b.start, a.end > b.end ? a.end : b.end};
}

static fd_write_index build_index(fd_arena *arena, fd_value *last) {
    fd_write_index index = {.first_leaf = 1};
    for (const fd_value *write = last; write; write = write->previous_write) {
        index.count++;
    }
    while (index.first_leaf < index.count) {
        index.first_leaf *= 2;
    }
    index.writes = FD_NEW(arena, fd_value *, index.count);
    index.hulls = FD_NEW(arena, fd_span, 2 * index.first_leaf);
    size_t place = index.count;
    for (fd_value *write = last; write; write = write->previous_write) {
        index.writes[--place] = write;
        index.hulls[index.first_leaf + place] = fd_access_hull(write->access);
    }
    for (size_t i = index.first_leaf; i-- > 1;) {
        index.hulls[i] = joined(index.hulls[2 * i], index.hulls[2 * i + 1]);
    }
    return index;
}

static const fd_write_index *index_for(const fd_value *write) {
    fd_step_graph *graph = write->node->graph;
    fd_arena *arena = &graph->step.arena;
    const uint64_t storage = write->access->storage;
    uint64_t number = fd_map_get(&graph->indexed_storages, storage);
    if (!number) {
        const fd_write_index index = build_index(arena, fd_last_write(graph, storage));
        FD_PUSH(arena, graph->write_indexes, index);
        number = graph->write_indexes.count;
        fd_map_put(arena, &graph->indexed_storages, storage, number);
    }
    return &graph->write_indexes.items[number - 1];
}

static size_t place_of(const fd_write_index *index, const fd_value *write) {
    size_t low = 0;
    for (size_t left = index->count; left > 1; left -= left / 2) {
        low += index->writes[low + left / 2] <= write ? left / 2 : 0;
    }
    FD_ASSERT(index->writes[low] == write);
    return low;
}

static fd_value *search_index(const fd_value *write, fd_span wanted, int *tries) {
    const fd_write_index *index = index_for(write);
    for (size_t at = index->first_leaf + place_of(index, write); at && --*tries > 0;) {
        if (!fd_span_overlaps(wanted, index->hulls[at])) {
            /* On to the largest branch that ends where this one begins. */
            at = (at >> __builtin_ctzll(at)) - 1;
        } else if (at < index->first_leaf) {
            at = 2 * at + 1;
        } else {
            return index->writes[at - index->first_leaf];
        }
    }
    return NULL;
}

fd_value *fd_latest_overlap(fd_value *write, fd_span wanted, int *tries) {
    for (int i = 0; write && --*tries > 0; i++, write = write->previous_write) {
        if (fd_span_overlaps(wanted, fd_access_hull(write->access))) {
            return write;
        }
        if (i == WRITES_TRIED_IN_TURN) {
            return search_index(write, wanted, tries);
        }
    }
    return NULL;
}
