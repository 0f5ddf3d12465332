/* A boundary is a named value of one step, with all the pieces of it that each run's ranks hold. */
#ifndef FD_ANALYSIS_BOUNDARIES_BOUNDARY_H
#define FD_ANALYSIS_BOUNDARIES_BOUNDARY_H

#include <math.h>

#include "analysis/analysis.h"
#include "base/hash.h"
#include "base/text.h"
#include "graph/relative_error.h"
#include "model/location.h"

typedef struct fd_piece {
    fd_node *mark;           /* or the launch of a collective that a module returns unfinished */
    const fd_access *access; /* the mark's, or the result of that collective */
    uint32_t call;           /* how often its rank had marked this value before, in the step */
} fd_piece;

typedef FD_VECTOR(fd_piece) fd_pieces;

/* Shards that know their places, added up; or a plain tensor, which may be a part of something. */
typedef struct fd_whole {
    const fd_piece *first;
    const int64_t *shape;
    int ndim;
    double elements;
    fd_fingerprint print;
    double error; /* against the nearest whole of the other run, or NaN */
} fd_whole;

typedef FD_VECTOR(fd_whole) fd_wholes;

typedef enum fd_method {
    FD_UNCOMPARED,
    FD_BY_MAGNITUDE, /* root mean square and largest magnitude, which no way of cutting changes */
    FD_BY_SKETCH
} fd_method;

typedef struct fd_boundary {
    uint64_t key;
    fd_role role;       /* a model's output counts as a module's */
    const char *module; /* that returns it, or holds it */
    const char *name;
    size_t place;   /* in the order in which a difference would reach it */
    bool is_result; /* an outermost module returns it */
    fd_pieces pieces[2];
    /* The rest is filled by fd_measure_boundaries. */
    fd_wholes wholes[2];
    fd_method method;
    double error;
    double sizes[2]; /* the root mean square of its elements */
    double typical;  /* that of all state of its kind, or 0 */
    bool is_noise;   /* it differs only by what an optimizer made of rounding */
} fd_boundary;

typedef FD_VECTOR(fd_boundary *) fd_boundaries;

/* What lasts for the whole comparison. */
typedef struct fd_match {
    fd_analysis *analysis;
    fd_arena *scratch;      /* lasts for one step */
    int guide;              /* the run that is simpler, and gives the order and the names */
    bool cuts_differ;       /* the two runs spread their tensors over ranks differently */
    bool guide_deals_batch; /* its ranks have been given different inputs */
    bool has_loss;
    double tolerance;
    double rounding; /* the relative error that one step of rounding explains */
    fd_map aliases;  /* by rank and module; indices into `alias_names`, from 1 */
    fd_strings alias_names;
} fd_match;

/* choices.c: opens the last attempt of each run. The report must have its scope. */
fd_match fd_open_match(fd_analysis *analysis);

/* gather.c: the boundaries of a step that every rank has, by place. */
fd_boundaries fd_gather_boundaries(fd_match *match, int64_t step);

/* names.c: ranks may call a module by a name of their own, as pipeline stages often do. */
void fd_learn_aliases(fd_match *match, int64_t step);
/* The guide's name for a module of this rank; NULL if that cannot be told. */
const char *fd_common_name(const fd_match *match, const fd_rank_trace *trace, const char *module);

/* wholes.c: empty unless every piece has a fingerprint, and the shards leave no gap. */
fd_wholes fd_assemble(fd_arena *arena, const fd_pieces *pieces);

/* gauge.c */
void fd_measure_boundaries(fd_match *match, const fd_boundaries *all);
/* The error if one run's wholes are terms of a sum or a mean, or NaN. */
double fd_error_as_terms(const fd_boundary *boundary);
/* Whether B's value is a multiple of A's within `bar`, and by what factor; else NaN. */
double fd_common_factor(const fd_boundary *boundary, double bar);
/* Whether the run's wholes differ from each other by more than `bar`. */
bool fd_is_spread(const fd_boundary *boundary, int side, double bar);

/* start.c: step s of B is step s + offset of A, going by their parameters; 0 if none is found. */
int64_t fd_offset_across_layouts(fd_match *match);

/* "up.weight" is held by "up". */
static inline const char *fd_parent_name(fd_arena *arena, const char *name) {
    const char *dot = strrchr(name, '.');
    return fd_copy_string(arena, name, dot ? (size_t)(dot - name) : 0);
}

static inline bool fd_is_forward(const fd_boundary *boundary) {
    return boundary->role == FD_MODEL_INPUT || boundary->role == FD_MODULE_OUTPUT;
}

static inline bool fd_agrees(const fd_boundary *boundary, double bar) {
    return boundary->method != FD_UNCOMPARED && boundary->error <= bar;
}

static inline bool fd_disagrees(const fd_boundary *boundary, double bar) {
    return boundary->method != FD_UNCOMPARED && boundary->error > bar;
}

static inline fd_node *fd_first_mark(const fd_boundary *boundary, int side) {
    return boundary->pieces[side != 0].items[0].mark;
}

#endif
