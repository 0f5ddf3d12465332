/* Summarises rows of a tensor. Equal values give equal summaries, whatever their strides. */
#ifndef FD_RECORD_ROW_SUMMARY_H
#define FD_RECORD_ROW_SUMMARY_H

#include "trace/rows.h"

/* A row is `parts` runs of `length` elements. Strides are in elements. */
typedef struct fd_row_layout {
    const char *data;
    fd_dtype dtype;
    int64_t batch_stride;
    int64_t column_stride;
    int64_t parts;
    int64_t part_stride;
    int64_t length;
    int64_t stride;
} fd_row_layout;

/* In bytes. */
static inline int64_t fd_row_offset(const fd_row_layout *layout, size_t row, size_t column) {
    return ((int64_t)row * layout->batch_stride + (int64_t)column * layout->column_stride) *
           (int64_t)fd_dtype_size(layout->dtype);
}

static inline const char *fd_row_start(const fd_row_layout *layout, size_t row, size_t column) {
    return layout->data + fd_row_offset(layout, row, column);
}

fd_row fd_summarize_row(const fd_row_layout *layout, size_t row, size_t column);

#endif
