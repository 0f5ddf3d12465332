/* The `sharding.*` facts: what a job itself declares about how a parameter is spread over ranks. */
#ifndef FD_ANALYSIS_REPLICAS_SHARDING_H
#define FD_ANALYSIS_REPLICAS_SHARDING_H

#include "analysis/replicas/param_table.h"
#include "firstdiff/replicas.h"

enum { FD_MOST_MESH_DIMS = 16 };

/* A device mesh, as one of its ranks sees it. */
typedef struct fd_mesh {
    const char *text;
    int ndim;
    const char *names[FD_MOST_MESH_DIMS];
    int64_t sizes[FD_MOST_MESH_DIMS];
    int64_t count;
    const int64_t *ranks; /* in row-major order; NULL stands for 0, 1, 2 and so on */
} fd_mesh;

typedef struct fd_sharding {
    const fd_mesh *mesh; /* NULL unless it is a DTensor */
    const fd_mesh *root;
    uint32_t sharded_dims; /* a bit for each dimension of `mesh` that cuts it */
    const char *ddp_group; /* these five may be NULL */
    const char *frozen_ddp_group;
    const char *zero_group;
    const char *data_parallel_group;
    const char *tensor_parallel_group;
    int64_t local_sgd_after; /* or -1 */
    bool is_ignored_by_fsdp;
    bool is_megatron_shard;
    bool is_megatron_whole;
    bool is_megatron_expert;
    bool is_megatron_shared;
} fd_sharding;

fd_sharding fd_read_sharding(fd_arena *arena, const char *words);
/* These copies, which are all of one rank, as fd_declarations_of takes them. */
const fd_described_param *fd_describe_copies(fd_arena *arena, fd_param_copy *const *copies,
                                             size_t count);
/* declarations.c. One for each parameter. */
const fd_declaration *fd_declarations_of(fd_arena *arena, int64_t rank,
                                         const fd_described_param *params, size_t count);

/* A hash of the rank's coordinates along those dimensions.  */
uint64_t fd_mesh_place(const fd_mesh *mesh, int64_t rank, uint32_t dims);
/* It has no ranks if the mesh lacks this one. */
fd_axis fd_mesh_axis(fd_arena *arena, const fd_mesh *mesh, int dim, int64_t rank);
/* A list that outlives the facts and the scratch memory. */
fd_strings fd_copy_names(fd_arena *arena, const fd_strings *names);

/* The smallest process group that has both of the event's ranks, in the report's memory. */
fd_rank_group fd_smallest_rank_group(fd_report *report, fd_arena *scratch,
                                     const fd_drift_event *event);

#endif
