/* Groups candidates into origins, so that each is reported once. */
#ifndef FD_ANALYSIS_OPS_ORIGINS_H
#define FD_ANALYSIS_OPS_ORIGINS_H

#include "analysis/ops/walk.h"
#include "base/union_find.h"
#include "model/options.h"

/* When a candidate is, in an order that holds across ranks as far as one can. */
typedef struct fd_run_position {
    int64_t step;
    size_t index; /* twice the op's index in run A, so that an op of run B can go between two */
    int64_t rank;
} fd_run_position;

typedef struct fd_origin {
    fd_run_position position; /* of its earliest candidate */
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
    fd_union_find merged; /* of indices into `all`; only the roots are reported */
    fd_map by_key;        /* indices, from 1 */
    fd_map derived;       /* keys of candidates that were traced through Python */
    fd_map warned_keys;   /* keys of dependent candidates that were warned about */
    fd_strings warnings;  /* those warnings */
    bool warned_of_feedback;
    fd_fallback earliest; /* of the batches of ranks so far */
    fd_fallback earliest_untraceable;
} fd_origins;

/* Takes in the candidates of one step's walk, while their graphs are loaded. */
void fd_group_candidates(fd_origins *origins, fd_walk *walk);
/* The same for one batch of ranks. The step's last batch goes to fd_group_candidates. */
void fd_group_batch_candidates(fd_origins *origins, fd_walk *walk);
bool fd_has_any_candidate(const fd_origins *origins);
bool fd_origins_have(const fd_origins *origins, uint64_t key);
/* Appends the findings to the report, earliest first. Returns how many --ignore left out. */
size_t fd_list_findings(fd_origins *origins, fd_walk *walk);

#endif
