/* Pairs, in order, what is left of two sequences once their keys have paired all they can. It knows
 * items by their positions alone. */
#ifndef FD_ALIGN_IN_ORDER_H
#define FD_ALIGN_IN_ORDER_H

#include <stdbool.h>
#include <stdint.h>

#include "base/arena.h"

#define FD_UNPAIRED SIZE_MAX

typedef FD_VECTOR(size_t) fd_positions;

typedef struct fd_sequences {
    void *context;
    size_t length;           /* of the first sequence */
    fd_positions waiting[2]; /* each one's unpaired items, in order */
    /* The place in the second sequence of an item of the first, or FD_UNPAIRED. */
    size_t (*partner)(void *context, size_t a);
    /* 0 if the two must not be paired. */
    uint32_t (*likeness)(void *context, size_t a, size_t b);
    void (*join)(void *context, size_t a, size_t b);
} fd_sequences;

void fd_pair_in_order(fd_arena *scratch, const fd_sequences *both);

#endif
