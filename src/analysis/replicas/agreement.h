/* Who must agree with whom. Each rule gives a holding a key, and holdings that share a key become
 * one family. */
#ifndef FD_ANALYSIS_REPLICAS_AGREEMENT_H
#define FD_ANALYSIS_REPLICAS_AGREEMENT_H

#include "analysis/replicas/roster.h"

typedef enum fd_basis { FD_DECLARED, FD_INFERRED } fd_basis;

typedef struct fd_bond {
    fd_holding *holding;
    const char *reason;
    fd_basis basis;
} fd_bond;

/* The holdings that one step has brought, while the rules run. */
typedef struct fd_assembly {
    fd_roster *roster;
    fd_arena *scratch;
    fd_holdings open; /* those that the user has not ruled on, by rank */
    fd_holdings keyed;
    fd_map by_key; /* indices into `keyed`, from 1 */
    FD_VECTOR(fd_bond) bonds;
} fd_assembly;

/* Makes families of holdings that are new in this step. */
void fd_form_families(fd_roster *roster, const fd_holdings *newcomers);

fd_holding *fd_leader_of(fd_holding *holding);
/* `reason` completes "They must agree because", and must last as long as the step. */
void fd_unite(fd_assembly *assembly, fd_holding *a, fd_holding *b, const char *reason,
              fd_basis basis);
/* The first holding that was given this key, which may be this one. */
fd_holding *fd_first_with(fd_assembly *assembly, fd_holding *holding, uint64_t key);
/* Unites the holding with the earlier ones that were given this key and this reason. */
void fd_bind(fd_assembly *assembly, fd_holding *holding, uint64_t key, const char *reason,
             fd_basis basis);

/* The rules, in the order in which they run. */
void fd_apply_overrules(fd_assembly *assembly, const fd_holdings *newcomers);
void fd_apply_declarations(fd_assembly *assembly);
void fd_infer_from_values(fd_assembly *assembly);
void fd_infer_ties(fd_assembly *assembly);

/* Says in the report which of the user's rules matched nothing. */
void fd_check_overrules(const fd_roster *roster);

#endif
