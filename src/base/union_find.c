#include "base/union_find.h"

#include "base/assert.h"

fd_union_find fd_union_find_of(fd_arena *arena, size_t count) {
    fd_union_find sets = {0};
    while (sets.parents.count < count) {
        fd_add_set(arena, &sets);
    }
    return sets;
}

size_t fd_add_set(fd_arena *arena, fd_union_find *sets) {
    const size_t member = sets->parents.count;
    FD_PUSH(arena, sets->parents, member);
    return member;
}

/* Halves the path as it goes, which changes no set. */
size_t fd_find_root(const fd_union_find *sets, size_t member) {
    FD_ASSERT(member < sets->parents.count);
    size_t *parents = sets->parents.items;
    while (parents[member] != member) {
        parents[member] = parents[parents[member]];
        member = parents[member];
    }
    return member;
}

size_t fd_union(fd_union_find *sets, size_t kept, size_t absorbed) {
    const size_t root = fd_find_root(sets, kept);
    sets->parents.items[fd_find_root(sets, absorbed)] = root;
    return root;
}
