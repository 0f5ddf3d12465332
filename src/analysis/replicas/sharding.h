/* The `sharding.*` facts: what a job itself declares about how a parameter is spread over ranks. */
#ifndef FD_ANALYSIS_REPLICAS_SHARDING_H
#define FD_ANALYSIS_REPLICAS_SHARDING_H

#include "analysis/replicas/param_table.h"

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
    uint32_t
        sharded_dims; /* a bit for each dimension of `mesh` along which ranks hold other parts */
    uint32_t spanned_dims;  /* a bit for each dimension of `root` that `mesh` runs along */
    const char *ddp_group;  /* or NULL */
    const char *zero_group; /* or NULL */
    bool is_megatron_shard;
    bool is_megatron_expert;
    bool is_megatron_shared;
} fd_sharding;

/* One process's facts. Thousands of parameters have the same few, so each is parsed once. */
typedef struct fd_shardings {
    fd_arena *arena;
    fd_map by_key; /* indices into `all`, from 1 */
    FD_VECTOR(fd_sharding) all;
} fd_shardings;

fd_shardings fd_read_shardings(fd_arena *arena, const fd_process *process);
/* All zeros if nothing was declared. */
fd_sharding fd_sharding_of(const fd_shardings *shardings, const fd_param_copy *copy);

/* A hash of the rank's coordinates along those dimensions. */
uint64_t fd_mesh_place(const fd_mesh *mesh, int64_t rank, uint32_t dims);
fd_strings fd_dim_names(fd_arena *arena, const fd_mesh *mesh, uint32_t dims);
/* A list that outlives the facts and the scratch memory. */
fd_strings fd_copy_names(fd_arena *arena, const fd_strings *names);

/* The smallest process group that has both of the event's ranks, in the report's memory. */
fd_rank_group fd_smallest_rank_group(fd_report *report, fd_arena *scratch,
                                     const fd_drift_event *event);

#endif
