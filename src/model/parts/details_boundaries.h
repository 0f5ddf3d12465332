/* What the findings of analysis/boundaries need for their wording. */
#ifndef FD_MODEL_PARTS_DETAILS_BOUNDARIES_H
#define FD_MODEL_PARTS_DETAILS_BOUNDARIES_H

#include "model/boundary_scope.h"

/* The plainest figure in which a boundary's two values differ. */
typedef struct fd_magnitudes {
    enum {
        FD_MAGNITUDES_ALIKE,
        FD_ONE_SIDE_NOT_FINITE,
        FD_ROOT_MEAN_SQUARE,
        FD_LARGEST_MAGNITUDE
    } kind;
    double values[2]; /* for the last two kinds */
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

#endif
