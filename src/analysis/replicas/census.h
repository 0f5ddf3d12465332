/* Reads what one step of one rank says about its parameters. */
#ifndef FD_ANALYSIS_REPLICAS_CENSUS_H
#define FD_ANALYSIS_REPLICAS_CENSUS_H

#include "analysis/replicas/roster.h"

/* A mark, and the parameter that it belongs to. */
typedef struct fd_sighting {
    fd_holding *holding;
    fd_value *mark;
    fd_role role;
    const char *suffix;
} fd_sighting;

typedef FD_VECTOR(fd_sighting) fd_sightings;

/* A parameter that is new to the member is added to `newcomers`, or left out if that is NULL. */
fd_sightings fd_sight(fd_roster *roster, fd_member *member, const fd_step_graph *graph,
                      fd_holdings *newcomers);
uint64_t fd_quantity_key(const fd_sighting *sighting);

/* The marked parameter as it was before this step's training changed it. */
fd_value *fd_start_of(fd_value *mark);
/* Where to look for the gradient when no optimizer marks it: the update by hand, or NULL. */
fd_value *fd_update_by_hand(const fd_value *parameter);

/* Brings the member's holdings up to the end of this step. */
void fd_take_census(fd_roster *roster, fd_member *member, fd_step_graph *graph,
                    fd_holdings *newcomers);

#endif
