/* --level, --ranks, --last, --gpu-tokens and --dump. They reach the recorder in the job's
 * environment. */
#include "base/files.h"
#include "base/text.h"
#include "cli/cli.h"
#include "cli/recording.h"
#include "trace/dump_request.h"
#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>

static bool set_or_clear(const char *name, const char *value) {
    return (value ? setenv(name, value, 1) : unsetenv(name)) == 0;
}

/* Reads a number of at most nine digits, or gives -1. */
static long read_rank(const char **text) {
    const size_t digits = strspn(*text, "0123456789");
    const long rank = digits && digits < 10 ? strtol(*text, NULL, 10) : -1;
    *text += digits;
    return rank;
}

static bool is_rank_list(const char *text) {
    do {
        const long first = read_rank(&text);
        const bool is_range = *text == '-';
        text += is_range;
        if (first < 0 || (is_range && read_rank(&text) < first)) {
            return false;
        }
    } while (*text++ == ',');
    return !text[-1];
}

fd_status fd_export_level(fd_cli *cli, const fd_request *request, fd_error *error) {
    const char *level = request->level;
    const bool is_light = level && fd_equal(level, "light");
    if (level && !is_light && !fd_equal(level, "full")) {
        return fd_usage_error(cli, error, "--level takes full or light; got '%s'", level);
    }
    if (request->ranks && !is_rank_list(request->ranks)) {
        return fd_usage_error(
            cli, error, "--ranks takes ranks and ranges, such as 0,8-15; got '%s'", request->ranks);
    }
    if (request->ranks && level) {
        return fd_usage_error(cli, error, "--ranks sets every rank's level: leave out --level");
    }
    if (is_light && request->dump_patterns.count) {
        return fd_usage_error(cli, error, "--dump needs every op: leave out --level light");
    }
    int64_t last = 0;
    FD_TRY(fd_option_number(cli, "last", request->last, 1, &last, error));
    const bool is_set =
        set_or_clear("FIRSTDIFF_LEVEL", is_light ? level : NULL) &&
        set_or_clear("FIRSTDIFF_RANKS", request->ranks) &&
        (!request->gpu_tokens || set_or_clear("FIRSTDIFF_TOKENS", "gpu")) &&
        set_or_clear("FIRSTDIFF_LAST", last ? fd_format(&cli->arena, "%" PRId64, last) : NULL);
    return is_set ? FD_OK : FD_OUT_OF_MEMORY(error);
}

enum { LONGEST_REASON = 4096 };

fd_status fd_dump_limit(const fd_cli *cli, const fd_request *request, uint64_t *limit,
                        fd_error *error) {
    static const char units[] = "KMGT";
    const char *text = request->dump_limit;
    *limit = FD_DEFAULT_DUMP_LIMIT;
    if (!text) {
        return FD_OK;
    }
    char *end = NULL;
    const uint64_t number = strtoull(text, &end, 10);
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    const int shift = unit ? 10 * (int)(unit - units + 1) : 0;
    if (!isdigit((unsigned char)*text) || !number || number > (uint64_t)INT64_MAX >> shift ||
        !(unit ? !end[1] || fd_is_one_of(end + 1, "B iB") : !*end)) {
        return fd_usage_error(
            cli, error, "--dump-limit takes a number of bytes, such as 500M or 4G; got '%s'", text);
    }
    *limit = number << shift;
    return FD_OK;
}

fd_status fd_export_dumps(fd_cli *cli, const fd_request *request, fd_error *error) {
    const fd_strings patterns = request->dump_patterns;
    uint64_t limit = 0;
    FD_TRY(fd_dump_limit(cli, request, &limit, error));
    /* Those of a recording that this one runs inside. */
    unsetenv(FD_CONFIRM_VARIABLE);
    unsetenv(FD_DUMP_VARIABLE);
    if (!patterns.count) {
        return request->dump_limit ? fd_usage_error(cli, error, "--dump-limit needs --dump PATTERN")
                                   : FD_OK;
    }
    fd_text lines = {.arena = &cli->arena};
    for (size_t i = 0; i < patterns.count; i++) {
        fd_append(&lines, "%s\n", patterns.items[i]);
    }
    const bool is_set =
        setenv(FD_DUMP_VARIABLE, fd_text_string(&lines), 1) == 0 &&
        setenv(FD_DUMP_LIMIT_VARIABLE, fd_format(&cli->arena, "%" PRIu64, limit), 1) == 0;
    return is_set ? FD_OK : FD_OUT_OF_MEMORY(error);
}

void fd_summarize_dumps(fd_cli *cli, const fd_request *request) {
    if (!request->dump_patterns.count) {
        return;
    }
    const char *folder = fd_format(&cli->arena, "%s/" FD_DUMP_FOLDER, request->output);
    fd_strings names = {0};
    fd_list_folder(&cli->arena, folder, &names);
    uint64_t files = 0;
    for (size_t i = 0; i < names.count; i++) {
        files += fd_ends_with(names.items[i], ".safetensors");
    }
    if (files) {
        fd_begin_message(cli, FD_NOTICE);
        fd_write(&cli->err, FD_PLAIN, "saved tensors in ");
        fd_write_count(&cli->err, FD_PLAIN, files, "file");
        fd_write(&cli->err, FD_PLAIN, ", in '%s'", folder);
        fd_end_line(&cli->err);
    }
    size_t size = 0;
    const char *reason =
        fd_read_file(&cli->arena, fd_format(&cli->arena, "%s/" FD_DUMP_STOPPED_FILE, folder),
                     LONGEST_REASON, &size);
    if (reason) {
        fd_print_message(cli, FD_WARNING, "--dump stopped early, though the trace is whole: %s",
                         size ? reason : "the disk may be full");
    } else if (!files) {
        fd_print_message(
            cli, FD_WARNING,
            "--dump saved nothing: no op with tensors matched. `firstdiff show RUN --ops` "
            "lists the names of ops and modules");
    }
}
