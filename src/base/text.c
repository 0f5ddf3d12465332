#include "base/text.h"

#include <stdio.h>

void fd_append(fd_text *text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    if (length <= 0) {
        return;
    }
    FD_RESERVE(text->arena, text->chars, text->chars.count + (size_t)length + 1);
    va_start(arguments, format);
    vsnprintf(text->chars.items + text->chars.count, (size_t)length + 1, format, arguments);
    va_end(arguments);
    text->chars.count += (size_t)length;
}

void fd_append_bytes(fd_text *text, const char *bytes, size_t size) {
    FD_RESERVE(text->arena, text->chars, text->chars.count + size + 1);
    memcpy(text->chars.items + text->chars.count, bytes, size);
    text->chars.count += size;
    text->chars.items[text->chars.count] = '\0';
}

const char *fd_text_string(const fd_text *text) {
    return text->chars.count ? text->chars.items : "";
}

bool fd_ends_with(const char *text, const char *suffix) {
    const size_t length = strlen(text);
    const size_t tail = strlen(suffix);
    return length >= tail && fd_equal(text + length - tail, suffix);
}

bool fd_is_one_of(const char *word, const char *words) {
    const size_t length = strlen(word);
    for (const char *at = length ? strstr(words, word) : NULL; at; at = strstr(at + 1, word)) {
        if ((at == words || at[-1] == ' ') && (!at[length] || at[length] == ' ')) {
            return !strchr(word, ' ');
        }
    }
    return false;
}

const char *fd_base_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

void fd_add_once(fd_arena *arena, fd_strings *list, const char *text) {
    for (size_t i = 0; i < list->count; i++) {
        if (fd_equal(list->items[i], text)) {
            return;
        }
    }
    FD_PUSH(arena, *list, text);
}

const char *fd_list_text(fd_arena *arena, const fd_strings *names, size_t most) {
    const size_t shown = names->count > most ? most - 1 : names->count;
    fd_text text = {.arena = arena};
    for (size_t i = 0; i < shown; i++) {
        fd_append(&text, "%s%s", !i ? "" : i + 1 == names->count ? " and " : ", ", names->items[i]);
    }
    if (shown < names->count) {
        fd_append(&text, " and %zu more", names->count - shown);
    }
    return fd_text_string(&text);
}

const char *fd_names_text(fd_arena *arena, const fd_strings *names) {
    enum { MOST_NAMES = 4 };
    return fd_list_text(arena, names, MOST_NAMES);
}

void fd_replace_all(char *text, const char *old, char replacement) {
    const size_t length = strlen(old);
    char *out = text;
    while (*text) {
        const bool matches = *text == *old && fd_starts_with(text, old);
        *out++ = (char)(matches ? replacement : *text);
        text += matches ? length : 1;
    }
    *out = '\0';
}
