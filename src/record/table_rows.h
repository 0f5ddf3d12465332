/* Reads only the rows that an op takes from a huge table. */
#ifndef FD_RECORD_TABLE_ROWS_H
#define FD_RECORD_TABLE_ROWS_H

#include "trace/writer.h"

/* Returns false if the table should be read whole. Both operands must be describable. */
bool fd_read_table_rows(const fd_operand *table, const fd_operand *indices, fd_table_rows *out);

#endif
