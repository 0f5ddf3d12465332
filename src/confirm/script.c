#include "confirm/script.h"

#include <ctype.h>
#include <fcntl.h>
#include <unistd.h>

#include "base/files.h"
#include "base/text.h"

#define BLANK "\nOP = \""

enum { LONGEST_TEMPLATE = 1 << 16 };

static bool has_call(fd_arena *arena, const fd_rerun *rerun) {
    return rerun->folder && access(fd_format(arena, "%s/call.json", rerun->folder), F_OK) == 0;
}

/* The name comes from a trace, and must not be able to leave its string. */
static void append_escaped(fd_text *script, const char *name) {
    for (const unsigned char *c = (const unsigned char *)name; *c; c++) {
        const bool is_plain = isascii(*c) && (isalnum(*c) || *c == '_' || *c == ':');
        fd_append(script, is_plain ? "%c" : "\\x%02x", *c);
    }
}

fd_status fd_write_script(fd_confirmation *confirmation, const char *template, fd_error *error) {
    fd_arena *arena = &confirmation->arena;
    const fd_rerun *reruns = confirmation->reruns;
    if (!has_call(arena, &reruns[0]) && !has_call(arena, &reruns[1])) {
        return FD_OK;
    }
    size_t size = 0;
    const char *text = fd_read_file(arena, template, LONGEST_TEMPLATE, &size);
    const char *blank = text ? strstr(text, BLANK) : NULL;
    if (!blank) {
        return FD_FAIL(error, FD_MISSING, "%s is missing or damaged; install firstdiff again",
                       template);
    }
    blank += strlen(BLANK);
    fd_text script = {.arena = arena};
    fd_append_bytes(&script, text, (size_t)(blank - text));
    append_escaped(&script, reruns[0].exhibits[FD_PART_OP].site->name);
    fd_append(&script, "%s", blank);
    confirmation->script = fd_format(arena, "%s/reproduce.py", confirmation->folder);
    return fd_write_file(confirmation->script, O_CREAT | O_EXCL, script.chars.items,
                         script.chars.count, error);
}
