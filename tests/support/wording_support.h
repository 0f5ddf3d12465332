#ifndef FD_TESTS_WORDING_SUPPORT_H
#define FD_TESTS_WORDING_SUPPORT_H

#include "report/wording/wording.h"

/* The report as the writers see it. It lasts as long as the report. */
static inline const fd_report *worded(const fd_report *report) {
    fd_arena *arena = (fd_arena *)&report->arena;
    const fd_report copy = fd_worded_report(arena, report);
    return fd_copy(arena, &copy, sizeof copy);
}

#endif
