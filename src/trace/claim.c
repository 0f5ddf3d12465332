/* The launches of a job start at once, on machines that share nothing but the folder. File locks
 * are often off or local on such file systems, so all rests on creating a file exclusively.
 * Whoever creates claims/job owns the folder for its job. Each launch then takes a slot in the same
 * way, which is what turns away the same command when it is run a second time. */
#include "trace/launch.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/files.h"
#include "base/text.h"
#include "trace/format.h"
#include "trace/reader.h"
#include "trace/scan.h"

enum {
    HASH_DIGITS = 16,
    OWNER_BYTES = 2 * HASH_DIGITS,
    PAUSE_MILLISECONDS = 20,
    MOST_PAUSES = 1500
};

typedef struct claimant {
    fd_arena *arena;
    const char *folder;
    const fd_membership *member;
    const char *claims;
    const char *owner; /* the path of the file that holds the job's hash and the run's name */
} claimant;

static claimant claimant_for(fd_arena *arena, const char *folder, const fd_membership *member) {
    const char *claims = fd_format(arena, "%s/" FD_CLAIM_FOLDER, folder);
    return (claimant){arena, folder, member, claims, fd_format(arena, "%s/job", claims)};
}

static const char *hexadecimal(fd_arena *arena, uint64_t number) {
    return fd_format(arena, "%016" PRIx64, number);
}

static fd_status make_folders(fd_arena *arena, const char *folder, fd_error *error) {
    char *path = fd_format(arena, "%s/", folder);
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        struct stat status;
        if (stat(path, &status) != 0 && mkdir(path, 0777) != 0 && errno != EEXIST) {
            return FD_FAIL(error, FD_IO, "cannot create %s: %s; choose a folder that you may write",
                           path, strerror(errno));
        }
        *slash = '/';
    }
    return FD_OK;
}

static fd_status refuse(const char *folder, const char *content, fd_error *error) {
    return FD_FAIL(error, FD_EXISTS,
                   "%s already holds %s, and nothing is overwritten; choose a new or empty folder, "
                   "or remove this one yourself",
                   folder, content);
}

fd_status fd_check_alone(fd_arena *arena, const char *folder, const char *name, fd_error *error) {
    fd_strings names = {0};
    const int failure = fd_list_folder(arena, folder, &names);
    if (failure) {
        return FD_FAIL(error, failure == ENOTDIR ? FD_EXISTS : FD_IO,
                       "cannot record into %s: %s; choose a new or empty folder", folder,
                       failure == ENOTDIR ? "it is a file" : strerror(failure));
    }
    const char *content = NULL;
    for (size_t i = 0; i < names.count; i++) {
        if (!fd_equal(names.items[i], name)) {
            content = fd_is_trace_name(names.items[i], FD_LAUNCH_PREFIX) ? "a run"
                      : content                                          ? content
                                                                         : "other files";
        }
    }
    return content ? refuse(folder, content, error) : FD_OK;
}

static void release_folder(const claimant *self) {
    unlink(self->owner);
    rmdir(self->claims);
}

/* The owner's file stays empty until its maker has seen that nothing else is in the folder. */
static fd_status try_to_own(const claimant *self, const char *job, fd_error *error) {
    const fd_status vacancy = fd_check_alone(self->arena, self->folder, FD_CLAIM_FOLDER, error);
    /* What the job's other launches have written comes after their claim. */
    if (access(self->owner, F_OK) == 0) {
        return FD_OK;
    }
    FD_TRY(vacancy);
    FD_TRY(make_folders(self->arena, self->claims, error));
    fd_status status = fd_write_file(self->owner, O_CREAT | O_EXCL, "", 0, error);
    if (status != FD_OK) {
        return status == FD_EXISTS ? FD_OK : status;
    }
    status = fd_check_alone(self->arena, self->folder, FD_CLAIM_FOLDER, error);
    if (status == FD_OK) {
        const char *text =
            fd_format(self->arena, "%s%s", job, hexadecimal(self->arena, fd_unique_number()));
        status = fd_write_file(self->owner, O_APPEND, text, OWNER_BYTES, error);
    }
    if (status != FD_OK) {
        release_folder(self);
    }
    return status;
}

static fd_status join_job(const claimant *self, fd_claim *claim, fd_error *error) {
    const char *job = hexadecimal(self->arena, fd_hash_string(self->member->key));
    for (int pauses = 0; pauses < MOST_PAUSES; pauses++) {
        FD_TRY(try_to_own(self, job, error));
        /* NFS looks at a file afresh only when it is opened. */
        const int descriptor = open(self->owner, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
        char text[OWNER_BYTES + 1] = "";
        const bool is_whole = descriptor >= 0 && read(descriptor, text, OWNER_BYTES) == OWNER_BYTES;
        if (descriptor >= 0) {
            close(descriptor);
        }
        if (is_whole) {
            claim->run = fd_format(self->arena, "%s", text + HASH_DIGITS);
            return fd_starts_with(text, job) ? FD_OK
                                             : refuse(self->folder, "a run of another job", error);
        }
        nanosleep(&(struct timespec){.tv_nsec = PAUSE_MILLISECONDS * 1000000L}, NULL);
    }
    return refuse(self->folder, "the claim of a launch that never went on", error);
}

static bool is_running(const fd_facts *launch) {
    char here[256] = "";
    gethostname(here, sizeof here - 1);
    const char *host = fd_fact_at(launch, "launch.host", 0);
    const pid_t pid = (pid_t)fd_number_fact(launch, "launch.pid", 0);
    const bool was_killed =
        host && fd_equal(host, here) && pid > 0 && kill(pid, 0) != 0 && errno == ESRCH;
    return !was_killed && !fd_fact_at(launch, "launch.status", 0);
}

/* Whether the job has been launched, since Slurm last started it, and every launch has ended. */
static bool is_over(const claimant *self) {
    fd_strings names = {0};
    fd_list_folder(self->arena, self->folder, &names);
    const int64_t requeue = self->member->requeue ? strtoll(self->member->requeue, NULL, 10) : 0;
    bool has_begun = false;
    for (size_t i = 0; i < names.count; i++) {
        if (!fd_is_trace_name(names.items[i], FD_LAUNCH_PREFIX)) {
            continue;
        }
        fd_process launch = {.path = fd_format(self->arena, "%s/%s", self->folder, names.items[i])};
        fd_scan_alone(self->arena, &launch, NULL);
        if (fd_number_fact(&launch.facts, "launch.requeue", 0) == requeue) {
            if (is_running(&launch.facts)) {
                return false;
            }
            has_begun = true;
        }
    }
    return has_begun;
}

static fd_status take_slot(const claimant *self, const char *slot, fd_claim *claim,
                           fd_error *error) {
    const char *requeue = self->member->requeue;
    const uint64_t key = fd_mix(fd_hash_string(slot), fd_hash_string(requeue ? requeue : ""));
    const char *path =
        fd_format(self->arena, "%s/seat-%s", self->claims, hexadecimal(self->arena, key));
    FD_TRY(fd_write_file(path, O_CREAT | O_EXCL, "", 0, error));
    claim->slot = path;
    return FD_OK;
}

static fd_status find_slot(const claimant *self, fd_claim *claim, fd_error *error) {
    const fd_membership *member = self->member;
    if (member->slot) {
        return take_slot(self, member->slot, claim, error);
    }
    const uint64_t count = (uint64_t)member->slot_count;
    /* Each launch starts its search at another slot, or a thousand launches would make half a
     * million tries. */
    const uint64_t first = fd_unique_number() >> 1;
    fd_status status = count ? FD_EXISTS : FD_OK;
    for (uint64_t i = 0; i < count && status == FD_EXISTS; i++) {
        status = take_slot(self, hexadecimal(self->arena, (first + i) % count), claim, error);
    }
    return status;
}

fd_status fd_claim_folder(fd_arena *arena, const char *folder, const fd_membership *member,
                          fd_claim *claim, fd_error *error) {
    if (!folder || !*folder) {
        return FD_FAIL(error, FD_INVALID, "the run's folder has no name; give one, such as run-a");
    }
    FD_TRY(make_folders(arena, folder, error));
    if (!member->key) {
        claim->run = hexadecimal(arena, fd_unique_number());
        return fd_check_alone(arena, folder, "", error);
    }
    const claimant self = claimant_for(arena, folder, member);
    FD_TRY(join_job(&self, claim, error));
    const fd_status status =
        member->is_reusable && is_over(&self) ? FD_EXISTS : find_slot(&self, claim, error);
    return status == FD_EXISTS
               ? refuse(folder, "a run, from an earlier launch like this one", error)
               : status;
}

void fd_release_claim(fd_arena *arena, const char *folder, const fd_claim *claim) {
    const claimant self = claimant_for(arena, folder, NULL);
    if (claim->slot) {
        unlink(claim->slot);
    }
    if (fd_check_alone(arena, folder, FD_CLAIM_FOLDER, NULL) == FD_OK &&
        fd_check_alone(arena, self.claims, "job", NULL) == FD_OK) {
        release_folder(&self);
    }
}
