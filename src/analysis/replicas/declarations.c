/* What a job's names and declarations say about who must agree. `replicas` and the live guard both
 * ask here, each for the parameters of one rank.
 *
 * An axis is the set of ranks that differ from this one in one mesh dimension alone. Axes are told
 * apart by their ranks and not their names, since a flattened mesh has a name of its own. A model's
 * axes are those of its DTensors' meshes and of their roots. A parameter is copied along each axis
 * that its placements replicate, and along each that its own mesh leaves out, if something shows
 * that the axis holds no stages and no shards made by hand.
 *
 * For example, on rank 1 of a mesh dp:2,tp:2 the axes are dp = {1, 3} and tp = {0, 1}. A weight
 * that is sharded on the tp submesh is copied along dp, by that name. A plain norm weight is copied
 * along both. If dp were called "outer", only the values could tell. */
#include <ctype.h>

#include "analysis/replicas/sharding.h"

/* Names. */

static char *lower_case(fd_arena *arena, const char *text) {
    char *copy = fd_format(arena, "%s", text);
    for (char *letter = copy; *letter; letter++) {
        *letter = (char)tolower((unsigned char)*letter);
    }
    return copy;
}

/* The first word decides, so that dp_shard and data_parallel count. */
fd_dim_purpose fd_purpose_of_dim(const char *name) {
    char word[16] = {0};
    for (size_t i = 0; i + 1 < sizeof word && name[i] && name[i] != '_'; i++) {
        word[i] = (char)tolower((unsigned char)name[i]);
    }
    if (fd_is_one_of(word, "dp ddp fsdp hsdp data batch cp context") ||
        fd_starts_with(word, "replica")) {
        return FD_DIM_FOR_DATA;
    }
    if (fd_is_one_of(word, "pp pipe pipeline stage stages")) {
        return FD_DIM_FOR_STAGES;
    }
    return fd_is_one_of(word, "ep expert experts") ? FD_DIM_FOR_EXPERTS : FD_DIM_UNKNOWN;
}

/* Each rank has experts of its own, under the same names. A shared expert is on every rank, and so
 * is the router that picks among the experts. */
static bool is_named_expert(fd_arena *arena, const char *name) {
    char *rest = lower_case(arena, name);
    for (const char *parent = ""; rest;) {
        const char *part = strsep(&rest, ".");
        if (strstr(part, "expert") && !strstr(part, "router") && !fd_ends_with(part, "gate")) {
            return !strstr(part, "shared") && !fd_equal(parent, "shared");
        }
        parent = part;
    }
    return false;
}

/* Axes. */

typedef FD_VECTOR(fd_axis) axis_list;

typedef struct model_layout {
    axis_list used; /* by its DTensors */
    axis_list roots;
    axis_list all;
    bool uses_megatron;
} model_layout;

static bool has_rank(const fd_axis *axis, int64_t rank) {
    for (size_t i = 0; i < axis->rank_count; i++) {
        if (axis->ranks[i] == rank) {
            return true;
        }
    }
    return false;
}

static bool has_axis(const axis_list *axes, const fd_axis *axis) {
    for (size_t i = 0; i < axes->count; i++) {
        if (axes->items[i].key == axis->key) {
            return true;
        }
    }
    return false;
}

static void add_axis(fd_arena *arena, axis_list *axes, fd_axis axis) {
    if (axis.rank_count > 1 && !has_axis(axes, &axis)) {
        FD_PUSH(arena, *axes, axis);
    }
}

static void add_axes_of(fd_arena *arena, axis_list *axes, const fd_mesh *mesh, int64_t rank) {
    for (int dim = 0; mesh && dim < mesh->ndim; dim++) {
        add_axis(arena, axes, fd_mesh_axis(arena, mesh, dim, rank));
    }
}

/* A root may be one flat dimension, from which the meshes in use were cut. */
static bool is_cut(const model_layout *model, const fd_axis *root) {
    for (size_t i = 0; i < model->used.count; i++) {
        const fd_axis *used = &model->used.items[i];
        size_t inside = 0;
        while (inside < used->rank_count && has_rank(root, used->ranks[inside])) {
            inside++;
        }
        if (inside == used->rank_count && inside < root->rank_count) {
            return true;
        }
    }
    return false;
}

static void list_axes(fd_arena *arena, model_layout *model) {
    for (size_t i = 0; i < model->roots.count; i++) {
        const fd_axis *root = &model->roots.items[i];
        if (has_axis(&model->used, root) || !is_cut(model, root)) {
            add_axis(arena, &model->all, *root);
        }
    }
    for (size_t i = 0; i < model->used.count; i++) {
        add_axis(arena, &model->all, model->used.items[i]);
    }
}

/* Whether the axis has no rank but this one in common with those that are covered. If so, its own
 * are covered from then on. */
static bool cover_if_new(fd_arena *arena, fd_map *covered, const fd_axis *axis) {
    size_t common = 0;
    for (size_t i = 0; i < axis->rank_count; i++) {
        common += fd_map_get(covered, (uint64_t)axis->ranks[i]);
    }
    for (size_t i = 0; common <= 1 && i < axis->rank_count; i++) {
        fd_map_put(arena, covered, (uint64_t)axis->ranks[i], 1);
    }
    return common <= 1;
}

/* For an axis that the parameter's own mesh, if it has one, leaves out. */
static fd_axis_relation relation_along(const model_layout *model, const fd_axis *axis,
                                       const fd_sharding *sharding, bool may_be_cut_by_hand) {
    const fd_dim_purpose purpose = fd_purpose_of_dim(axis->name);
    const bool is_used = has_axis(&model->used, axis);
    if (purpose == FD_DIM_FOR_STAGES || (purpose == FD_DIM_FOR_EXPERTS && !is_used)) {
        return FD_AXIS_APART;
    }
    if (may_be_cut_by_hand || !(is_used || purpose == FD_DIM_FOR_DATA)) {
        return FD_AXIS_UNKNOWN;
    }
    return sharding->mesh ? FD_AXIS_LEFT_OUT : FD_AXIS_PLAIN;
}

static void relate_to_axes(fd_arena *arena, const model_layout *model, int64_t rank,
                           const fd_sharding *sharding, bool may_be_cut_by_hand,
                           fd_declaration *declaration) {
    const fd_mesh *mesh = sharding->mesh;
    axis_list axes = {0};
    fd_map covered = {0};
    for (int dim = 0; mesh && dim < mesh->ndim; dim++) {
        if (!(sharding->sharded_dims >> dim & 1)) {
            fd_axis axis = fd_mesh_axis(arena, mesh, dim, rank);
            axis.relation = FD_AXIS_REPLICATED;
            add_axis(arena, &axes, axis);
        }
    }
    for (int64_t i = 0; mesh && i < mesh->count; i++) {
        fd_map_put(arena, &covered, (uint64_t)(mesh->ranks ? mesh->ranks[i] : i), 1);
    }

    for (size_t i = 0; i < model->all.count; i++) {
        fd_axis axis = model->all.items[i];
        if (cover_if_new(arena, &covered, &axis)) {
            axis.relation = relation_along(model, &axis, sharding, may_be_cut_by_hand);
            FD_PUSH(arena, axes, axis);
        }
    }
    declaration->axes = axes.items;
    declaration->axis_count = axes.count;
}

/* Parameters. Thousands have the same few shardings, so each kind is worked out once. */

static uint64_t kind_key(const fd_described_param *param) {
    return fd_mix(fd_hash_string(param->model), fd_hash_string(param->sharding));
}

typedef struct param_kind {
    fd_sharding sharding;
    model_layout *model;
    const fd_declaration *known[2][2]; /* by whether it is an expert, and a shard */
} param_kind;

static param_kind **find_kinds(fd_arena *arena, int64_t rank, const fd_described_param *params,
                               size_t count) {
    param_kind **kinds = FD_NEW(arena, param_kind *, count);
    fd_map by_kind = {0}; /* these two hold indices into `kinds`, from 1 */
    fd_map by_model = {0};
    for (size_t i = 0; i < count; i++) {
        const uint64_t same_kind = fd_map_put(arena, &by_kind, kind_key(&params[i]), i + 1);
        if (same_kind) {
            kinds[i] = kinds[same_kind - 1];
            continue;
        }
        const uint64_t sibling =
            fd_map_put(arena, &by_model, fd_hash_string(params[i].model), i + 1);
        param_kind *kind = kinds[i] = FD_NEW(arena, param_kind, 1);
        kind->sharding = fd_read_sharding(arena, params[i].sharding);
        kind->model = sibling ? kinds[sibling - 1]->model : FD_NEW(arena, model_layout, 1);
        kind->model->uses_megatron |= kind->sharding.is_megatron_shard;
        add_axes_of(arena, &kind->model->used, kind->sharding.mesh, rank);
        add_axes_of(arena, &kind->model->roots, kind->sharding.root, rank);
    }
    for (size_t i = 0; i < count; i++) {
        if (!kinds[i]->model->all.count) {
            list_axes(arena, kinds[i]->model);
        }
    }
    return kinds;
}

static fd_declaration declare(fd_arena *arena, int64_t rank, const param_kind *kind, bool is_expert,
                              bool is_shard) {
    const fd_sharding *sharding = &kind->sharding;
    fd_declaration declaration = {
        .ddp_group = sharding->ddp_group ? sharding->ddp_group : sharding->frozen_ddp_group,
        .zero_group = sharding->zero_group,
        .data_parallel_group = sharding->data_parallel_group,
        .local_sgd_after = sharding->local_sgd_after,
        .is_frozen_in_ddp = sharding->frozen_ddp_group,
        .is_expert = is_expert,
        .is_marked_shard = sharding->is_megatron_shard || sharding->is_megatron_expert,
        .is_marked_shared = sharding->is_megatron_shared};
    const bool is_unsplit = (kind->model->uses_megatron || sharding->is_megatron_whole) &&
                            !declaration.is_marked_shard && !is_expert;
    declaration.is_whole_in_stage = is_unsplit && !is_shard;
    declaration.tensor_parallel_group = is_unsplit ? sharding->tensor_parallel_group : NULL;
    if (sharding->mesh && sharding->sharded_dims) {
        declaration.shard_key = fd_mesh_place(sharding->mesh, rank, sharding->sharded_dims);
    }
    const bool may_be_cut_by_hand =
        is_expert || (!sharding->mesh &&
                      (is_shard || declaration.is_marked_shard || sharding->is_ignored_by_fsdp));
    relate_to_axes(arena, kind->model, rank, sharding, may_be_cut_by_hand, &declaration);
    return declaration;
}

const fd_declaration *fd_declarations_of(fd_arena *arena, int64_t rank,
                                         const fd_described_param *params, size_t count) {
    param_kind **kinds = find_kinds(arena, rank, params, count);
    fd_declaration *declarations = FD_NEW(arena, fd_declaration, count);
    for (size_t i = 0; i < count; i++) {
        const bool is_expert = params[i].is_expert || is_named_expert(arena, params[i].name);
        const fd_declaration **known = &kinds[i]->known[is_expert][params[i].is_shard];
        declarations[i] =
            *known ? **known : declare(arena, rank, kinds[i], is_expert, params[i].is_shard);
        *known = &declarations[i];
    }
    return declarations;
}

typedef struct declaration_request {
    fd_arena arena;
    int64_t rank;
    const fd_described_param *params;
    size_t count;
    const fd_declaration *declarations;
} declaration_request;

static fd_status answer_request(void *context, fd_error *error) {
    (void)error;
    declaration_request *request = context;
    request->declarations =
        fd_declarations_of(&request->arena, request->rank, request->params, request->count);
    return FD_OK;
}

fd_status fd_declared_replicas(int64_t rank, const fd_described_param *params, size_t count,
                               void (*receive)(void *context, const fd_declaration *declarations),
                               void *context, fd_error *error) {
    declaration_request request = {.rank = rank, .params = params, .count = count};
    const fd_status status = fd_catch_oom(answer_request, &request, error);
    if (status == FD_OK) {
        receive(context, request.declarations);
    }
    fd_arena_free(&request.arena);
    return status;
}
