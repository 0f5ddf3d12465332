#include "analysis/replicas/sharding.h"

#include <stdlib.h>

#include "analysis/replicas/words.h"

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
static uint32_t read_cuts(const char *placements) {
    uint32_t cuts = 0;
    for (int dim = 0; placements && *placements && dim < FD_MOST_MESH_DIMS; dim++) {
        cuts |= *placements == 'R' ? 0 : 1U << dim;
        for (int depth = 0; *placements && (depth || *placements != ','); placements++) {
            depth += (*placements == '(') - (*placements == ')');
        }
        placements += *placements == ',';
    }
    return cuts;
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

uint32_t fd_dims_between(const fd_mesh *mesh, int64_t a, int64_t b) {
    int64_t positions[] = {position_of(mesh, a), position_of(mesh, b)};
    uint32_t dims = 0;
    for (int dim = mesh->ndim; positions[0] >= 0 && positions[1] >= 0 && dim-- > 0;) {
        dims |= positions[0] % mesh->sizes[dim] != positions[1] % mesh->sizes[dim] ? 1U << dim : 0;
        positions[0] /= mesh->sizes[dim];
        positions[1] /= mesh->sizes[dim];
    }
    return dims;
}

/* By ranks and not by names, since a flattened mesh has a name of its own. */
static uint32_t dims_spanned(const fd_mesh *mesh, const fd_mesh *root) {
    uint32_t dims = 0;
    for (int64_t i = 1; i < mesh->count; i++) {
        dims |= fd_dims_between(root, mesh->ranks ? mesh->ranks[0] : 0,
                                mesh->ranks ? mesh->ranks[i] : i);
    }
    return dims;
}

static fd_sharding read_sharding(fd_arena *arena, const char *words) {
    fd_sharding sharding = {.mesh = read_mesh(arena, value_of(arena, words, "mesh")),
                            .root = read_mesh(arena, value_of(arena, words, "root_mesh")),
                            .cut_dims = read_cuts(value_of(arena, words, "placements")),
                            .ddp_group = value_of(arena, words, "ddp_group"),
                            .zero_group = value_of(arena, words, "zero_group"),
                            .is_megatron_shard =
                                has_value(arena, words, "tensor_model_parallel", "1"),
                            .is_megatron_expert = has_value(arena, words, "allreduce", "0"),
                            .is_megatron_shared = has_value(arena, words, "shared", "1")};
    sharding.root = sharding.mesh && sharding.root ? sharding.root : sharding.mesh;
    sharding.spanned_dims = sharding.mesh ? dims_spanned(sharding.mesh, sharding.root) : 0;
    return sharding;
}

fd_shardings fd_read_shardings(fd_arena *arena, const fd_process *process) {
    fd_shardings shardings = {.arena = arena};
    fd_map by_words = {0};
    for (size_t i = 0; i < process->facts.count; i++) {
        const fd_fact *fact = &process->facts.items[i];
        if (!fd_starts_with(fact->key, fact_prefix)) {
            continue;
        }
        const uint64_t words = fd_hash_string(fact->value);
        if (!fd_map_get(&by_words, words)) {
            FD_PUSH(arena, shardings.all, read_sharding(arena, fact->value));
            fd_map_put(arena, &by_words, words, shardings.all.count);
        }
        fd_map_put(arena, &shardings.by_key, fd_hash_string(fact->key),
                   fd_map_get(&by_words, words));
    }
    return shardings;
}

fd_sharding fd_sharding_of(const fd_shardings *shardings, const fd_holding *holding) {
    if (!shardings->all.count) {
        return (fd_sharding){0};
    }
    const char *key =
        fd_format(shardings->arena, "%s%s.%s", fact_prefix, holding->owner, holding->name);
    const uint64_t index = fd_map_get(&shardings->by_key, fd_hash_string(key));
    return index ? shardings->all.items[index - 1] : (fd_sharding){0};
}

const char *fd_dims_text(fd_arena *arena, const fd_mesh *mesh, uint32_t dims) {
    fd_strings names = {0};
    for (int dim = 0; dim < mesh->ndim; dim++) {
        if (dims >> dim & 1) {
            FD_PUSH(arena, names, mesh->names[dim]);
        }
    }
    return fd_format(arena, "mesh dimension%s %s", names.count > 1 ? "s" : "",
                     fd_names_text(arena, &names));
}
