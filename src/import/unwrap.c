/* Whatever merely surrounds a packet, such as a fence or a pair of quote marks, is prose, and needs
 * no undoing. These are the changes that reach inside it. The key "ranks", which every packet has,
 * shows which were made. */
#include "import/packet.h"

#define SPACES " \t\r\n"
#define LEFT_QUOTE "\xe2\x80\x9c"
#define RIGHT_QUOTE "\xe2\x80\x9d"
#define NO_BREAK_SPACE "\xc2\xa0"

static void replace_all(char *text, const char *old, char replacement) {
    const size_t length = strlen(old);
    char *out = text;
    while (*text) {
        const bool matches = *text == *old && fd_starts_with(text, old);
        *out++ = (char)(matches ? replacement : *text);
        text += matches ? length : 1;
    }
    *out = '\0';
}

static char *unescaped(fd_arena *arena, char *text) {
    fd_input_stream input = fd_input_stream_of_text("", text, strlen(text));
    fd_json_reader reader = {.input = &input, .scratch.arena = arena};
    const fd_json_node *string = NULL;
    if (text[strspn(text, SPACES)] != '"' || fd_json_read(&reader, arena, &string, NULL) != FD_OK ||
        fd_json_end(&reader, NULL) != FD_OK) {
        return text;
    }
    return fd_copy_string(arena, string->text, strlen(string->text));
}

/* The marks become spaces, so that a message's column is still the file's. */
static void blank_reply_marks(char *text) {
    const char *key = strstr(text, "\"ranks\"");
    const char *line = key ? memrchr(text, '\n', (size_t)(key - text)) : NULL;
    if (!line || line[1 + strspn(line + 1, " ")] != '>') {
        return;
    }
    for (char *start = text; start; start = strchr(start, '\n')) {
        start += *start == '\n';
        memset(start, ' ', strspn(start, "> "));
    }
}

const char *fd_unwrap_packet(fd_arena *arena, char *text) {
    text = unescaped(arena, text);
    const bool has_plain_quotes = strstr(text, "\"ranks\":") != NULL;
    if (!has_plain_quotes && strstr(text, "ranks" RIGHT_QUOTE)) {
        replace_all(text, LEFT_QUOTE, '"');
        replace_all(text, RIGHT_QUOTE, '"');
    }
    if (!has_plain_quotes && strstr(text, "\"\"ranks\"\"")) {
        replace_all(text, "\"\"", '"');
    }
    replace_all(text, NO_BREAK_SPACE, ' ');
    blank_reply_marks(text);
    return text;
}
