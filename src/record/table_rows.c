#include "record/table_rows.h"

#include "trace/extent.h"

/* A digest of rows shows a change only against the other run's, and not against the table's last
 * write. So a table is read whole unless that takes milliseconds, and the rows far less. */
#define SMALLEST_HUGE_TABLE ((int64_t)64 << 20)
enum { ROWS_FOR_EACH_TAKEN = 8, BYTES_THAT_A_CALL_COSTS = 4096 };

static bool is_plain(const fd_operand *operand) {
    return operand->device == FD_CPU && operand->tensor.data && operand->tensor.strides &&
           !operand->tensor.global_shape && !operand->sparse && !operand->signs;
}

/* In row-major order. */
static int64_t index_at(const fd_tensor *indices, int64_t position) {
    int64_t offset = 0;
    for (int dim = indices->ndim; dim-- > 0; position /= indices->shape[dim]) {
        offset += position % indices->shape[dim] * indices->strides[dim];
    }
    return indices->dtype == FD_INT64 ? ((const int64_t *)indices->data)[offset]
                                      : ((const int32_t *)indices->data)[offset];
}

bool fd_read_table_rows(const fd_operand *table, const fd_operand *indices, fd_table_rows *out) {
    const fd_tensor *whole = &table->tensor;
    const fd_tensor *chosen = &indices->tensor;
    const fd_span hull = fd_tensor_hull(whole, 0);
    const int64_t bytes = hull.end - hull.start;
    if (bytes < SMALLEST_HUGE_TABLE || !is_plain(table) || !is_plain(indices) ||
        (chosen->dtype != FD_INT64 && chosen->dtype != FD_INT32)) {
        return false;
    }
    int64_t count = 1;
    for (int dim = 0; dim < chosen->ndim; dim++) {
        count *= chosen->shape[dim];
    }
    const int64_t rows = whole->shape[0];
    if (count > rows / ROWS_FOR_EACH_TAKEN || count > bytes / BYTES_THAT_A_CALL_COSTS) {
        return false;
    }
    fd_tensor row = {.dtype = whole->dtype,
                     .ndim = whole->ndim - 1,
                     .shape = whole->shape + 1,
                     .strides = whole->strides + 1};
    const int64_t step = whole->strides[0] * (int64_t)fd_dtype_size(whole->dtype);
    *out = (fd_table_rows){0};
    for (int64_t position = 0; position < count; position++) {
        const int64_t given = index_at(chosen, position);
        const int64_t index = given < 0 ? given + rows : given;
        if (index < 0 || index >= rows) {
            return false;
        }
        fd_fingerprint print;
        row.data = (const char *)whole->data + index * step;
        if (fd_fingerprint_tensor(&row, FD_DIGEST_ONLY, NULL, &print, NULL) != FD_OK) {
            return false;
        }
        out->indices = fd_mix(out->indices, (uint64_t)index);
        out->digest = fd_mix(out->digest, print.digest);
    }
    return true;
}
