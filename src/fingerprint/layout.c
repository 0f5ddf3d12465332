#include "fingerprint/layout.h"

#include <inttypes.h>
#include <string.h>

#include "base/error.h"
#include "fingerprint/dtype.h"
#include "fingerprint/keys.h"
#include "fingerprint/signs.h"

enum { LARGE_BYTES = 4 << 20 };

/* A broadcast view that is larger, and repeats its numbers this often, is read without its repeats.
 * Hardly a job holds such values densely, and an exact digest would take over 10 ms. */
#define LARGEST_BROADCAST ((size_t)16 << 30)
enum { FEWEST_REPEATS = 1024 };

static fd_status check_fields(const fd_tensor *tensor, fd_error *error) {
    if (!fd_dtype_is_known(tensor->dtype)) {
        return FD_FAIL(error, FD_INVALID, "dtype %d is unknown; pass one of the fd_dtype constants",
                       (int)tensor->dtype);
    }
    if (tensor->ndim < 0 || tensor->ndim > FD_MAX_DIMS) {
        return FD_FAIL(error, FD_INVALID, "the tensor has %d dimensions; it may have 0 to %d",
                       tensor->ndim, FD_MAX_DIMS);
    }
    if (tensor->ndim > 0 && tensor->shape == NULL) {
        return FD_FAIL(error, FD_INVALID, "the shape is NULL; give a size for each dimension");
    }
    if (tensor->ndim > 0 && (tensor->global_shape == NULL) != (tensor->global_offset == NULL)) {
        return FD_FAIL(
            error, FD_INVALID,
            "a shard needs its global shape and its global offset; give both or neither");
    }
    return FD_OK;
}

static fd_status check_dimension(const fd_tensor *tensor, int dim, fd_error *error) {
    const int64_t length = tensor->shape[dim];
    if (length < 0) {
        return FD_FAIL(error, FD_INVALID, "dimension %d has size %" PRId64 "; it must be 0 or more",
                       dim, length);
    }
    if (tensor->global_shape == NULL) {
        return FD_OK;
    }
    const int64_t whole = tensor->global_shape[dim];
    const int64_t offset = tensor->global_offset[dim];
    /* An uneven split can leave an empty shard whose offset is past the end. */
    if (offset < 0 || whole < length || (length > 0 && offset > whole - length)) {
        return FD_FAIL(error, FD_INVALID,
                       "in dimension %d, a shard of size %" PRId64 " at offset %" PRId64
                       " does not fit the global size %" PRId64 "; check its placement",
                       dim, length, offset, whole);
    }
    return FD_OK;
}

static void add_outer_axis(fd_element_order *layout, fd_axis axis) {
    fd_axis *inner = &layout->axes[layout->axis_count - 1];
    const bool follows_in_index = axis.index_stride == inner->index_stride * inner->length;
    if (follows_in_index && inner->length == 1) {
        *inner = axis;
    } else if (follows_in_index && (size_t)axis.stride == (size_t)inner->stride * inner->length) {
        inner->length *= axis.length;
    } else {
        layout->axes[layout->axis_count++] = axis;
    }
}

/* Returns false if a count or a distance in bytes overflows. */
static bool add_axes(const fd_tensor *tensor, fd_element_order *layout) {
    const ptrdiff_t element_size = (ptrdiff_t)fd_dtypes[tensor->dtype].size;
    ptrdiff_t bytes = element_size;
    ptrdiff_t reach = 0;
    int64_t index_stride = (int64_t)layout->axes[0].length;
    bool overflow = false;
    for (int dim = tensor->ndim - 1; dim >= 0; dim--) {
        const int64_t length = tensor->shape[dim];
        const int64_t whole = tensor->global_shape != NULL ? tensor->global_shape[dim] : length;
        if (length > 1) {
            ptrdiff_t stride = bytes;
            ptrdiff_t span;
            if (tensor->strides != NULL) {
                overflow |= __builtin_mul_overflow(tensor->strides[dim], element_size, &stride);
            }
            overflow |= __builtin_mul_overflow(stride, stride < 0 ? -length : length, &span);
            overflow |= __builtin_add_overflow(reach, span, &reach);
            overflow |= __builtin_mul_overflow(bytes, length, &bytes);
            add_outer_axis(layout, (fd_axis){(size_t)length, stride, (uint64_t)index_stride});
        }
        if (tensor->global_offset != NULL) {
            layout->index += (uint64_t)tensor->global_offset[dim] * (uint64_t)index_stride;
        }
        overflow |= __builtin_mul_overflow(index_stride, whole, &index_stride);
    }
    layout->bytes = (size_t)bytes;
    layout->is_large = bytes >= LARGE_BYTES;
    return !overflow;
}

/* Leaves one copy of a huge broadcast view's numbers. They get indices that no tensor has, which
 * depend on where the view repeats and where it lies, so that other values give another digest. */
static void drop_repeats(fd_element_order *layout) {
    size_t repeats = 1;
    for (int i = 0; i < layout->axis_count; i++) {
        repeats *= layout->axes[i].stride ? 1 : layout->axes[i].length;
    }
    if (repeats < FEWEST_REPEATS) {
        return;
    }
    const fd_element_order view = *layout;
    uint64_t key = fd_random(view.index);
    uint64_t numbers = 1;
    layout->axis_count = 1;
    layout->axes[0] = (fd_axis){1, (ptrdiff_t)layout->size, 1};
    for (int i = 0; i < view.axis_count; i++) {
        const fd_axis axis = view.axes[i];
        if (!axis.stride) {
            key = fd_random(fd_random(key + axis.length) + axis.index_stride);
        } else if (axis.length > 1) {
            add_outer_axis(layout, (fd_axis){axis.length, axis.stride, numbers});
            numbers *= axis.length;
        }
    }
    layout->index = ((uint64_t)1 << 62 | key >> 2) / FD_BLOCK * FD_BLOCK;
    layout->bytes /= repeats;
    layout->is_large = layout->bytes >= LARGE_BYTES;
    layout->is_whole = false;
}

fd_status fd_element_order_of(const fd_tensor *tensor, fd_element_order *layout, fd_error *error) {
    FD_TRY(check_fields(tensor, error));
    bool is_empty = false;
    bool is_whole = true;
    for (int dim = 0; dim < tensor->ndim; dim++) {
        FD_TRY(check_dimension(tensor, dim, error));
        is_empty |= tensor->shape[dim] == 0;
        is_whole &= tensor->global_shape == NULL || tensor->global_shape[dim] == tensor->shape[dim];
    }
    layout->data = tensor->data;
    layout->index = 0;
    layout->dtype = fd_dtypes[tensor->dtype].part;
    layout->size = fd_dtypes[layout->dtype].size;
    layout->bytes = 0;
    layout->signs = 0;
    layout->is_whole = is_whole;
    layout->is_large = false;
    layout->axis_count = 1;
    layout->axes[0] = (fd_axis){layout->dtype == tensor->dtype ? 1 : 2, (ptrdiff_t)layout->size, 1};
    if (is_empty) {
        return FD_OK;
    }
    if (tensor->data == NULL) {
        return FD_FAIL(error, FD_INVALID,
                       "the tensor has elements but its data is NULL; pass one that has storage");
    }
    if (!add_axes(tensor, layout)) {
        return FD_FAIL(error, FD_INVALID,
                       "the tensor's size does not fit in 63 bits; check its shape and strides");
    }
    if (layout->bytes > LARGEST_BROADCAST) {
        drop_repeats(layout);
    }
    return FD_OK;
}

void fd_layout_copy_out(const fd_element_order *layout, uint8_t *to) {
    if (layout->axis_count == 1 && layout->axes[0].stride == (ptrdiff_t)layout->size &&
        !layout->signs) {
        memcpy(to, layout->data, layout->bytes);
        return;
    }
    for (size_t number = 0; number * layout->size < layout->bytes; number++) {
        const uint8_t *from = layout->data;
        size_t rest = number;
        for (int i = 0; i < layout->axis_count; i++) {
            from += (ptrdiff_t)(rest % layout->axes[i].length) * layout->axes[i].stride;
            rest /= layout->axes[i].length;
        }
        memcpy(to + number * layout->size, from, layout->size);
        fd_apply_signs(to + number * layout->size, number, 1, layout->dtype, layout->signs);
    }
}
