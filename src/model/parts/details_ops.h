/* What the findings of the walk say, beyond where they are. Arrays of two are by side. */
#ifndef FD_MODEL_PARTS_DETAILS_OPS_H
#define FD_MODEL_PARTS_DETAILS_OPS_H

#include "model/env_diff.h"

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
    double constants[2];
    bool is_nondeterministic; /* by PyTorch's own list */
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

#endif
