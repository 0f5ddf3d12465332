/* Adds shards up. Several ranks may hold one place, as replicas or for their own batches. On any
 * mesh, the k-th holders of all places are one group, so each k gives a whole of its own. */
#include "analysis/boundaries/boundary.h"
#include "trace/describe.h"

static double count_elements(const int64_t *shape, int ndim) {
    double elements = 1;
    for (int dim = 0; dim < ndim; dim++) {
        elements *= (double)shape[dim];
    }
    return elements;
}

static fd_whole begin_whole(const fd_piece *piece, const fd_fingerprint *print) {
    const fd_layout *layout = piece->access->layout;
    const int64_t *shape = layout->global_shape ? layout->global_shape : layout->shape;
    return (fd_whole){piece, shape, layout->ndim, (double)layout->elements, *print, NAN};
}

static uint64_t count_up(fd_arena *arena, fd_map *counts, uint64_t key) {
    return fd_map_put(arena, counts, key, fd_map_get(counts, key) + 1);
}

fd_wholes fd_assemble(fd_arena *arena, const fd_pieces *pieces) {
    fd_wholes wholes = {0};
    fd_map holders = {0};
    fd_map groups = {0}; /* indices into `wholes`, from 1 */
    FD_RESERVE(arena, wholes, pieces->count);
    for (size_t i = 0; i < pieces->count; i++) {
        const fd_piece *piece = &pieces->items[i];
        const fd_layout *layout = piece->access->layout;
        fd_fingerprint print;
        if (!layout->elements) {
            continue;
        }
        if (!fd_access_fingerprint(piece->access, &print) || !(print.flags & FD_HAS_STATISTICS)) {
            return (fd_wholes){0};
        }
        if (!layout->global_shape) {
            FD_PUSH(arena, wholes, begin_whole(piece, &print));
            continue;
        }
        const size_t bytes = (size_t)layout->ndim * sizeof(int64_t);
        const double elements = count_elements(layout->global_shape, layout->ndim);
        const uint64_t tensor = fd_mix(fd_hash_bytes(&elements, sizeof elements), piece->call);
        const uint64_t place = fd_mix(tensor, fd_hash_bytes(layout->global_offset, bytes));
        const uint64_t group = fd_mix(tensor, count_up(arena, &holders, place));
        const uint64_t index = fd_map_get(&groups, group);
        if (index) {
            fd_fingerprint_add(&wholes.items[index - 1].print, &print);
            wholes.items[index - 1].elements += (double)layout->elements;
        } else {
            FD_PUSH(arena, wholes, begin_whole(piece, &print));
            fd_map_put(arena, &groups, group, wholes.count);
        }
    }
    for (size_t i = 0; i < wholes.count; i++) {
        const fd_whole *whole = &wholes.items[i];
        if (whole->elements != count_elements(whole->shape, whole->ndim)) {
            return (fd_wholes){0};
        }
    }
    return wholes;
}
