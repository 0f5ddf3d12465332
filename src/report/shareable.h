/* A report as it may leave the machine. Call it under fd_catch_oom. */
#ifndef FD_REPORT_SHAREABLE_H
#define FD_REPORT_SHAREABLE_H

#include "model/excerpts.h"

/* A copy with secrets masked, which always has testimony and excerpts. It borrows from the
 * original and from `arena`, and is not freed. */
fd_report fd_shareable_report(fd_arena *arena, const fd_report *report);

#endif
