#include "analysis/replicas/words.h"

#include <inttypes.h>
#include <stdlib.h>

#include "analysis/replicas/sharding.h"

enum { MOST_RANKS = 8 };

static fd_strings ranks_in(fd_arena *arena, const char *list) {
    fd_strings ranks = {0};
    for (; *list; list += *list == ',') {
        const size_t length = strcspn(list, ",");
        FD_PUSH(arena, ranks, fd_copy_string(arena, list, length));
        list += length;
    }
    return ranks;
}

static bool has_both(const fd_strings *ranks, const fd_birth *birth) {
    size_t found = 0;
    for (size_t i = 0; i < ranks->count; i++) {
        const int64_t rank = strtoll(ranks->items[i], NULL, 10);
        found += rank == fd_holder(birth->sides[0]) || rank == fd_holder(birth->sides[1]);
    }
    return found == 2;
}

static const char *mesh_text(fd_arena *arena, const fd_birth *birth) {
    const fd_shardings shardings = fd_read_shardings(arena, birth->sides[0]->member->process);
    for (size_t i = 0; i < shardings.all.count; i++) {
        const fd_mesh *root = shardings.all.items[i].root;
        const uint32_t dims =
            root ? fd_dims_between(root, fd_holder(birth->sides[0]), fd_holder(birth->sides[1]))
                 : 0;
        if (dims) {
            return fd_dims_text(arena, root, dims);
        }
    }
    return NULL;
}

const char *fd_group_text(fd_arena *arena, const fd_birth *birth) {
    const fd_process *process = birth->sides[0]->member->process;
    fd_strings smallest = {0};
    const char *name = NULL;
    for (size_t i = 0; i < process->facts.count; i++) {
        const fd_fact *fact = &process->facts.items[i];
        const fd_strings ranks =
            fd_starts_with(fact->key, "group.") ? ranks_in(arena, fact->value) : (fd_strings){0};
        if (has_both(&ranks, birth) && (!name || ranks.count < smallest.count)) {
            smallest = ranks;
            name = fact->key + strlen("group.");
        }
    }
    if (!name) {
        return fd_format(arena, "ranks %" PRId64 " and %" PRId64, fd_holder(birth->sides[0]),
                         fd_holder(birth->sides[1]));
    }
    const char *title = mesh_text(arena, birth);
    if (!title) {
        title = (int64_t)smallest.count == process->world_size
                    ? "the whole world"
                    : fd_format(arena, "process group %s", name);
    }
    return fd_format(arena, "ranks %s (%s)", fd_list_text(arena, &smallest, MOST_RANKS), title);
}
