/* Which pages stay loaded. No pointer into a page may be kept across any of these. In each, `other`
 * is the cohort that this one is paired with, or NULL. */
#ifndef FD_ALIGN_MEMORY_H
#define FD_ALIGN_MEMORY_H

#include "align/track.h"

/* The bytes that pages may take, from FIRSTDIFF_MEMORY_MB. */
fd_status fd_memory_budget(size_t *bytes, fd_error *error);
/* About what a step will take once it is loaded. */
size_t fd_page_bytes(const fd_step_entry *entry);

/* Drops every page. */
void fd_cohort_close(fd_cohort *cohort);
/* At the end of a step, drops the pages that the next is unlikely to need. */
void fd_cohort_trim(fd_cohort *cohort, fd_cohort *other, int64_t current_step);
/* Drops all pages but those of pinned tracks. */
void fd_cohort_release(fd_cohort *cohort, fd_cohort *other);

#endif
