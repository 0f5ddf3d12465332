/* Disjoint sets of the numbers from 0. The caller picks which root survives a union, since a root
 * usually stands for its set: the earliest origin, or the lowest rank. */
#ifndef FD_BASE_UNION_FIND_H
#define FD_BASE_UNION_FIND_H

#include "base/arena.h"

/* All zeros has no members. */
typedef struct fd_union_find {
    FD_VECTOR(size_t) parents;
} fd_union_find;

/* Each of `count` members starts in a set of its own. */
fd_union_find fd_union_find_of(fd_arena *arena, size_t count);
/* Adds a member in a set of its own, and returns its number. */
size_t fd_add_set(fd_arena *arena, fd_union_find *sets);
size_t fd_find_root(const fd_union_find *sets, size_t member);
/* Joins two sets under the root of `kept`, and returns that root. */
size_t fd_union(fd_union_find *sets, size_t kept, size_t absorbed);

#endif
