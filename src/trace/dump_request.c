#include "trace/dump_request.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/assert.h"
#include "base/hash.h"
#include "base/occurrence.h"
#include "base/text.h"
#include "trace/describe.h"

/* A request holds nothing but 64-bit numbers. */
enum { REQUEST_WORDS = sizeof(fd_dump_request) / sizeof(uint64_t) };

uint64_t fd_site_key(const fd_site *site) {
    uint64_t key = fd_mix(fd_mix(site->kind, site->role), site->phase);
    key = fd_mix(fd_mix(key, fd_hash_string(site->name)), fd_hash_string(site->overload));
    return fd_mix(key, fd_hash_string(site->module));
}

const char *fd_part_name(fd_part part) {
    static const char *const names[FD_PART_COUNT] = {"op", "wait", "state"};
    FD_ASSERT(part < FD_PART_COUNT);
    return names[part];
}

const char *fd_part_path(fd_arena *arena, const char *folder, fd_part part) {
    return fd_format(arena, "%s/%s.safetensors", folder, fd_part_name(part));
}

const char *fd_dump_request_text(fd_arena *arena, const fd_dump_request *request) {
    uint64_t words[REQUEST_WORDS];
    memcpy(words, request, sizeof words);
    fd_text text = {.arena = arena};
    for (size_t i = 0; i < REQUEST_WORDS; i++) {
        fd_append(&text, "%s%" PRIx64, i ? " " : "", words[i]);
    }
    return fd_text_string(&text);
}

bool fd_read_dump_request(const char *text, fd_dump_request *request) {
    uint64_t words[REQUEST_WORDS];
    for (size_t i = 0; i < REQUEST_WORDS; i++) {
        char *end = NULL;
        words[i] = strtoull(text, &end, 16);
        if (end == text) {
            return false;
        }
        text = end;
    }
    memcpy(request, words, sizeof words);
    return !*text;
}

bool fd_is_saved_access(const fd_site *site, uint32_t slot, fd_use use) {
    return (use == FD_READS || use == FD_WRITES) && slot != FD_HIDDEN_SLOT &&
           site->kind != FD_ALLOCATE;
}

const char *fd_saved_name(fd_arena *arena, fd_map *counts, const fd_site *site, uint32_t slot,
                          fd_use use) {
    const char *name = site->kind == FD_MARK
                           ? "value"
                           : fd_format(arena, "%s.%s", use == FD_READS ? "input" : "output",
                                       fd_slot_name(arena, site, slot));
    const uint64_t key = fd_hash_string(name);
    const uint64_t earlier = fd_count_occurrence(arena, counts, key);
    return earlier ? fd_format(arena, "%s.%" PRIu64, name, earlier) : name;
}
