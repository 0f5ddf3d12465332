/* What the findings that only `replicas` makes are worded from. */
#ifndef FD_MODEL_PARTS_DETAILS_REPLICAS_H
#define FD_MODEL_PARTS_DETAILS_REPLICAS_H

#include "base/text.h"
#include "model/finding.h"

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

#endif
