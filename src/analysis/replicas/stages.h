/* Pipeline stages hold different parameters, often under the same names. */
#ifndef FD_ANALYSIS_REPLICAS_STAGES_H
#define FD_ANALYSIS_REPLICAS_STAGES_H

#include "analysis/replicas/roster.h"

/* Notes whom the member exchanges messages with in this step, and whether it has the loss. */
void fd_note_links(fd_roster *roster, fd_member *member, const fd_step_graph *graph);
/* Gives every member its stage and its seat. */
void fd_find_stages(fd_roster *roster);

#endif
