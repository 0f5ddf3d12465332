/* Whether a known issue fits one finding, and how well. */
#ifndef FD_CATALOGUE_MATCH_H
#define FD_CATALOGUE_MATCH_H

#include "catalogue/entries.h"

typedef struct fd_fit {
    size_t score;        /* 0 if it does not fit */
    const char *version; /* the affected version that was in use; NULL if none is known */
} fd_fit;

fd_fit fd_fit_of(const fd_known_issue *issue, const fd_clues *finding,
                 const fd_clues *surroundings);

#endif
