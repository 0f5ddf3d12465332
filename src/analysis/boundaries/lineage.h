/* The ops between a boundary that differs and those before it that agree. */
#ifndef FD_ANALYSIS_BOUNDARIES_LINEAGE_H
#define FD_ANALYSIS_BOUNDARIES_LINEAGE_H

#include "analysis/boundaries/boundary.h"

typedef struct fd_lineage {
    const fd_node *mark;
    FD_VECTOR(const fd_node *) ops; /* the latest first */
    const fd_node *last_agreeing;   /* the latest mark that they start from, or NULL */
} fd_lineage;

/* `agreeing` holds the addresses of marks. */
fd_lineage fd_trace_lineage(fd_arena *arena, const fd_node *mark, const fd_map *agreeing);
/* The latest op that fits, or NULL. */
const fd_node *fd_latest_op(const fd_lineage *lineage, bool (*fits)(const fd_node *node));

/* Whether one of its ops wrote this piece. */
bool fd_passes_through(const fd_lineage *lineage, const fd_piece *piece);

static inline bool fd_draws(const fd_node *node) { return node->op->draw != NULL; }
bool fd_is_reduction(const fd_node *node);
/* Whether the marked value, perhaps copied or added to others, goes into a reduction. */
bool fd_is_reduced_later(fd_arena *arena, const fd_node *mark);

/* Two ops of one name and place that were given different scalars. */
typedef struct fd_scalar_pair {
    const fd_node *nodes[2]; /* NULL if there is none */
    uint32_t slot;
} fd_scalar_pair;

/* The earliest. Sizes and counts, which follow from the layout, are left out. */
fd_scalar_pair fd_find_other_scalar(fd_arena *arena, const fd_lineage sides[2]);
/* The earliest op of a kind that the other lineage lacks, and that no layout calls for; or NULL. */
const fd_node *fd_find_lone_op(fd_arena *arena, const fd_lineage *own, const fd_lineage *other);

#endif
