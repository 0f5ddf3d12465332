/* The ops of one rank that produced a boundary's value, back to the boundaries that agree. */
#ifndef FD_ANALYSIS_BOUNDARIES_PRODUCERS_H
#define FD_ANALYSIS_BOUNDARIES_PRODUCERS_H

#include "analysis/boundaries/comparison.h"

typedef struct fd_producers {
    const fd_node *mark;
    FD_VECTOR(const fd_node *) ops; /* the latest first */
    const fd_node *last_agreeing;   /* the latest mark that they start from, or NULL */
} fd_producers;

/* `agreeing` is keyed by the addresses of marks. */
fd_producers fd_find_producers(fd_arena *arena, const fd_node *mark, const fd_map *agreeing);
/* The latest op that fits, or NULL. */
const fd_node *fd_latest_op(const fd_producers *producers, bool (*fits)(const fd_node *node));
/* Whether one of the ops wrote this piece. */
bool fd_passes_through(const fd_producers *producers, const fd_piece *piece);

bool fd_is_reduction(const fd_node *node);
/* Whether the marked value, perhaps copied or added to others, goes into a reduction. */
bool fd_is_reduced_later(fd_arena *arena, const fd_node *mark);

/* Two ops of one name and module that were given different scalars. */
typedef struct fd_scalar_pair {
    const fd_node *nodes[2]; /* NULL if there is none */
    uint32_t slot;
} fd_scalar_pair;

/* The earliest. Sizes and counts, which follow from the layout, are left out. */
fd_scalar_pair fd_find_other_scalar(fd_arena *arena, const fd_producers sides[2]);
/* The earliest op of `own` whose kind `other` lacks, and that no layout calls for; or NULL. */
const fd_node *fd_find_lone_op(fd_arena *arena, const fd_producers *own, const fd_producers *other);

#endif
