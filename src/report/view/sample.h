/* Choosing a few steps or ranks out of many. */
#ifndef FD_REPORT_VIEW_SAMPLE_H
#define FD_REPORT_VIEW_SAMPLE_H

#include <stdint.h>

#include "base/arena.h"

typedef FD_VECTOR(int64_t) fd_numbers;

/* Sorts, and drops repeats. */
void fd_sort_numbers(fd_numbers *numbers);

/* At most `most` of the sorted `all`, in order. The `keys` come first, as far as there is room;
 * then up to `nearby` around the first key; the rest are spread evenly from end to end. */
fd_numbers fd_sample_numbers(fd_arena *arena, const fd_numbers *all, const fd_numbers *keys,
                             size_t most, size_t nearby);

#endif
