#include "trace/rows.h"

#include "trace/bytes.h"

fd_rows fd_rows_of(const fd_op *op) {
    static const size_t sizes[] = {[FD_TOKENS] = sizeof(fd_token),
                                   [FD_SAMPLED_ROWS] = sizeof(fd_row),
                                   [FD_LAST_ROWS] = sizeof(fd_row),
                                   [FD_SAME_ROWS] = 1,
                                   [FD_CHOICES] = sizeof(fd_choice)};
    fd_cursor record = {op->extras->rows, op->extras->row_bytes, false};
    fd_rows rows = {.kind = fd_take_below(&record, FD_COUNT(sizes))};
    if (!rows.kind) {
        return rows;
    }
    rows.width = fd_take_below(&record, UINT32_MAX);
    rows.columns = fd_take_below(&record, FD_MOST_TOKENS + 1);
    rows.flags = fd_take_below(&record, UINT32_MAX);
    rows.count = record.left / sizes[rows.kind];
    rows.tokens = (const fd_token *)record.at;
    const bool is_whole =
        rows.kind != FD_TOKENS || (rows.count && rows.columns && rows.count % rows.columns == 0);
    return record.failed || !is_whole || rows.count > FD_MOST_TOKENS ? (fd_rows){0} : rows;
}
