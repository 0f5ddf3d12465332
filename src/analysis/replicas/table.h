/* What the report says of each parameter, apart from the origins. */
#ifndef FD_ANALYSIS_REPLICAS_TABLE_H
#define FD_ANALYSIS_REPLICAS_TABLE_H

#include "analysis/replicas/roster.h"

/* Fills `replicated` and `unreplicated`, and warns of what could drift or could not be told. */
void fd_tabulate(const fd_roster *roster);

#endif
