#include "import/timeline_model.h"

#include "base/hash.h"
#include "import/call.h"

enum { TEXT_KEY = 1, SITE_KEY, TYPE_KEY };

/* Gives `*place` the place of the key's item. It is `count`, and the result true, for a new one. */
static bool is_new(fd_timeline *timeline, uint64_t key, size_t count, uint32_t *place) {
    const uint64_t known = fd_map_get(&timeline->known, key);
    if (!known) {
        fd_map_put(&timeline->arena, &timeline->known, key, count + 1);
    }
    *place = (uint32_t)(known ? known - 1 : count);
    return !known;
}

uint32_t fd_keep_text(fd_timeline *timeline, const char *text) {
    uint32_t place = 0;
    if (is_new(timeline, fd_mix(fd_hash_string(text), TEXT_KEY), timeline->texts.count, &place)) {
        FD_PUSH(&timeline->arena, timeline->texts,
                fd_copy_string(&timeline->arena, text, strlen(text)));
    }
    return place;
}

static const char *kept(fd_timeline *timeline, const char *text) {
    const uint32_t place = fd_keep_text(timeline, text);
    return timeline->texts.items[place];
}

static fd_call_site site_of(fd_timeline *timeline, const char *function, const char *file) {
    /* A module that is called has no name but that of its class's file, and reads its weights. */
    const char *anonymous = strstr(function, ".<anonymous>");
    const size_t length = anonymous ? (size_t)(anonymous - function) : strlen(function);
    const char *name =
        fd_call_name(&timeline->scratch, fd_copy_string(&timeline->scratch, function, length));
    const char *path = function + (*function == '<');
    return (fd_call_site){
        .name = kept(timeline, anonymous ? fd_format(&timeline->scratch, "%s module", name) : name),
        .file = kept(timeline, file),
        .hides_receiver = anonymous || fd_is_method_name(function),
        .is_pytorch = (fd_starts_with(path, "torch.") && !strstr(path, ".modules.")) ||
                      fd_starts_with(path, "_operator."),
        .near = fd_mix(fd_hash_string(function), fd_hash_string(fd_base_name(file)))};
}

uint32_t fd_keep_site(fd_timeline *timeline, const char *function, const char *file,
                      uint32_t line) {
    const uint64_t key = fd_mix(fd_mix(fd_hash_string(function), fd_hash_string(file)), line);
    uint32_t place = 0;
    if (is_new(timeline, fd_mix(key, SITE_KEY), timeline->sites.count, &place)) {
        fd_call_site site = site_of(timeline, function, file);
        site.line = line;
        FD_PUSH(&timeline->arena, timeline->sites, site);
    }
    return place;
}

static void keep_tensor(fd_timeline *timeline, const fd_signature *tensor) {
    const uint64_t key =
        fd_mix(fd_mix(fd_hash_string(tensor->type), (uint64_t)tensor->bytes), tensor->regions);
    uint32_t place = 0;
    if (is_new(timeline, fd_mix(key, TYPE_KEY), timeline->types.count, &place)) {
        fd_signature type = *tensor;
        type.type = kept(timeline, tensor->type);
        type.words = NULL;
        FD_PUSH(&timeline->arena, timeline->types, type);
    }
    FD_PUSH(&timeline->arena, timeline->words, place);
    uint32_t bits = 0;
    for (uint32_t i = 0; i < tensor->regions; i++) {
        FD_PUSH(&timeline->arena, timeline->words, tensor->words[i]);
        bits |= tensor->words[i];
    }
    timeline->tensors++;
    timeline->zero_tensors += bits == 0;
    timeline->blind_tensors += fd_is_blind(tensor);
}

uint32_t fd_keep_tensors(fd_timeline *timeline, const fd_signatures io[2]) {
    const size_t start = timeline->words.count;
    FD_PUSH(&timeline->arena, timeline->words, (uint32_t)io[0].count);
    FD_PUSH(&timeline->arena, timeline->words, (uint32_t)io[1].count);
    for (int list = 0; list < 2; list++) {
        for (size_t i = 0; i < io[list].count; i++) {
            keep_tensor(timeline, &io[list].items[i]);
        }
    }
    return (uint32_t)start;
}

fd_tensor_cursor fd_tensors_of(const fd_timeline *timeline, const fd_timed_op *op) {
    const uint32_t *start = &timeline->words.items[op->tensors];
    return (fd_tensor_cursor){.timeline = timeline, .at = start + 2, .left = {start[0], start[1]}};
}

bool fd_next_tensor(fd_tensor_cursor *cursor, fd_signature *tensor) {
    cursor->is_output = cursor->left[0] == 0;
    if (!cursor->left[cursor->is_output]) {
        return false;
    }
    cursor->left[cursor->is_output]--;
    *tensor = cursor->timeline->types.items[*cursor->at];
    tensor->words = cursor->at + 1;
    cursor->at += 1 + tensor->regions;
    return true;
}

void fd_compare_ops(const fd_timeline *timeline, const fd_timed_op *a, const fd_timed_op *b,
                    fd_likeness likeness[2]) {
    fd_tensor_cursor cursors[] = {fd_tensors_of(timeline, a), fd_tensors_of(timeline, b)};
    for (int list = 0; list < 2; list++) {
        const bool is_as_long = cursors[0].left[list] == cursors[1].left[list];
        likeness[list] = is_as_long ? FD_SAME_VALUE : FD_OTHER_TYPE;
        while (cursors[0].left[list] || cursors[1].left[list]) {
            fd_signature tensors[2] = {0};
            for (int side = 0; side < 2; side++) {
                if (cursors[side].left[list]) {
                    fd_next_tensor(&cursors[side], &tensors[side]);
                }
            }
            const fd_likeness pair =
                is_as_long ? fd_compare_signatures(&tensors[0], &tensors[1]) : FD_OTHER_TYPE;
            likeness[list] = pair > likeness[list] ? pair : likeness[list];
        }
    }
}
