/* A launch is one `firstdiff record`: of a whole job, or of one node's part of it. */
#ifndef FD_TRACE_LAUNCH_H
#define FD_TRACE_LAUNCH_H

#include "base/arena.h"
#include "firstdiff/record.h"
#include "trace/writer.h"
#include <stdbool.h>

/* Which job a launch is part of, going by what its launcher has put in its command and environment.
 * docs/guides/large-jobs.md lists the launchers. */

typedef struct fd_membership {
    /* The same in all launches of the job. NULL if there can be no other launch. */
    const char *key;
    /* Whether the job, run again, would have the same key: then it must be seen to be going on. */
    bool is_reusable;
    /* This launch's place in the job, which no other has. NULL if there is no telling. */
    const char *slot;
    /* Without a slot, how many launches the job has; 0 if that may change. */
    long slot_count;
    /* For the launch's facts; each may be NULL. */
    const char *job;
    const char *step;
    const char *requeue;
} fd_membership;

/* `command` ends with NULL. */
fd_membership fd_find_membership(fd_arena *arena, const char *const *command);

/* Decides who may record into a folder: anyone if it is empty, and then only the rest of that job.
 */

#define FD_CLAIM_FOLDER "claims"

typedef struct fd_claim {
    const char *run;  /* a random name, the same for all launches that share the folder */
    const char *slot; /* the path of this launch's marker, or NULL */
} fd_claim;

/* Creates the folder if need be. FD_EXISTS if it holds anything that is not this job's. */
fd_status fd_claim_folder(fd_arena *arena, const char *folder, const fd_membership *member,
                          fd_claim *claim, fd_error *error);
/* A launch that has no job to share with claims a folder by its one file, `name`, and then must
 * see that no other did so at the same time. */
fd_status fd_check_alone(fd_arena *arena, const char *folder, const char *name, fd_error *error);
/* Gives up the slot, and the folder too if the job has nothing else in it. */
void fd_release_claim(fd_arena *arena, const char *folder, const fd_claim *claim);

/* The file in a run that says how a job, or one node's part of it, was launched and how it ended.
 */

/* Gives the job's processes the launch's identity. */
#define FD_LAUNCH_VARIABLE "FIRSTDIFF_LAUNCH"

typedef struct fd_launch_file {
    fd_arena *arena;
    const char *folder;
    const char *path;
    const char *identity;
    fd_claim claim;
} fd_launch_file;

/* Fills a launch whose `arena` and `folder` are set. Unlike fd_run_create, it joins the job's other
 * launches in the folder, and promises an exit status. */
fd_status fd_launch_begin(fd_launch_file *launch, const char *const *command, fd_error *error);
/* Adds the job's exit status, as a shell gives it. */
fd_status fd_launch_finish(fd_launch_file *launch, int exit_status, fd_error *error);
/* Undoes fd_launch_begin for a job that never started, so that the folder can be used again. */
void fd_launch_abandon(const fd_launch_file *launch);

/* Notes in a process's facts which launch it came from. `folder` is absolute, with no links. */
void fd_note_launch(fd_tables *tables, fd_arena *scratch, const char *folder);

#endif
