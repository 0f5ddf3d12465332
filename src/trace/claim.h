/* Decides who may record into a folder: anyone if it is empty, and then only the rest of that job.
 */
#ifndef FD_TRACE_CLAIM_H
#define FD_TRACE_CLAIM_H

#include "trace/membership.h"

#define FD_CLAIM_FOLDER "claims"

typedef struct fd_claim {
    const char *run;  /* a random name, the same for all launches that share the folder */
    const char *seat; /* the path of this launch's marker, or NULL */
} fd_claim;

/* Creates the folder if need be. FD_EXISTS if it holds anything that is not this job's. */
fd_status fd_claim_folder(fd_arena *arena, const char *folder, const fd_membership *member,
                          fd_claim *claim, fd_error *error);
/* A launch that has no job to share with claims a folder by its one file, `name`, and then must
 * see that no other did so at the same time. */
fd_status fd_check_alone(fd_arena *arena, const char *folder, const char *name, fd_error *error);
/* Gives up the seat, and the folder too if the job has nothing else in it. */
void fd_release_claim(fd_arena *arena, const char *folder, const fd_claim *claim);

#endif
