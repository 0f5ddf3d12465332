/* Groups candidates into origins, so that each is reported once. */
#ifndef FD_ANALYSIS_OPS_ORIGINS_H
#define FD_ANALYSIS_OPS_ORIGINS_H

#include "analysis/ops/walk.h"
#include "model/options.h"

/* When a candidate is, in an order that holds across ranks as far as one can. */
typedef struct fd_run_position {
    int64_t step;
    size_t index;
    int64_t rank;
} fd_run_position;

typedef struct fd_origin {
    size_t merged_into; /* its own index, if it stands */
    fd_run_position moment;
    fd_finding finding;
    uint64_t candidates;
    bool is_ignored;
    bool on_several_ranks;
} fd_origin;

/* A candidate that is an origin only if no better one turns up in its step. */
typedef struct fd_fallback {
    bool exists;
    fd_origin origin;
    fd_keys keys;
} fd_fallback;

typedef struct fd_origins {
    const fd_options *options;
    FD_VECTOR(fd_origin) all;
    fd_map by_key;  /* indices, from 1 */
    fd_map derived; /* keys of candidates that were traced through Python */
    fd_map doubts;  /* keys of dependent candidates that were warned about */
    fd_strings doubted;
    fd_fallback earliest; /* of the turns so far */
    fd_fallback earliest_blind;
} fd_origins;

/* Takes in the candidates of one step's walk, while their graphs are loaded. */
void fd_group_candidates(fd_origins *origins, fd_walk *walk);
/* The same for one turn of ranks. The step's last turn goes to fd_group_candidates. */
void fd_group_batch_candidates(fd_origins *origins, fd_walk *walk);
bool fd_has_any_candidate(const fd_origins *origins);
bool fd_origins_have(const fd_origins *origins, uint64_t key);
/* Appends the findings to the report, earliest first. Returns how many --ignore left out. */
size_t fd_list_findings(fd_origins *origins, fd_walk *walk);

#endif
