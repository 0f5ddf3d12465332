/* What the wording of each type of finding needs. A finding's type says which of these it has. */
#ifndef FD_MODEL_DETAILS_H
#define FD_MODEL_DETAILS_H

#include "base/text.h"
#include "model/env_diff.h"
#include "model/finding.h"
#include "model/imported_evidence.h"
#include "model/scope.h"

/* What the findings of the walk say, beyond where they are. Arrays of two are by side. */

typedef enum fd_permutation_hint {
    FD_NO_PERMUTATION_HINT,
    FD_LOOKS_PERMUTED,
    FD_LOOKS_UNPERMUTED
} fd_permutation_hint;

typedef struct fd_memory_details {
    bool is_read_by_mark; /* it is state at the step's end, which no op reads */
    bool has_changed[2];  /* where a digest shows that */
    bool may_be_shared_with_numpy;
    fd_permutation_hint permutation;
} fd_memory_details;

/* Why two generators are in different states. Where several fit, the first is named. */
typedef enum fd_generator_event {
    FD_OTHER_SEED,
    FD_RESEEDED,
    FD_REDRAWN_IN_RECOMPUTATION,
    FD_EXTRA_DRAWS,
    FD_UNEVEN_DRAW,
    FD_STATE_RESTORED,
    FD_UNSEEN_EVENT
} fd_generator_event;

typedef struct fd_generator_details {
    fd_generator_event event;
    const char *op; /* the reseed, the first extra draw or the uneven draw */
    uint64_t seeds[2];
    size_t extra_draws;
    bool may_be_more; /* the search for them gave up */
    bool is_in_loader;
    bool is_default;
} fd_generator_details;

typedef enum fd_data_source {
    FD_DATA_FROM_OUTSIDE,
    FD_DATA_FROM_LOADER,
    FD_DATA_FROM_PROCESS,
    FD_DATA_FROM_PYTHON
} fd_data_source;

typedef struct fd_data_details {
    fd_data_source source;
    bool is_one_sided; /* the other side computes it */
} fd_data_details;

typedef struct fd_argument_details {
    const char *name;
    const char *values[2]; /* "0.1" or "[2, 3]"; of a tensor, its layout */
    bool is_tensor[2];
} fd_argument_details;

typedef struct fd_view_details {
    fd_argument_details argument; /* it has no name if no integer argument differs */
    bool types_differ;
    uint32_t signs[2]; /* FD_CONJUGATED and FD_NEGATED */
    int64_t first_elements[2];
    FD_VECTOR(int64_t) strides[2];
} fd_view_details;

typedef struct fd_cast_details {
    fd_dtype dtypes[2];
    bool is_under_autocast;
} fd_cast_details;

typedef struct fd_hyperparameter_diff {
    const char *name;
    double values[2];
} fd_hyperparameter_diff;

typedef FD_VECTOR(fd_hyperparameter_diff) fd_hyperparameter_diffs;

typedef struct fd_path_details {
    bool ops_have_one_name;
    bool adds_to_old_gradient;
    /* These are for an op with no partner. */
    size_t calls[2];     /* of that op on that line, in the step */
    bool is_run_by_both; /* on any line, in any step */
    bool is_detached;    /* it is a backward op, of a forward op that has fewer on the other side */
} fd_path_details;

typedef struct fd_collective_call {
    uint32_t group_size;
    uint64_t sequence; /* its number among its group's collectives */
    int64_t elements;
    fd_strings argument_names;
    fd_strings argument_values;
} fd_collective_call;

/* Of an op or a kernel. */
typedef struct fd_operator_details {
    fd_numeric_diffs environment;
    const char *restrided_input; /* the first whose strides differ, or NULL */
    const char *reused_input;    /* the first that a run did not read again, or NULL */
    double constants[2];
    bool is_nondeterministic; /* by PyTorch's own list */
    bool is_pinned;           /* both were recorded with --deterministic */
    bool is_opaque;           /* it is not one of ATen's */
    bool is_fused;            /* by torch.compile */
} fd_operator_details;

typedef struct fd_op_details {
    int side;                     /* the one that is meant, where only one is */
    fd_tensor_summary tensors[2]; /* what differs there, if it is a tensor */
    union {
        fd_memory_details memory;
        fd_generator_details generator;
        fd_data_details data;
        fd_view_details view;
        size_t list_lengths[2];
        fd_argument_details argument;
        fd_cast_details cast;
        fd_hyperparameter_diffs hyperparameters;
        fd_path_details path;
        fd_collective_call calls[2];
        fd_operator_details op;
    };
} fd_op_details;

/* What the findings of races and of NaNs say, beyond where they are. */

typedef struct fd_racing_op {
    bool only_reads;
    uint32_t stream;         /* 0 for the host */
    const char *stream_name; /* "stream 2 (high priority)" */
} fd_racing_op;

typedef struct fd_race_details {
    fd_racing_op earlier; /* not set for a collective */
    fd_racing_op later;
    bool has_wait;         /* the collective is waited for, too late */
    bool has_reverse_wait; /* the earlier stream has waited for the later one */
} fd_race_details;

typedef struct fd_nan_details {
    bool is_nan; /* else Inf */
} fd_nan_details;

/* A jump in one rank's loss or gradient norm. */
typedef struct fd_spike_summary {
    bool is_in_loss;
    int64_t step;
    int64_t last_step; /* of the further spikes that follow closely */
    int64_t rank;
    double value;
    double usual;
} fd_spike_summary;

typedef enum fd_size_measure {
    FD_TYPICAL_ELEMENT, /* the root mean square */
    FD_LARGEST_ELEMENT,
    FD_SIZE_MEASURE_COUNT
} fd_size_measure;

/* A size that is far outside the range that it had. */
typedef struct fd_departure {
    fd_size_measure measure;
    double size;
    double usual;
    double low;
    double high;
    uint32_t steps; /* that the range is of; 0 if there is no departure */
} fd_departure;

typedef struct fd_spike_details {
    fd_spike_summary spike;
    const char *source; /* "batch", "activation", "loss", "gradient" or "update"; NULL if unknown */
    fd_tensor_summary tensor;
    fd_departure departure;
    const char *setting; /* "lr of param_groups[0]", if it jumps in an update that is too large */
    double setting_values[2];
} fd_spike_details;

/* What the findings of analysis/boundaries need for their wording. */

/* The plainest figure in which a boundary's two values differ. */
typedef struct fd_magnitudes {
    enum {
        FD_MAGNITUDES_ALIKE,
        FD_ONE_SIDE_NOT_FINITE,
        FD_ROOT_MEAN_SQUARE,
        FD_LARGEST_MAGNITUDE,
        FD_STEP_LOSS
    } kind;
    double values[2]; /* for the last three kinds */
} fd_magnitudes;

/* A mark of a light run. */
typedef struct fd_light_mark {
    fd_boundary_name name;
    const char *title; /* as fd_op_title gives it; NULL if there is no such mark */
} fd_light_mark;

typedef struct fd_boundary_details {
    /* For each FD_BOUNDARY_ type but FD_BOUNDARY_SETTING. */
    fd_boundary_name boundary;
    fd_boundary_name last_agreeing; /* for FD_NOTE_BOUNDARY_AGREES */
    int side;                       /* the run at fault */
    fd_magnitudes magnitudes;       /* only where the summary gives them */

    union {
        struct {
            bool is_permuted;
            bool is_repeated;
            int64_t ranks[2]; /* that hold the same part, if it is repeated */
        } shards;
        fd_boundary_name uncompared;
        struct {
            const char *name;
            const char *values[2];
        } argument; /* also FD_BOUNDARY_SETTING */
        fd_dtype dtypes[2];
        struct {
            double size; /* a factor, or a relative change */
            bool is_gain;
        } change;
        struct {
            const char *title;
            double limit; /* the relative error that rounding explains */
        } result;
        size_t pieces[2];   /* of the loss */
        double factor;      /* B's value over A's */
        bool both_have_ops; /* FD_BOUNDARY_OTHER_OPS: each run has an op that the other lacks */
        struct {
            fd_light_mark first;
            fd_light_mark last_agreeing;
            fd_tensor_summary tensors[2];
            bool all_ranks_received; /* a result that differs, before `first` */
        } light;
        struct {
            fd_role role;
            uint64_t ranks; /* on how many it differs in that step */
        } dropped;
    };
} fd_boundary_details;

/* What the findings that only `replicas` makes are worded from. */

/* The smallest process group that has two given ranks. */
typedef struct fd_rank_group {
    int64_t pair[2];
    const char *name;     /* NULL if none is known, and then only `pair` is set */
    fd_strings ranks;     /* as the trace lists them */
    fd_strings mesh_dims; /* along which the pair lies apart, if the job has a mesh */
    bool is_world;
} fd_rank_group;

/* What rightly differs from rank to rank. */
typedef enum fd_rank_difference {
    FD_INPUTS_DIFFER,
    FD_TARGETS_DIFFER,
    FD_SHARDS_DIFFER
} fd_rank_difference;

typedef struct fd_replica_details {
    int side;       /* the rank that acts alone */
    const char *op; /* that changes `tensor` */
    fd_tensor_summary tensor;
    const char *state_name; /* one tensor of the optimizer state that only `side` has */
    fd_rank_group group;    /* over which a reduction is missing */
    bool is_from_batch;     /* a local factor is made from the batch, and not from shards */

    /* For FD_UNREDUCED_GRADIENT. */
    fd_rank_difference difference;
    const char *parameter;
    fd_strings parameters; /* all that lack the reduction, this one among them */
    bool is_partly_reduced;
    bool is_under_ddp;
    bool is_inferred; /* only its values say that it is a replica */
    /* The most similar parameter whose gradient is reduced over these ranks. */
    struct {
        const char *name; /* NULL if there is none */
        const fd_location *reduction;
        bool is_under_ddp;
    } sibling;
} fd_replica_details;

/* "mesh dimension tp", "mesh dimensions dp and tp" */
static inline const char *fd_dims_text(fd_arena *arena, const fd_strings *dims) {
    return fd_format(arena, "mesh dimension%s %s", dims->count > 1 ? "s" : "",
                     fd_names_text(arena, dims));
}

/* What the findings made from OpGuard's packets and timelines hold. */

typedef struct fd_imported_details {
    fd_observation observation; /* the first thing that differs at the call */
    bool has_equal_inputs;      /* byte for byte, and not only by their signatures */
    bool has_scalars;           /* the evidence holds the call's scalar arguments */
    const char *scalars[2];     /* of FD_IMPORTED_OTHER_SCALARS, as the timeline spells them */
    fd_numbered_op reader;      /* of FD_IMPORTED_UNPAIRED_PRODUCER */
    fd_numbered_op producer;    /* of FD_NOTE_VALUE_REPLACED */
} fd_imported_details;

#endif
