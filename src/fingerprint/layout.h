/* A checked tensor in its simplest form: where each number lies, and its logical index. */
#ifndef FD_FINGERPRINT_LAYOUT_H
#define FD_FINGERPRINT_LAYOUT_H

#include "firstdiff/fingerprint.h"

typedef struct fd_axis {
    size_t length;
    ptrdiff_t stride; /* in bytes */
    uint64_t index_stride;
} fd_axis;

/* Axes run from the innermost outwards, and those that can be walked as one are merged. There is
 * always a first axis, and its index stride is 1. */
typedef struct fd_element_order {
    const uint8_t *data;
    uint64_t index; /* of the number at `data` */
    fd_dtype dtype; /* never complex: the two parts make one more axis */
    size_t size;    /* of one number */
    size_t bytes;   /* of all of them; when 0, the axes mean nothing */
    uint32_t signs; /* FD_CONJUGATED only if the tensor is complex */
    bool is_whole;  /* not a part of a larger tensor */
    bool is_large;  /* the tensor, of which this may be a piece, outgrows a core's own caches */
    int axis_count;
    fd_axis axes[FD_MAX_DIMS + 1];
} fd_element_order;

fd_status fd_element_order_of(const fd_tensor *tensor, fd_element_order *layout, fd_error *error);

/* Copies all the numbers in logical order. Meant for tiny tensors. */
void fd_layout_copy_out(const fd_element_order *layout, uint8_t *to);

#endif
