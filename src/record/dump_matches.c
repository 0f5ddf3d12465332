/* `record --dump`: a file for each op that matches, until the run's limit is reached. */
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files.h"
#include "base/text.h"
#include "record/dump.h"
#include "trace/describe.h"

enum { LONGEST_NAME = 1024, LONGEST_TITLE = 120 };

static bool matches(const fd_strings *patterns, const char *text) {
    for (size_t i = 0; *text && i < patterns->count; i++) {
        if (fd_equal(patterns->items[i], text) || fnmatch(patterns->items[i], text, 0) == 0) {
            return true;
        }
    }
    return false;
}

/* What matches a module matches all inside it. */
static bool matches_within(const fd_strings *patterns, const char *name) {
    char path[LONGEST_NAME];
    snprintf(path, sizeof path, "%s", name);
    for (char *end = path + strlen(path); end; end = strrchr(path, '.')) {
        *end = '\0';
        if (matches(patterns, path)) {
            return true;
        }
    }
    return false;
}

bool fd_matches_patterns(const fd_strings *patterns, const fd_site *site) {
    if (!patterns->count || site->kind == FD_VIEW || site->kind == FD_ALLOCATE) {
        return false;
    }
    if (site->kind == FD_MARK) {
        return matches_within(patterns, site->name) || matches(patterns, fd_role_name(site->role));
    }
    const char *colon = strrchr(site->name, ':');
    return matches(patterns, site->name) || (colon && matches(patterns, colon + 1)) ||
           matches_within(patterns, site->module);
}

/* All processes of the run count their bytes in one file. */
static fd_status reserve(const char *counter, uint64_t bytes, uint64_t limit, const fd_dump *dump,
                         fd_error *error) {
    const int descriptor = open(counter, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (descriptor < 0) {
        return FD_FAIL(error, FD_IO, "cannot write %s: %s; use a folder that you may write to",
                       counter, strerror(errno));
    }
    flock(descriptor, LOCK_EX);
    uint64_t used = 0;
    const bool is_read = pread(descriptor, &used, sizeof used, 0) >= 0;
    const bool fits = used <= limit && bytes <= limit - used;
    used += fits ? bytes : 0;
    const bool is_counted = is_read && pwrite(descriptor, &used, sizeof used, 0) == sizeof used;
    const int cause = errno;
    /* Closing would not be enough if another thread has just forked. */
    flock(descriptor, LOCK_UN);
    close(descriptor);
    if (!is_counted) {
        return FD_FAIL(error, FD_IO, "cannot write %s: %s; use a folder that has room", counter,
                       strerror(cause));
    }
    return fits ? FD_OK
                : FD_FAIL(error, FD_INVALID,
                          "the limit of %" PRIu64 " bytes was reached at step %" PRIu64
                          "; raise --dump-limit, or save less with --steps or another pattern",
                          limit, dump->step);
}

/* "rank0-step3-op412-aten-addmm". Only harmless characters, since the names are the job's. */
static const char *file_stem(fd_dump *dump, uint64_t serial) {
    const fd_site *site = &dump->site;
    const char *title = fd_format(
        &dump->arena, "rank%s step%" PRIu64 " op%" PRIu64 " %s %s", dump->rank ? dump->rank : "0",
        dump->step, serial, site->kind == FD_WAIT ? "wait" : fd_role_name(site->role), site->name);
    fd_text stem = {.arena = &dump->arena};
    bool is_after_gap = false;
    for (const char *c = title; *c && stem.chars.count < LONGEST_TITLE; c++) {
        const bool is_kept = isascii(*c) && (isalnum(*c) || *c == '_' || *c == '.');
        if (is_kept) {
            fd_append(&stem, "%s%c", is_after_gap ? "-" : "", *c);
        }
        is_after_gap = !is_kept;
    }
    return fd_text_string(&stem);
}

fd_status fd_save_match(fd_recorder *recorder, fd_dump *dump, uint64_t serial, fd_error *error) {
    fd_arena *arena = &dump->arena;
    const char *folder = fd_format(arena, "%s/" FD_DUMP_FOLDER, recorder->folder);
    mkdir(folder, 0777);
    size_t header_bytes = 0;
    fd_safetensors_header(arena, &dump->contents, &header_bytes);
    FD_TRY(reserve(fd_format(arena, "%s/.used", folder), header_bytes + dump->bytes,
                   recorder->dumper->limit, dump, error));
    const char *stem = fd_format(arena, "%s/%s", folder, file_stem(dump, serial));
    const char *path = fd_format(arena, "%s.safetensors", stem);
    /* A job that restarts has several processes of one rank. */
    if (access(path, F_OK) == 0) {
        path = fd_format(arena, "%s-%016" PRIx64 ".safetensors", stem,
                         recorder->writer.output.identity);
    }
    return fd_safetensors_write(arena, &dump->contents, path, error);
}

void fd_stop_matching(fd_recorder *recorder, const char *reason) {
    pthread_mutex_lock(&recorder->lock);
    recorder->dumper->has_stopped = true;
    pthread_mutex_unlock(&recorder->lock);
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/" FD_DUMP_FOLDER, recorder->folder);
    mkdir(path, 0777);
    snprintf(path, sizeof path, "%s/" FD_DUMP_FOLDER "/" FD_DUMP_STOPPED_FILE, recorder->folder);
    fd_write_file(path, O_CREAT | O_EXCL, reason, strlen(reason), NULL);
}
