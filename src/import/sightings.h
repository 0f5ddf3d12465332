/* What each rank of an OpGuard packet saw. Call these under fd_catch_oom. */
#ifndef FD_IMPORT_SIGHTINGS_H
#define FD_IMPORT_SIGHTINGS_H

#include "import/call.h"
#include "import/packet.h"

typedef struct fd_rank_report {
    fd_seen_call calls[2];
    int64_t unpaired[2];       /* earlier events that the other run lacks */
    int64_t original_lines[2]; /* before the source was instrumented; 0 if unknown */
    const char *devices[2];    /* of the call's first tensor, or "" */
    bool differs;
    fd_observation seen;
    const char *collective; /* "dist.all_reduce at run1/file.py:12", or "" */
} fd_rank_report;

typedef FD_VECTOR(fd_rank_report) fd_rank_reports;

/* A rank that lacks a run is left out, and the report says so. */
fd_status fd_read_sightings(fd_packet *packet, fd_rank_reports *out, fd_error *error);
/* Makes the report's findings, and what it observes and infers of each rank. */
void fd_diagnose_sightings(fd_packet *packet, const fd_rank_reports *sightings);
/* Says what else differs between the runs, and returns whether anything does. */
bool fd_compare_circumstances(fd_report *report, const fd_rank_reports *sightings);
/* Appends the hypotheses that need no catalogue. */
void fd_add_general_hypotheses(fd_report *report, bool circumstances_differ);

#endif
