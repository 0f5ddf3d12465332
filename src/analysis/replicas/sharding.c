/* Parses the facts in which a job says how it is spread over its ranks. A parameter has one such as
 *
 *   sharding.Model.up.weight: placements=S(0) mesh=tp:2@2,3 root_mesh=dp:2,tp:2@all
 *
 * and a process group one such as `group.3: 2,3`. A mesh that cannot be read counts as no mesh. */
#include <stdlib.h>

#include "analysis/replicas/sharding.h"

/* Bounds the work that a damaged fact can cause. */
enum { MOST_MESH_RANKS = 1 << 24 };

static const char fact_prefix[] = "sharding.";

/* The value of `key=value` among the words, or NULL. */
static const char *value_of(fd_arena *arena, const char *words, const char *key) {
    for (; *(words += strspn(words, " ")); words += strcspn(words, " ")) {
        if (fd_starts_with(words, key) && words[strlen(key)] == '=') {
            const char *value = words + strlen(key) + 1;
            return fd_copy_string(arena, value, strcspn(value, " "));
        }
    }
    return NULL;
}

static bool has_value(fd_arena *arena, const char *words, const char *key, const char *wanted) {
    const char *value = value_of(arena, words, key);
    return value && fd_equal(value, wanted);
}

static bool read_ranks(fd_arena *arena, const char *text, fd_mesh *mesh) {
    FD_VECTOR(int64_t) ranks = {0};
    for (char *end = NULL; *text; text = end + (*end == ',')) {
        FD_PUSH(arena, ranks, strtoll(text, &end, 10));
        if (end == text) {
            return false;
        }
    }
    mesh->ranks = ranks.items;
    return (int64_t)ranks.count == mesh->count;
}

/* "dp:2,tp:2@all". NULL if it is anything else. */
static const fd_mesh *read_mesh(fd_arena *arena, const char *text) {
    fd_mesh mesh = {.text = text, .count = 1};
    while (text && *text != '@') {
        const size_t length = strcspn(text, ":");
        char *end = NULL;
        const int64_t size = text[length] ? strtoll(text + length + 1, &end, 10) : 0;
        if (size < 1 || size > MOST_MESH_RANKS / mesh.count || mesh.ndim == FD_MOST_MESH_DIMS) {
            return NULL;
        }
        mesh.names[mesh.ndim] = fd_copy_string(arena, text, length);
        mesh.sizes[mesh.ndim++] = size;
        mesh.count *= size;
        text = end + (*end == ',');
    }
    const bool is_valid = text && (fd_equal(text, "@all") || read_ranks(arena, text + 1, &mesh));
    return is_valid ? fd_copy(arena, &mesh, sizeof mesh) : NULL;
}

/* "S(0),R" or "_StridedShard(dim=0,sf=2),Replicate()" */
static uint32_t read_sharded_dims(const char *placements) {
    uint32_t sharded_dims = 0;
    for (int dim = 0; placements && *placements && dim < FD_MOST_MESH_DIMS; dim++) {
        sharded_dims |= *placements == 'R' ? 0 : 1U << dim;
        for (int depth = 0; *placements && (depth || *placements != ','); placements++) {
            depth += (*placements == '(') - (*placements == ')');
        }
        placements += *placements == ',';
    }
    return sharded_dims;
}

/* The rank's place in row-major order, or -1. */
static int64_t position_of(const fd_mesh *mesh, int64_t rank) {
    for (int64_t i = 0; mesh->ranks && i < mesh->count; i++) {
        if (mesh->ranks[i] == rank) {
            return i;
        }
    }
    return !mesh->ranks && rank >= 0 && rank < mesh->count ? rank : -1;
}

uint64_t fd_mesh_place(const fd_mesh *mesh, int64_t rank, uint32_t dims) {
    int64_t position = position_of(mesh, rank);
    uint64_t place = position < 0 ? (uint64_t)rank + 1 : 0;
    for (int dim = mesh->ndim; position >= 0 && dim-- > 0; position /= mesh->sizes[dim]) {
        place =
            dims >> dim & 1 ? fd_mix(place + 1, (uint64_t)(position % mesh->sizes[dim])) : place;
    }
    return place;
}

/* A bit for each dimension along which two ranks lie apart; 0 unless the mesh has both. */
static uint32_t dims_between(const fd_mesh *mesh, int64_t a, int64_t b) {
    int64_t positions[] = {position_of(mesh, a), position_of(mesh, b)};
    uint32_t dims = 0;
    for (int dim = mesh->ndim; positions[0] >= 0 && positions[1] >= 0 && dim-- > 0;) {
        dims |= positions[0] % mesh->sizes[dim] != positions[1] % mesh->sizes[dim] ? 1U << dim : 0;
        positions[0] /= mesh->sizes[dim];
        positions[1] /= mesh->sizes[dim];
    }
    return dims;
}

fd_axis fd_mesh_axis(fd_arena *arena, const fd_mesh *mesh, int dim, int64_t rank) {
    const int64_t position = position_of(mesh, rank);
    int64_t stride = 1;
    for (int later = dim + 1; later < mesh->ndim; later++) {
        stride *= mesh->sizes[later];
    }
    const size_t count = position < 0 ? 0 : (size_t)mesh->sizes[dim];
    const int64_t first = position - position / stride % mesh->sizes[dim] * stride;
    int64_t *ranks = FD_NEW(arena, int64_t, count);
    uint64_t key = 0;
    for (size_t i = 0; i < count; i++) {
        const int64_t place = first + (int64_t)i * stride;
        ranks[i] = mesh->ranks ? mesh->ranks[place] : place;
        key += fd_mix(1, (uint64_t)ranks[i] + 1);
    }
    return (fd_axis){mesh->names[dim], ranks, count, key, FD_AXIS_UNKNOWN};
}

fd_sharding fd_read_sharding(fd_arena *arena, const char *words) {
    const char *local_sgd_after = value_of(arena, words, "local_sgd_after");
    fd_sharding sharding = {
        .mesh = read_mesh(arena, value_of(arena, words, "mesh")),
        .root = read_mesh(arena, value_of(arena, words, "root_mesh")),
        .sharded_dims = read_sharded_dims(value_of(arena, words, "placements")),
        .ddp_group = value_of(arena, words, "ddp_group"),
        .frozen_ddp_group = value_of(arena, words, "frozen_ddp_group"),
        .zero_group = value_of(arena, words, "zero_group"),
        .data_parallel_group = value_of(arena, words, "data_parallel_group"),
        .tensor_parallel_group = value_of(arena, words, "tensor_parallel_group"),
        .local_sgd_after = local_sgd_after ? strtoll(local_sgd_after, NULL, 10) : -1,
        .is_ignored_by_fsdp = has_value(arena, words, "fsdp_ignores", "1"),
        .is_megatron_shard = has_value(arena, words, "tensor_model_parallel", "1"),
        .is_megatron_whole = has_value(arena, words, "sequence_parallel", "1"),
        .is_megatron_expert = has_value(arena, words, "allreduce", "0"),
        .is_megatron_shared = has_value(arena, words, "shared", "1")};
    sharding.root = sharding.mesh && sharding.root ? sharding.root : sharding.mesh;
    return sharding;
}

const fd_described_param *fd_describe_copies(fd_arena *arena, fd_param_copy *const *copies,
                                             size_t count) {
    const fd_facts *facts = &copies[0]->rank_params->process->facts;
    fd_map by_key = {0}; /* indices into the facts, from 1 */
    for (size_t i = 0; i < facts->count; i++) {
        fd_map_put(arena, &by_key, fd_hash_string(facts->items[i].key), i + 1);
    }
    fd_described_param *params = FD_NEW(arena, fd_described_param, count);
    for (size_t i = 0; i < count; i++) {
        const fd_param_copy *copy = copies[i];
        const char *key = fd_format(arena, "%s%s.%s", fact_prefix, copy->owner, copy->name);
        const uint64_t index = fd_map_get(&by_key, fd_hash_string(key));
        params[i] = (fd_described_param){.name = copy->name,
                                         .model = copy->owner,
                                         .sharding = index ? facts->items[index - 1].value : "",
                                         .is_shard = copy->layout->global_shape != NULL,
                                         .is_expert = copy->expert_rank != 0};
    }
    return params;
}

static fd_strings dim_names(fd_arena *arena, const fd_mesh *mesh, uint32_t dims) {
    fd_strings names = {0};
    for (int dim = 0; dim < mesh->ndim; dim++) {
        if (dims >> dim & 1) {
            FD_PUSH(arena, names, mesh->names[dim]);
        }
    }
    return names;
}

/* Process groups. */

static fd_strings ranks_in(fd_arena *arena, const char *list) {
    fd_strings ranks = {0};
    for (; *list; list += *list == ',') {
        const size_t length = strcspn(list, ",");
        FD_PUSH(arena, ranks, fd_copy_string(arena, list, length));
        list += length;
    }
    return ranks;
}

static bool has_both(const fd_strings *ranks, const fd_drift_event *event) {
    size_t found = 0;
    for (size_t i = 0; i < ranks->count; i++) {
        const int64_t rank = strtoll(ranks->items[i], NULL, 10);
        found +=
            rank == fd_rank_of_copy(event->sides[0]) || rank == fd_rank_of_copy(event->sides[1]);
    }
    return found == 2;
}

static fd_strings dims_of_event(fd_arena *arena, const fd_drift_event *event) {
    const fd_facts *facts = &event->sides[0]->rank_params->process->facts;
    for (size_t i = 0; i < facts->count; i++) {
        const fd_fact *fact = &facts->items[i];
        const fd_mesh *root = fd_starts_with(fact->key, fact_prefix)
                                  ? fd_read_sharding(arena, fact->value).root
                                  : NULL;
        const uint32_t dims = root ? dims_between(root, fd_rank_of_copy(event->sides[0]),
                                                  fd_rank_of_copy(event->sides[1]))
                                   : 0;
        if (dims) {
            return dim_names(arena, root, dims);
        }
    }
    return (fd_strings){0};
}

fd_rank_group fd_smallest_rank_group(fd_report *report, fd_arena *scratch,
                                     const fd_drift_event *event) {
    const fd_process *process = event->sides[0]->rank_params->process;
    fd_strings smallest = {0};
    const char *name = NULL;
    for (size_t i = 0; i < process->facts.count; i++) {
        const fd_fact *fact = &process->facts.items[i];
        const fd_strings ranks =
            fd_starts_with(fact->key, "group.") ? ranks_in(scratch, fact->value) : (fd_strings){0};
        if (has_both(&ranks, event) && (!name || ranks.count < smallest.count)) {
            smallest = ranks;
            name = fact->key + strlen("group.");
        }
    }
    fd_rank_group group = {
        .pair = {fd_rank_of_copy(event->sides[0]), fd_rank_of_copy(event->sides[1])}};
    if (name) {
        const fd_strings dims = dims_of_event(scratch, event);
        group.name = fd_report_format(report, "%s", name);
        group.ranks = fd_copy_names(&report->arena, &smallest);
        group.mesh_dims = fd_copy_names(&report->arena, &dims);
        group.is_world = (int64_t)smallest.count == process->world_size;
    }
    return group;
}

fd_strings fd_copy_names(fd_arena *arena, const fd_strings *names) {
    fd_strings copies = {0};
    for (size_t i = 0; i < names->count; i++) {
        FD_PUSH(arena, copies, fd_format(arena, "%s", names->items[i]));
    }
    return copies;
}
