/* The first pass over a trace file: its tables, its facts and where its steps lie. */
#ifndef FD_TRACE_SCAN_H
#define FD_TRACE_SCAN_H

#include "trace/model.h"

/* Fills a process whose `run` and `path` are set. After FD_DAMAGED, what was filled is usable. */
fd_status fd_scan_process(fd_process *process, fd_error *error);

#endif
