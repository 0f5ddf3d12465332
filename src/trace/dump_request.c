#include "trace/dump_request.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/hash.h"
#include "base/text.h"

/* An order holds nothing but 64-bit numbers. */
enum { ORDER_WORDS = sizeof(fd_order) / sizeof(uint64_t) };

uint64_t fd_site_key(const fd_site *site) {
    uint64_t key = fd_mix(fd_mix(site->kind, site->role), site->phase);
    key = fd_mix(fd_mix(key, fd_hash_string(site->name)), fd_hash_string(site->overload));
    return fd_mix(key, fd_hash_string(site->module));
}

const char *fd_part_name(fd_part part) {
    static const char *const names[FD_PART_COUNT] = {"op", "wait", "state"};
    return names[part];
}

const char *fd_part_path(fd_arena *arena, const char *folder, fd_part part) {
    return fd_format(arena, "%s/%s.safetensors", folder, fd_part_name(part));
}

const char *fd_order_text(fd_arena *arena, const fd_order *order) {
    uint64_t words[ORDER_WORDS];
    memcpy(words, order, sizeof words);
    fd_text text = {.arena = arena};
    for (size_t i = 0; i < ORDER_WORDS; i++) {
        fd_append(&text, "%s%" PRIx64, i ? " " : "", words[i]);
    }
    return fd_text_string(&text);
}

bool fd_read_order(const char *text, fd_order *order) {
    uint64_t words[ORDER_WORDS];
    for (size_t i = 0; i < ORDER_WORDS; i++) {
        char *end = NULL;
        words[i] = strtoull(text, &end, 16);
        if (end == text) {
            return false;
        }
        text = end;
    }
    memcpy(order, words, sizeof words);
    return !*text;
}
