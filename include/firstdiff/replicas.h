/* Finds parameters that ranks of one run should agree on, and do not. */
#ifndef FIRSTDIFF_REPLICAS_H
#define FIRSTDIFF_REPLICAS_H

#include <stdbool.h>

#include "firstdiff/diff.h"

#ifdef __cplusplus
extern "C" {
#endif

/* These three overrule what fd_replicas works out. The last pattern that matches a name counts. */

/* "PATTERN": all ranks that hold such a parameter must agree on it. "PATTERN@0,1/2,3": the ranks of
 * each of these groups must. */
FD_API fd_status fd_options_replicated(fd_options *options, const char *rule, fd_error *error);
/* No two ranks need agree on parameters that match this shell pattern. */
FD_API fd_status fd_options_sharded(fd_options *options, const char *pattern, fd_error *error);
/* "NAME,NAME": these parameters, which pipeline stages hold under different names, must agree. */
FD_API fd_status fd_options_tied(fd_options *options, const char *names, fd_error *error);

/* FD_DIVERGED means that a parameter or its optimizer state differs between two replicas. */
FD_API fd_status fd_replicas(const char *run, const fd_options *options, fd_report **out,
                             fd_error *error);

/* Who must agree, as far as names and declarations tell. fd_replicas and the live guard share these
 * rules, and go by the values where they are silent. */

typedef enum fd_dim_purpose {
    FD_DIM_UNKNOWN,
    FD_DIM_FOR_DATA,
    FD_DIM_FOR_STAGES,
    FD_DIM_FOR_EXPERTS
} fd_dim_purpose;

/* What the name of a mesh dimension says that it is for. */
FD_API fd_dim_purpose fd_purpose_of_dim(const char *name);

/* Whether values are so many and so varied that another rank's are not close to them by chance. */
FD_API int fd_looks_random(int64_t elements, double norm, double max_abs, bool is_of_norm);
/* Whether two such copies are one parameter that has drifted, and no two shards. */
FD_API int fd_is_near_start(double relative_gap);

typedef struct fd_described_param {
    const char *name;
    const char *model;    /* any text that is equal for the parameters of one model */
    const char *sharding; /* the words of its `sharding.*` fact, as the trace format has them */
    bool is_shard;        /* these two are what the caller knows by other means */
    bool is_expert;
} fd_described_param;

/* Along the first three, the copies must agree. */
typedef enum fd_axis_relation {
    FD_AXIS_REPLICATED, /* its placement is Replicate */
    FD_AXIS_LEFT_OUT,   /* its own mesh leaves the dimension out */
    FD_AXIS_PLAIN,      /* it is a plain tensor among DTensors */
    FD_AXIS_UNKNOWN,    /* the job may have cut it by hand */
    FD_AXIS_APART       /* the ranks hold other stages, or other experts */
} fd_axis_relation;

/* The ranks that differ from this one in one mesh dimension alone, and this one. */
typedef struct fd_axis {
    const char *name;
    const int64_t *ranks;
    size_t rank_count;
    uint64_t key; /* of the set of ranks */
    fd_axis_relation relation;
} fd_axis;

typedef struct fd_declaration {
    const fd_axis *axes; /* those that it is not known to be sharded along */
    size_t axis_count;
    const char *ddp_group; /* these two name process groups that must agree, or are NULL */
    const char *zero_group;
    uint64_t shard_key;      /* which shard of a DTensor it is; 0 if it is none */
    int64_t local_sgd_after; /* after this many steps it agrees only when averaged; or -1 */
    bool is_frozen_in_ddp;   /* so DDP does not reduce its gradient */
    bool is_expert;
    bool is_marked_shard;   /* by Megatron */
    bool is_marked_shared;  /* with another pipeline stage */
    bool is_whole_in_stage; /* all ranks of its pipeline stage must agree */
    /* Megatron's process groups that must agree, or NULL. The second replaces the stage. */
    const char *data_parallel_group;
    const char *tensor_parallel_group;
} fd_declaration;

/* For all the parameters of one rank. `receive` is called once, with a declaration for each, which
 * last until it returns. */
FD_API fd_status fd_declared_replicas(int64_t rank, const fd_described_param *params, size_t count,
                                      void (*receive)(void *context,
                                                      const fd_declaration *declarations),
                                      void *context, fd_error *error);

#ifdef __cplusplus
}
#endif
#endif
