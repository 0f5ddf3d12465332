/* The ranks that meet in a collective, and their launches of it. */
#ifndef FD_ALIGN_GROUPS_H
#define FD_ALIGN_GROUPS_H

#include "align/track.h"

typedef FD_VECTOR(fd_node *) fd_launches;

/* The tracks, by rank, that a launch's results may come from. It loads nothing. */
fd_tracks fd_sources_of_launch(const fd_node *launch);
/* How many of them they do come from, in a run that lacks no rank. */
size_t fd_contributor_count(const fd_node *launch);
/* The launch by which that track contributes to this one's results, or NULL. */
fd_node *fd_contribution(const fd_node *launch, fd_track *track);
/* All such launches, on this rank and others. */
fd_launches fd_contributors(fd_arena *arena, const fd_node *launch, bool *is_complete);

#endif
