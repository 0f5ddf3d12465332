/* The copies of source files that a run keeps, named by a hash so that ranks share them. */
#ifndef FD_TRACE_SOURCE_H
#define FD_TRACE_SOURCE_H

#include "trace/writer.h"

enum { FD_LONGEST_SOURCE = 4 << 20 };

/* Stores `text` as the source of `file`, and a fact that says so. A copy that cannot be written
 * only costs the report its quoted lines, so it is no failure. */
void fd_source_store(fd_writer *writer, fd_arena *scratch, const char *folder, const char *file,
                     const char *text, size_t size);

#endif
