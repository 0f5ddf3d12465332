/* Reads the file of --map. Each line has a parameter or a module of run A, and then run B's:
 *
 *     # comments and empty lines are skipped
 *     transformer.wte.weight   embed.weight
 *     transformer.h.0.mlp      blocks.0.ffn
 */
#include "base/input_stream.h"
#include "base/text.h"
#include "model/options.h"

enum { LARGEST_FILE_MB = 16, LONGEST_QUOTE = 80 };

typedef struct map_request {
    fd_options *options;
    const char *path;
    fd_arena scratch;
    fd_input_stream input;
} map_request;

/* A table from a spreadsheet has commas, semicolons or tabs between its cells, and may quote them.
 */
static fd_status read_line(map_request *request, char *line, size_t number, fd_strings names[2],
                           fd_error *error) {
    fd_arena *arena = &request->options->arena;
    line[strcspn(line, "#")] = '\0';
    const char *quoted = fd_format(&request->scratch, "%.*s", LONGEST_QUOTE, line);
    int count = 0;
    char *rest = NULL;
    for (const char *name; (name = strtok_r(count ? NULL : line, " \t,;\"", &rest)); count++) {
        if (count < 2) {
            FD_PUSH(arena, names[count], fd_format(arena, "%s", name));
        }
    }
    if (count && count != 2) {
        return FD_FAIL(error, FD_INVALID,
                       "%s:%zu: cannot read '%s'; write run A's name of a parameter or a module, "
                       "a space, and run B's",
                       request->path, number, quoted);
    }
    return FD_OK;
}

static fd_status read_map(void *context, fd_error *error) {
    map_request *request = context;
    const size_t limit = (size_t)LARGEST_FILE_MB << 20;
    FD_TRY(fd_input_stream_open(&request->input, &request->scratch, request->path, error));
    FD_TRY(fd_input_stream_fill(&request->input, limit + 1, error));
    const size_t size = fd_input_stream_size(&request->input);
    char *text = fd_copy_string(&request->scratch, request->input.at, size);
    if (size > limit || strlen(text) < size) {
        return FD_FAIL(error, FD_INVALID,
                       "%s is not a map of names; give a text file of at most %d MB, with two "
                       "names on each line",
                       request->path, LARGEST_FILE_MB);
    }
    fd_replace_all(text, "\xc2\xa0", ' ');
    fd_replace_all(text, "\r\n", '\n');
    fd_strings names[] = {request->options->mapped[0], request->options->mapped[1]};
    for (size_t number = 1; text; number++) {
        FD_TRY(read_line(request, strsep(&text, "\r\n"), number, names, error));
    }
    if (names[0].count == request->options->mapped[0].count) {
        return FD_FAIL(error, FD_INVALID, "%s pairs no names; write two on each line",
                       request->path);
    }
    memcpy(request->options->mapped, names, sizeof names);
    return FD_OK;
}

fd_status fd_options_map(fd_options *options, const char *path, fd_error *error) {
    if (!path || !*path) {
        return FD_FAIL(error, FD_INVALID, "the map's path is empty; name a file");
    }
    map_request request = {.options = options, .path = path};
    const fd_status status = fd_catch_oom(read_map, &request, error);
    fd_input_stream_close(&request.input);
    fd_arena_free(&request.scratch);
    return status;
}
