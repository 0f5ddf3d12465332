/* The ops of one rank that produced a boundary's value, back to the boundaries that agree. */
#ifndef FD_ANALYSIS_BOUNDARIES_PRODUCERS_H
#define FD_ANALYSIS_BOUNDARIES_PRODUCERS_H

#include "analysis/boundaries/comparison.h"
#include "graph/dataflow.h"

typedef struct fd_producers {
    const fd_node *mark;
    FD_VECTOR(const fd_node *) ops; /* the latest first */
    const fd_node *last_agreeing;   /* the latest mark that they start from, or NULL */
} fd_producers;

/* Set-up has the ops that made constants, such as a table of angles, and also many that do not
 * matter. */
typedef enum fd_reach { FD_WITHIN_STEP, FD_INTO_SETUP } fd_reach;

/* `agreeing` is keyed by the addresses of marks. */
fd_producers fd_find_producers(fd_arena *arena, const fd_node *mark, const fd_map *agreeing,
                               fd_reach reach);
/* The first floating-point tensor that the op writes, or NULL. */
const fd_access *fd_float_result(const fd_node *node);
/* Adds the ops whose results the other run has too, within `threshold`. Returns whether any has. */
bool fd_add_matching_ops(fd_arena *arena, const fd_producers sides[2], double threshold,
                         fd_map *agreeing);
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
    uint32_t slots[2];
} fd_scalar_pair;

bool fd_has_comparable_scalars(const fd_node *node);
bool fd_scalars_conflict(fd_arena *arena, const fd_node *node, const fd_argument *a,
                         const fd_argument *b);
/* Outside a module, a factor may be one over the number of ranks or of microbatches. */
bool fd_may_be_share(const fd_node *node, const fd_argument *a, const fd_argument *b);
/* The earliest. Sizes and counts, which follow from the layout, are left out. */
fd_scalar_pair fd_find_other_scalar(fd_arena *arena, const fd_producers sides[2]);
/* Two ops of one module, of any names, with constants that are near and that the other run lacks:
 * a hand-written attention's factor against a fused one's `scale`. */
fd_scalar_pair fd_find_near_constant(const fd_producers sides[2]);
/* The earliest op of `own` whose kind `other` lacks, and that no layout calls for; or NULL. */
const fd_node *fd_find_lone_op(fd_arena *arena, const fd_producers *own, const fd_producers *other);

/* Whether the runs' last matrix products take square matrices with the same elements, in another
 * order. It then fills `products`. */
bool fd_find_reordered_matrix(fd_arena *arena, const fd_producers sides[2],
                              const fd_node *products[2]);

/* What an op does to the input that its result is nearest to. Both are NaN if none has its size. */
typedef struct fd_op_change {
    double error;
    double gain; /* the log of the ratio of the norms */
} fd_op_change;

fd_op_change fd_change_by(fd_flow *flow, const fd_node *node);
/* Whether the op takes one tensor, and mostly just scales it. */
bool fd_is_rescaling(const fd_node *node, fd_op_change change);

/* An op whose result is nearly its input, such as `x * 1.01` or `loss + 1e-4 * z`. */
typedef struct fd_small_change {
    const fd_node *node; /* NULL if there is none */
    double size;         /* relative to its input; for a gain, the factor */
    bool is_gain;
    bool is_rescaling;
} fd_small_change;

/* The one that best accounts for a boundary's error, or for its gain from side 0 to side 1. */
fd_small_change fd_find_small_change(fd_arena *arena, const fd_producers sides[2], double error,
                                     double gain);

/* diagnose.c */

typedef struct fd_boundary_fault {
    fd_finding finding;
    const fd_node *node; /* the op or mark that the finding is at */
    fd_producers producers[2];
    bool may_be_rounding; /* no rule explains it, and an op on the way can amplify rounding */
} fd_boundary_fault;

/* Those of each run's first piece, back to the boundaries that have been judged to pass. */
void fd_find_both_producers(fd_layout_comparison *comparison, const fd_boundaries *all,
                            const fd_boundary *boundary, fd_producers sides[2]);
/* `boundary` is the first of `all` to differ. One agrees if its error is within `threshold`. */
fd_boundary_fault fd_diagnose_boundary(fd_layout_comparison *comparison, const fd_boundaries *all,
                                       const fd_boundary *boundary, double threshold);

#endif
