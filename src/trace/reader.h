/* Opens runs and loads their steps. Call these under fd_catch_oom. */
#ifndef FD_TRACE_READER_H
#define FD_TRACE_READER_H

#include "trace/model.h"

/* Fills a zeroed `run`, which then must not move. Close it even after a failure.
 * A run that recorded nothing opens, with no processes. */
fd_status fd_run_open(const char *folder, fd_run *run, fd_error *error);
void fd_run_close(fd_run *run);

/* NULL if the process has no ops in that step. */
const fd_step_entry *fd_find_step(const fd_process *process, int64_t number);
const fd_step_entry *fd_find_step_of(const fd_process *process, uint64_t serial);

/* About what a step will take once it is loaded and indexed. */
size_t fd_graph_bytes(const fd_step_entry *entry);

/* Fills a zeroed `step`, within the run's budget. Free `step->arena` even after a
 * failure. A step that is dropped gives FD_MISSING, which is no damage. */
fd_status fd_step_load(const fd_process *process, const fd_step_entry *entry, fd_step *step,
                       fd_error *error);
/* The same, for the two runs' steps of one number in turn, which share `known`. */
struct fd_unpacked_parts;
fd_status fd_step_load_beside(const fd_process *process, const fd_step_entry *entry, fd_step *step,
                              struct fd_unpacked_parts *known, fd_error *error);
/* Fails as fd_step_load would on damage, many times as fast. Threads may call both at once. */
fd_status fd_step_verify(const fd_process *process, const fd_step_entry *entry, fd_error *error);

/* The value that held at `step` (INT64_MAX for the last), or NULL. */
const char *fd_fact_at(const fd_facts *facts, const char *key, int64_t step);
/* The last value, if that is a number and not negative. */
int64_t fd_number_fact(const fd_facts *facts, const char *key, int64_t otherwise);

/* A line of the recorded source with no indentation, or "". It lives as long as the run. */
const char *fd_source_line(const fd_process *process, const char *file, uint32_t line);
/* The same, with its indentation. */
const char *fd_source_text(const fd_process *process, const char *file, uint32_t line);
/* How many lines of the file were recorded. */
size_t fd_source_length(const fd_process *process, const char *file);

#endif
