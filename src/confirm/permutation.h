/* Whether two row-major tensors of one dtype and shape hold the same elements in another order. */
#ifndef FD_CONFIRM_PERMUTATION_H
#define FD_CONFIRM_PERMUTATION_H

#include "base/arena.h"
#include "firstdiff/fingerprint.h"

bool fd_is_permutation(fd_arena *arena, const fd_tensor *a, const fd_tensor *b, uint64_t elements);
/* The first dimension along which whole slices of several elements were reordered, or -1. It goes
 * by the slices' 64-bit hashes. */
int fd_permuted_axis(fd_arena *arena, const fd_tensor *a, const fd_tensor *b, uint64_t elements);

#endif
