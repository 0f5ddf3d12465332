/* Which rank holds which parameter in one run, which copies must agree, and when they first did
 * not. The functions at the end fill the table and read it, in the order in which they are called.
 */
#ifndef FD_ANALYSIS_REPLICAS_PARAM_TABLE_H
#define FD_ANALYSIS_REPLICAS_PARAM_TABLE_H

#include "analysis/analysis.h"
#include "analysis/ops/walk.h"
#include "base/union_find.h"
#include "model/details.h"

/* A parameter's value, one tensor of its optimizer state, or a buffer of its module. */
typedef struct fd_tracked_tensor {
    fd_role role;
    const char *name;
    const char *suffix; /* "exp_avg"; "" for the parameter, and the whole name for a buffer */
    uint64_t key;       /* of the role, the suffix and the shape */
    uint64_t digest;
    int64_t step;                      /* in which it was last marked */
    const fd_fingerprint *fingerprint; /* lasts for that step */
    fd_dtype dtype;
} fd_tracked_tensor;

/* What the forward pass does with a parameter. */
typedef enum fd_usage { FD_NOT_USED, FD_ADDED, FD_NORMALISES, FD_MULTIPLIES, FD_EMBEDS } fd_usage;

/* One rank's copy, or shard, of one parameter. */
typedef struct fd_param_copy {
    struct fd_rank_params *rank_params;
    const char *name;
    const char *owner; /* the model's class, or "optimizer" */
    const fd_layout *layout;
    uint64_t key; /* of all three, and of which it is among the rank's that have the same */
    size_t id;    /* in the table's `replica_sets` */

    fd_fingerprint start;
    bool was_drawn;          /* by the default generator, which ranks often seed alike */
    bool is_trained;         /* it has had a gradient */
    uint64_t first_gradient; /* its digest */
    fd_strings reductions;   /* the process groups that that gradient came through */
    bool gradient_is_received;

    fd_usage usage;
    struct fd_param_copy *preceding_weight; /* whose product it meets before any collective */
    uint64_t expert_rank;   /* from 1, in the all-to-all that brought its input; else 0 */
    uint64_t shard_key;     /* which shard of a DTensor it is */
    int64_t local_sgd_from; /* the step from which it need not agree */

    struct fd_replica_group *group; /* NULL if it has no replica */
    bool is_declared_shard;         /* so that the report need not doubt it */
    bool is_expert;                 /* by its name or its use */
    bool is_marked_shard;           /* these two by Megatron's attributes */
    bool is_marked_shared;
    bool is_under_ddp;
    bool is_gathered; /* after each step, from the ranks that each update a part of it */
    bool has_drifted; /* since its group last agreed */
    bool is_outlier;  /* a majority has differed from it */
    FD_VECTOR(fd_tracked_tensor) tensors; /* the parameter's own first */
    uint64_t stamp;                       /* the table's, if the scan under way has met it */
} fd_param_copy;

typedef FD_VECTOR(fd_param_copy *) fd_param_copies;

/* One rank, with the parameters that it holds. */
typedef struct fd_rank_params {
    const fd_process *process;
    size_t index; /* among the table's ranks, and among a run view's traces */
    fd_param_copies copies;
    fd_map by_key;       /* indices into `copies`, from 1 */
    fd_map by_memory;    /* the same */
    fd_keys peer_keys;   /* one for each rank that it sends to or receives from */
    uint64_t join_group; /* a hash of the process group of its last Join, or 0 */
    bool has_scalar_loss;
    int64_t step;     /* the one that is being read, by its own count */
    int64_t lag;      /* how many updates the others have made without it, inside a Join */
    bool has_stepped; /* in that step */
    uint64_t stage;   /* of a pipeline, from 0 */
    uint64_t rank_in_stage;
} fd_rank_params;

/* What shows that two copies must agree. */
typedef enum fd_replica_evidence {
    FD_BY_REPLICATED_OPTION,
    FD_BY_TIED_OPTION,
    FD_BY_PLACEMENT, /* these three have mesh dimensions */
    FD_BY_OMITTED_DIMS,
    FD_BY_PLAIN_TENSOR,
    FD_BY_DDP,
    FD_BY_ZERO,
    FD_BY_DATA_PARALLEL_GROUP,
    FD_BY_MEGATRON,
    FD_BY_SAME_GRADIENT,
    FD_BY_TIED_GRADIENT,
    FD_BY_EQUAL_START, /* from here on, it is inferred from values alone */
    FD_BY_NEAR_START,
    FD_BY_TIED_START
} fd_replica_evidence;

typedef struct fd_replica_reason {
    fd_replica_evidence evidence;
    fd_strings dims;
} fd_replica_reason;

/* Two or more copies that must agree. */
typedef struct fd_replica_group {
    fd_param_copies copies; /* by rank */
    FD_VECTOR(fd_replica_reason) reasons;
    bool is_inferred;   /* some of it from values alone */
    bool param_differs; /* these two when it was last compared */
    bool any_tensor_differs;
    int64_t since; /* the step of its first drift event, or -1 */

    FD_VECTOR(fd_gap) gaps;
    int64_t gap_stride; /* in steps */
    fd_gap last_gap;
    fd_strings drifted_state; /* suffixes */
} fd_replica_group;

/* The step in which two copies of a group are first seen to differ. */
typedef struct fd_drift_event {
    fd_param_copy *sides[2]; /* first the minority's, or the lower rank's in a tie */
    int64_t step;
    int64_t own_steps[2]; /* by each side's own count */
    uint64_t tensor_key;  /* of the one that differs */
    size_t majority;      /* how many agree with the second side; 0 in a tie */

    bool is_initial;    /* it is there before any update */
    bool follows_drift; /* some group differed already, which may be its cause */
} fd_drift_event;

typedef FD_VECTOR(fd_drift_event) fd_drift_events;

/* Copies on two pipeline stages that start equal, perhaps by chance. */
typedef struct fd_possible_tie {
    const fd_param_copy *copies[2];
} fd_possible_tie;

typedef struct fd_param_table {
    fd_analysis *analysis;
    fd_arena *arena;
    FD_VECTOR(fd_rank_params *) ranks; /* ascending */
    fd_union_find replica_sets;        /* of the copies' ids */
    FD_VECTOR(fd_replica_group *) groups;
    fd_drift_events events; /* by step */
    fd_strings differing_buffers;
    FD_VECTOR(fd_possible_tie) possible_ties;
    bool uses_join;
    bool began_late; /* the recording lacks the job's first step */
    uint64_t stamp;
} fd_param_table;

/* A marked tensor of one step, and the parameter that it belongs to. */
typedef struct fd_param_mark {
    fd_param_copy *copy;
    fd_value *value;
    fd_role role;
    const char *suffix; /* as in fd_tracked_tensor */
} fd_param_mark;

typedef FD_VECTOR(fd_param_mark) fd_param_marks;

static inline int64_t fd_rank_of_copy(const fd_param_copy *copy) {
    return copy->rank_params->process->rank;
}

/* Zeros and ones are equal by chance. Only a constant has the norm of its largest element repeated.
 */
static inline bool fd_starts_constant(const fd_param_copy *copy) {
    const double flat = copy->start.max_abs * sqrt((double)copy->layout->elements);
    return !copy->start.digest ||
           fabs(flat - copy->start.norm) <= FD_CONSTANT_START_TOLERANCE * flat;
}

/* param_scan.c */

/* Brings the rank's copies up to the end of this step. A parameter that is new to the rank is added
 * to `new_copies`, or left out if that is NULL. */
void fd_scan_params(fd_param_table *table, fd_rank_params *rank_params, fd_step_graph *graph,
                    fd_param_copies *new_copies);
/* The step's marks, the parameters' own first. `new_copies` is as above. */
fd_param_marks fd_find_param_marks(fd_param_table *table, fd_rank_params *rank_params,
                                   const fd_step_graph *graph, fd_param_copies *new_copies);
uint64_t fd_tensor_key(const fd_param_mark *param_mark);
/* The marked parameter as it was before this step's training changed it. */
fd_value *fd_start_of(fd_value *mark);
/* Where to look for the gradient when no optimizer marks it: the update by hand, or NULL. */
fd_value *fd_update_by_hand(const fd_value *parameter);

/* parallelism.c */

/* Sets `usage`, `preceding_weight` and `expert_rank` of the marked copies that have no usage yet.
 */
void fd_note_usage(fd_arena *scratch, const fd_step_graph *graph,
                   const fd_param_marks *param_marks);
/* Notes whom the rank exchanges messages with in this step, and whether it has the loss. */
void fd_note_peers(fd_param_table *table, fd_rank_params *rank_params, const fd_step_graph *graph);
/* Sets every rank's `stage` and `rank_in_stage`. */
void fd_find_stages(fd_param_table *table);

/* Whether some rank has trained inside a Join. */
bool fd_uses_join(const fd_run_view *run_view);
/* Sets each rank's `step` for this update of the job, or to -1 if it sits the update out. */
void fd_line_up_joined(fd_param_table *table, fd_run_view *run_view, int64_t update);

/* replica_groups.c */

/* Groups the copies that are new in this step with each other. */
void fd_form_replica_groups(fd_param_table *table, const fd_param_copies *new_copies);
uint64_t fd_reason_key(const fd_replica_reason *reason);
/* Says in the report which of the user's rules matched nothing. */
void fd_warn_of_unused_rules(const fd_param_table *table);

/* drift.c */

/* The groups from `first` on are new: compares them as they were before this step's update. */
void fd_compare_starts(fd_param_table *table, size_t first, int64_t step);
/* Compares what the ranks that stepped have marked in this step. */
void fd_compare_step(fd_param_table *table, int64_t step);
/* Compares the parameters as the job left them, however many steps each rank made. */
void fd_compare_ends(fd_param_table *table);

/* summary.c */

/* Fills `replicated` and `unreplicated`, and warns of what could drift or could not be told. */
void fd_summarize_params(const fd_param_table *table);

#endif
