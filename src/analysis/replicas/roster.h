/* Who holds which parameter in one run, and who must agree with whom. */
#ifndef FD_ANALYSIS_REPLICAS_ROSTER_H
#define FD_ANALYSIS_REPLICAS_ROSTER_H

#include "analysis/analysis.h"

/* A parameter's value, one tensor of its optimizer state, or a buffer of its module. */
typedef struct fd_quantity {
    fd_role role;
    const char *name;
    const char *suffix; /* "exp_avg"; "" for the parameter, and the whole name for a buffer */
    uint64_t key;       /* of the role, the suffix and the shape */
    uint64_t digest;
    int64_t step;                /* in which it was last marked */
    const fd_fingerprint *print; /* lasts for that step */
    fd_dtype dtype;
} fd_quantity;

/* What the forward pass does with a parameter. */
typedef enum fd_usage { FD_NOT_USED, FD_ADDED, FD_NORMALISES, FD_MULTIPLIES, FD_EMBEDS } fd_usage;

/* One rank's copy, or shard, of one parameter. */
typedef struct fd_holding {
    struct fd_member *member;
    const char *name;
    const char *owner;
    const fd_layout *layout;
    uint64_t key; /* of all three, and of which it is among the rank's that have the same */

    fd_fingerprint start;
    bool was_drawn;          /* by the default generator, which ranks often seed alike */
    bool is_trained;         /* it has had a gradient */
    uint64_t first_gradient; /* its digest */
    fd_strings reductions;   /* the process groups that that gradient came through */
    bool gradient_is_received;

    fd_usage usage;
    struct fd_holding *follows; /* the weight whose product it meets before any collective does */
    uint64_t route;             /* not 0 if its input was dealt out by an all-to-all */
    uint64_t piece;             /* which shard of a DTensor it is */

    struct fd_holding *leader; /* towards the root of those that it is known to agree with */
    struct fd_family *family;  /* NULL if it has no replica */
    bool is_declared_shard;    /* so that the report need not doubt it */
    bool is_marked_shard;      /* these two by Megatron's attributes */
    bool is_marked_shared;
    bool is_under_ddp;
    bool is_gathered; /* after each step, from the ranks that each update a part of it */
    bool has_parted;
    bool was_outvoted;
    FD_VECTOR(fd_quantity) quantities; /* the parameter's own first */
    uint64_t stamp;
} fd_holding;

typedef FD_VECTOR(fd_holding *) fd_holdings;

typedef struct fd_member {
    const fd_process *process;
    size_t index; /* among the roster's members, and among a run view's traces */
    fd_holdings holdings;
    fd_map by_key;    /* indices into `holdings`, from 1 */
    fd_map by_memory; /* the same */
    fd_keys links;    /* a key for each rank that it sends to or receives from */
    bool has_scalar_loss;
    bool has_stepped; /* in the step that is being read */
    uint64_t stage;   /* of a pipeline, from 0 */
    uint64_t seat;    /* which rank of that stage it is */
} fd_member;

/* Holdings that must agree. */
typedef struct fd_family {
    fd_holdings holdings; /* by rank */
    fd_strings reasons;
    bool is_inferred; /* from values alone */
    bool is_apart;    /* the parameter differed when it was last compared */
    bool has_any_apart;
    int64_t since; /* or -1 */

    FD_VECTOR(fd_gap) gaps;
    int64_t gap_stride; /* in steps */
    fd_gap last_gap;
    fd_strings drifted_state; /* suffixes */
} fd_family;

/* The step in which two holdings of a family are first seen to differ. */
typedef struct fd_birth {
    fd_holding *sides[2]; /* first the minority's, or the lower rank's in a tie */
    int64_t step;
    uint64_t quantity; /* the key of the one that differs */
    size_t majority;   /* how many agree with the second side; 0 in a tie */
    bool is_initial;   /* it is there before any update */
    bool follows_drift;
} fd_birth;

typedef struct fd_roster {
    fd_analysis *analysis;
    fd_arena *arena;
    FD_VECTOR(fd_member *) members; /* by rank */
    FD_VECTOR(fd_family *) families;
    FD_VECTOR(fd_birth) births; /* by step */
    fd_strings differing_buffers;
    fd_strings doubted_ties; /* sentences */
    bool began_late;
    uint64_t stamp;
} fd_roster;

static inline int64_t fd_holder(const fd_holding *holding) {
    return holding->member->process->rank;
}

/* Zeros and ones are equal by chance. */
static inline bool fd_starts_constant(const fd_holding *holding) {
    const double flat = holding->start.max_abs * sqrt((double)holding->layout->elements);
    return !holding->start.digest || fabs(flat - holding->start.norm) <= 1e-3 * flat;
}

/* Each rank has experts of its own, under the same names, and ranks often seed them alike. */
static inline bool fd_is_expert(const fd_holding *holding) {
    return holding->route || (strstr(holding->name, "expert") && !strstr(holding->name, "shared"));
}

/* Such as an optimizer's own float32 copy of a weight. */
static inline bool fd_is_outside_models(const fd_holding *holding) {
    return fd_equal(holding->owner, "optimizer");
}

#endif
