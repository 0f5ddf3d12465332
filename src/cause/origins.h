/* Groups leads into origins, so that each is reported once. */
#ifndef FD_CAUSE_ORIGINS_H
#define FD_CAUSE_ORIGINS_H

#include "cause/options.h"
#include "cause/walk.h"

/* When a lead is, in an order that holds across ranks as far as one can. */
typedef struct fd_moment {
    int64_t step;
    size_t index;
    int64_t rank;
} fd_moment;

typedef struct fd_origin {
    size_t merged_into; /* its own index, if it stands */
    fd_moment moment;
    fd_finding finding;
    uint64_t leads;
    bool is_ignored;
    bool on_several_ranks;
} fd_origin;

/* A lead that is an origin only if no better one turns up in its step. */
typedef struct fd_candidate {
    bool exists;
    fd_origin origin;
    fd_keys keys;
} fd_candidate;

typedef struct fd_origins {
    const fd_options *options;
    FD_VECTOR(fd_origin) all;
    fd_map by_key;  /* indices, from 1 */
    fd_map derived; /* keys of leads that were traced through Python */
    fd_map doubts;  /* keys of dependent leads that were warned about */
    fd_strings doubted;
    fd_candidate earliest; /* of the turns so far */
    fd_candidate earliest_blind;
} fd_origins;

/* Takes in the leads of one step's walk, while their pages are loaded. */
void fd_absorb_leads(fd_origins *origins, fd_walk *walk);
/* The same for one turn of ranks. The step's last turn goes to fd_absorb_leads. */
void fd_absorb_some_leads(fd_origins *origins, fd_walk *walk);
bool fd_has_any_lead(const fd_origins *origins);
bool fd_origins_have(const fd_origins *origins, uint64_t key);
/* Appends the findings to the report, earliest first. Returns how many --ignore left out. */
size_t fd_list_findings(fd_origins *origins, fd_walk *walk);

#endif
