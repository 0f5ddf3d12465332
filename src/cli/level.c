#include "cli/level.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/text.h"

static bool set_or_clear(const char *name, const char *value) {
    return (value ? setenv(name, value, 1) : unsetenv(name)) == 0;
}

fd_status fd_ask_for_level(fd_cli *cli, const fd_request *request, fd_error *error) {
    const char *level = fd_own_option(request, "level");
    const bool is_light = level && fd_equal(level, "light");
    if (level && !is_light && !fd_equal(level, "full")) {
        return fd_misuse(cli, error, "--level takes full or light; got '%s'", level);
    }
    if (is_light && fd_own_option(request, "dump")) {
        return fd_misuse(cli, error, "--dump needs every op: leave out --level light");
    }
    int64_t last = 0;
    FD_TRY(fd_own_number(cli, request, "last", 1, &last, error));
    const bool is_set =
        set_or_clear("FIRSTDIFF_LEVEL", is_light ? level : NULL) &&
        set_or_clear("FIRSTDIFF_LAST", last ? fd_format(&cli->arena, "%" PRId64, last) : NULL);
    return is_set ? FD_OK : FD_OUT_OF_MEMORY(error);
}
