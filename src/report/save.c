/* Putting an output in a file: whole or not at all, and never over something of the user's. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "base/files.h"
#include "base/text.h"
#include "firstdiff/explain.h"
#include "firstdiff/outputs.h"
#include "model/options.h"
#include "report/sections.h"
#include "report/view/view.h"

enum { LONGEST_OPENING = 128 };

typedef struct format {
    const char *noun;
    const char *opening;
    fd_status (*write)(const fd_report *report, FILE *out, fd_error *error);
} format;

static const format formats[] = {
    [FD_OUTPUT_HTML] = {"page", FD_PAGE_OPENING, fd_report_write_html},
    [FD_OUTPUT_PERFETTO] = {"timeline", FD_TIMELINE_OPENING, fd_report_write_perfetto},
    [FD_OUTPUT_EVIDENCE] = {"packet", FD_PACKET_OPENING, fd_report_write_evidence},
};

typedef struct destination {
    const format *format;
    const char *given;
    char path[PATH_MAX]; /* behind any link */
    char draft[PATH_MAX + 32];
    struct stat status;
    bool exists;
    bool is_stream; /* a pipe or a device, which is written to as it is */
} destination;

void fd_options_output(fd_options *options, fd_output_kind kind) {
    options->wants_page |= kind == FD_OUTPUT_HTML;
    options->wants_timeline |= kind == FD_OUTPUT_PERFETTO;
    options->wants_excerpts |= kind == FD_OUTPUT_EVIDENCE;
    if (options->wants_page || options->wants_timeline) {
        options->collect_view = fd_collect_view;
    }
}

static fd_status cannot_write(const destination *to, int failure, fd_error *error) {
    return FD_FAIL(error, FD_IO,
                   "cannot write the %s '%s': %s; name a file in a folder that exists, that you "
                   "may write to and that has room",
                   to->format->noun, to->given, strerror(failure));
}

/* zlib reads a file that is not compressed as it is. */
static bool begins_with(const char *path, const char *opening) {
    char start[LONGEST_OPENING + 1] = "";
    gzFile file = gzopen(path, "rbe");
    if (!file) {
        return false;
    }
    const int count = gzread(file, start, LONGEST_OPENING);
    gzclose(file);
    return count > 0 && fd_starts_with(start, opening);
}

static fd_status examine_existing(destination *to, fd_error *error) {
    const mode_t mode = to->status.st_mode;
    to->is_stream = S_ISFIFO(mode) || S_ISCHR(mode);
    if (S_ISDIR(mode)) {
        return cannot_write(to, EISDIR, error);
    }
    if (!to->is_stream &&
        (!S_ISREG(mode) || (to->status.st_size && !begins_with(to->given, to->format->opening)))) {
        return FD_FAIL(error, FD_EXISTS,
                       "'%s' exists and is not a %s that firstdiff wrote, so it is left alone; "
                       "choose another name, or remove it yourself",
                       to->given, to->format->noun);
    }
    if (access(to->given, W_OK) != 0 || (!to->is_stream && !realpath(to->given, to->path))) {
        return cannot_write(to, errno, error);
    }
    return FD_OK;
}

static fd_status examine(fd_output_kind kind, const char *path, destination *to, fd_error *error) {
    if ((size_t)kind >= FD_COUNT(formats) || !path || !*path) {
        return FD_FAIL(error, FD_INVALID, "an output needs a known kind and the name of a file");
    }
    *to = (destination){.format = &formats[kind], .given = path};
    to->exists = stat(path, &to->status) == 0;
    const int failure = errno;
    if (to->exists) {
        FD_TRY(examine_existing(to, error));
    } else if (failure != ENOENT || lstat(path, &to->status) == 0) {
        return cannot_write(to, failure, error);
    } else {
        snprintf(to->path, sizeof to->path, "%s", path);
    }
    snprintf(to->draft, sizeof to->draft, "%.*s.firstdiff-%016" PRIx64,
             (int)(fd_base_name(to->path) - to->path), to->path, fd_unique_number());
    return FD_OK;
}

static int open_draft(const destination *to) {
    return open(to->draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
}

fd_status fd_output_check(fd_output_kind kind, const char *path, fd_error *error) {
    destination to;
    FD_TRY(examine(kind, path, &to, error));
    if (!to.is_stream) {
        const int descriptor = open_draft(&to);
        if (descriptor < 0) {
            return cannot_write(&to, errno, error);
        }
        close(descriptor);
        unlink(to.draft);
    }
    return FD_OK;
}

static ssize_t write_compressed(void *file, const char *bytes, size_t size) {
    return gzwrite(file, bytes, size < INT_MAX ? (unsigned)size : INT_MAX);
}

static int close_compressed(void *file) { return gzclose(file) == Z_OK ? 0 : EOF; }

/* The stream owns the descriptor, which is closed if there can be no stream. */
static FILE *open_stream(int descriptor, bool compresses) {
    gzFile file = compresses ? gzdopen(descriptor, "wb") : NULL;
    if (file) {
        FILE *stream = fopencookie(
            file, "w",
            (cookie_io_functions_t){.write = write_compressed, .close = close_compressed});
        if (!stream) {
            gzclose(file);
        }
        return stream;
    }
    FILE *stream = compresses ? NULL : fdopen(descriptor, "w");
    if (!stream) {
        close(descriptor);
    }
    return stream;
}

static fd_status fill(const destination *to, int descriptor, const fd_report *report,
                      fd_error *error) {
    FILE *out = open_stream(descriptor, fd_ends_with(to->given, ".gz"));
    if (!out) {
        return FD_OUT_OF_MEMORY(error);
    }
    const fd_status status = to->format->write(report, out, error);
    const int failure = errno;
    if (fclose(out) != 0 && status == FD_OK) {
        return cannot_write(to, errno, error);
    }
    return status == FD_IO ? cannot_write(to, failure, error) : status;
}

fd_status fd_report_save(const fd_report *report, fd_output_kind kind, const char *path,
                         fd_error *error) {
    destination to;
    FD_TRY(examine(kind, path, &to, error));
    const int descriptor = to.is_stream ? open(path, O_WRONLY | O_CLOEXEC) : open_draft(&to);
    if (descriptor < 0) {
        return cannot_write(&to, errno, error);
    }
    if (to.is_stream) {
        return fill(&to, descriptor, report, error);
    }
    /* It quotes source, so one that was made private stays so. */
    if (to.exists) {
        fchmod(descriptor, to.status.st_mode & 0777);
    }
    fd_status status = fill(&to, descriptor, report, error);
    if (status == FD_OK && rename(to.draft, to.path) != 0) {
        status = cannot_write(&to, errno, error);
    }
    if (status != FD_OK) {
        unlink(to.draft);
    }
    return status;
}
