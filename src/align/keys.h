/* Hashes that say where in a program an op is, and are equal in two runs. They use the text of
 * source lines and never their numbers or paths, since the two runs are often two commits. */
#ifndef FD_ALIGN_KEYS_H
#define FD_ALIGN_KEYS_H

#include "graph/graph.h"

typedef struct fd_site_keys {
    uint64_t name;   /* the op's */
    uint64_t line;   /* the innermost line outside PyTorch; a backward op's is its forward op's */
    uint64_t module; /* name, module and backward function */
    uint64_t near;   /* those and the line */
    uint64_t full;   /* those, the phase and the whole stack */
} fd_site_keys;

/* The slow path of fd_keys_of. */
const fd_site_keys *fd_find_keys(const fd_node *node);

static inline const fd_site_keys *fd_keys_of(const fd_node *node) {
    const fd_site_keys *const *known = fd_trace_of(node)->site_keys;
    const fd_site_keys *keys = known ? known[node->op->site->index] : NULL;
    return keys ? keys : fd_find_keys(node);
}

/* Mixes an op's scalar arguments into a key. */
uint64_t fd_mix_arguments(uint64_t key, const fd_op *op);

#endif
