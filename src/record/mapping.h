/* A file that is written by storing into memory, so that what was stored outlives the process. */
#ifndef FD_RECORD_MAPPING_H
#define FD_RECORD_MAPPING_H

#include "base/arena.h"
#include "trace/cells.h"

/* Creates it, full of zeros. NULL if that fails, which leaves no file. Should the file be truncated
 * or its disk fail, it turns into plain memory. Call it under fd_catch_oom. */
fd_position_file *fd_mapping_create(fd_arena *scratch, const char *path);
void fd_mapping_close(fd_position_file *file);

#endif
