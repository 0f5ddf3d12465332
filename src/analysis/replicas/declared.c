/* Agreement that the job declares: by DDP, by a DTensor's mesh and placements, or by Megatron's
 * attributes. It holds whatever the values are at the start. */
#include "analysis/replicas/agreement.h"
#include "analysis/replicas/sharding.h"

static const char data_dimensions[] = "dp ddp data data_parallel replicate replica dp_replicate cp";

typedef struct declarations {
    fd_assembly *assembly;
    fd_shardings shardings;
    const fd_mesh *root; /* of the member's first DTensor, or NULL */
    bool uses_megatron;
} declarations;

/* A dimension that no DTensor runs along may hold pipeline stages or shards made by hand, so there
 * the values decide, unless its name says what it is for. */
static uint32_t replicating_dims(const declarations *known, const fd_mesh *root) {
    uint32_t dims = 0;
    for (size_t i = 0; i < known->shardings.all.count; i++) {
        const fd_sharding *other = &known->shardings.all.items[i];
        dims |= other->root && fd_equal(other->root->text, root->text) ? other->spanned_dims : 0;
    }
    for (int dim = 0; dim < root->ndim; dim++) {
        dims |= fd_is_one_of(root->names[dim], data_dimensions) ? 1U << dim : 0;
    }
    return dims;
}

static uint32_t long_dims(const fd_mesh *mesh) {
    uint32_t dims = 0;
    for (int dim = 0; dim < mesh->ndim; dim++) {
        dims |= mesh->sizes[dim] > 1 ? 1U << dim : 0;
    }
    return dims;
}

static void declare_by_mesh(const declarations *known, fd_holding *holding,
                            const fd_sharding *sharding) {
    fd_assembly *assembly = known->assembly;
    fd_arena *scratch = assembly->scratch;
    const fd_mesh *mesh = sharding->mesh;
    const fd_mesh *root = mesh ? sharding->root : known->root;
    if (mesh) {
        holding->piece = fd_mesh_place(mesh, fd_holder(holding), sharding->cut_dims);
        holding->is_declared_shard = sharding->cut_dims != 0;
        const uint32_t whole_dims = long_dims(mesh) & ~sharding->cut_dims;
        fd_bind(assembly, holding,
                fd_mix(fd_mix(holding->key, holding->piece), fd_hash_string(mesh->text)),
                fd_format(scratch, "its placement along %s is Replicate",
                          fd_dims_text(scratch, mesh, whole_dims)),
                FD_DECLARED);
    }
    const uint32_t left_out = long_dims(root) & ~sharding->spanned_dims;
    const uint32_t dims = left_out & replicating_dims(known, root);
    if (!dims || fd_is_expert(holding)) {
        return;
    }
    const uint64_t place = fd_mesh_place(root, fd_holder(holding), left_out & ~dims);
    const char *reason =
        fd_format(scratch,
                  mesh ? "its own mesh leaves out %s"
                       : "it is a plain tensor among DTensors, and so whole along %s",
                  fd_dims_text(scratch, root, dims));
    fd_bind(assembly, holding,
            fd_mix(fd_mix(holding->key, holding->piece), fd_mix(place, fd_hash_string(root->text))),
            reason, FD_DECLARED);
}

static void declare(const declarations *known, fd_holding *holding) {
    fd_assembly *assembly = known->assembly;
    const fd_sharding sharding = fd_sharding_of(&known->shardings, holding);
    const bool is_cut_by_hand = sharding.is_megatron_shard || sharding.is_megatron_expert;
    holding->is_marked_shard = is_cut_by_hand;
    holding->is_marked_shared = sharding.is_megatron_shared;
    if (sharding.mesh || (known->root && !is_cut_by_hand && !holding->layout->global_shape)) {
        declare_by_mesh(known, holding, &sharding);
    }
    holding->is_declared_shard |= is_cut_by_hand || holding->layout->global_shape;
    holding->is_under_ddp = sharding.ddp_group;
    if (sharding.ddp_group) {
        fd_bind(assembly, holding,
                fd_mix(fd_mix(holding->key, holding->piece), fd_hash_string(sharding.ddp_group)),
                "DDP wraps it", FD_DECLARED);
    }
    holding->is_gathered = sharding.zero_group;
    if (sharding.zero_group) {
        fd_bind(assembly, holding, fd_mix(holding->key, fd_hash_string(sharding.zero_group)),
                "ZeRO gathers it after each step", FD_DECLARED);
    }
    if (known->uses_megatron && !is_cut_by_hand && !fd_is_expert(holding) &&
        !fd_is_outside_models(holding)) {
        fd_bind(assembly, holding,
                fd_mix(fd_mix(holding->key, holding->piece), holding->member->stage),
                "Megatron's tensor_model_parallel is set on other parameters, and not on it",
                FD_DECLARED);
    }
}

void fd_apply_declarations(fd_assembly *assembly) {
    declarations known = {0};
    for (size_t i = 0; i < assembly->open.count; i++) {
        fd_holding *holding = assembly->open.items[i];
        if (!i || holding->member != assembly->open.items[i - 1]->member) {
            known = (declarations){
                .assembly = assembly,
                .shardings = fd_read_shardings(assembly->scratch, holding->member->process)};
            for (size_t k = 0; k < known.shardings.all.count; k++) {
                known.root = known.root ? known.root : known.shardings.all.items[k].root;
                known.uses_megatron |= known.shardings.all.items[k].is_megatron_shard;
            }
        }
        declare(&known, holding);
    }
}
