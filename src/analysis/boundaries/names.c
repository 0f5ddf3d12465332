/* A pipeline stage or a rank's share of experts often numbers its modules from 0 again. A module is
 * then known by its weights: it is the one in the other run that starts with the same. */
#include "align/state.h"
#include "analysis/boundaries/boundary.h"

enum { AMBIGUOUS = 1, FIRST_INDEX = 2 };

static uint64_t alias_key(const fd_rank_trace *trace, const char *module) {
    return fd_mix((uintptr_t)trace, module ? fd_hash_string(module) : 0);
}

static void set_alias(fd_match *match, const fd_rank_trace *trace, const char *own,
                      const char *common) {
    fd_arena *arena = &match->analysis->arena;
    FD_PUSH(arena, match->alias_names, fd_copy_string(arena, common, strlen(common)));
    fd_map_put(arena, &match->aliases, alias_key(trace, own), match->alias_names.count);
}

static const char *last_word(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot ? dot + 1 : name;
}

/* If "1.mlp.up" is "blocks.5.mlp.up", then "1.mlp" and "1" have their names too. */
static void set_aliases(fd_match *match, const fd_rank_trace *trace, const char *own,
                        const char *common) {
    while (*own && fd_equal(last_word(own), last_word(common))) {
        own = fd_parent_name(match->scratch, own);
        common = fd_parent_name(match->scratch, common);
        if (*own) {
            set_alias(match, trace, own, common);
        }
    }
}

static fd_values first_parameters(fd_match *match, fd_rank_trace *trace, int64_t step) {
    const fd_step_graph *graph = fd_load_step(trace, step);
    return graph ? fd_marked(match->scratch, graph, FD_INITIAL_PARAMETER) : (fd_values){0};
}

/* A constant, such as a norm's weight, may be any module's. */
static bool is_distinctive(const fd_access *access) {
    fd_fingerprint print;
    return fd_access_fingerprint(access, &print) && !access->layout->global_shape &&
           print.norm < 0.999 * print.max_abs * sqrt((double)access->layout->elements);
}

static void learn_trace(fd_match *match, fd_rank_trace *trace, int64_t step,
                        const fd_map *by_content, const fd_strings *names) {
    const fd_values own = first_parameters(match, trace, step);
    const char **commons = FD_NEW(match->scratch, const char *, own.count);
    bool renames = false;
    for (size_t i = 0; i < own.count; i++) {
        const uint64_t found = fd_map_get(by_content, fd_content_key(own.items[i]->access));
        commons[i] = found >= FIRST_INDEX ? names->items[found - FIRST_INDEX] : NULL;
        renames |= commons[i] && !fd_equal(commons[i], fd_name_of(own.items[i]->node));
    }
    for (size_t i = 0; renames && i < own.count; i++) {
        if (commons[i]) {
            set_alias(match, trace, NULL, "");
            set_aliases(match, trace, fd_name_of(own.items[i]->node), commons[i]);
        }
    }
}

void fd_learn_aliases(fd_match *match, int64_t step) {
    const fd_run_view *guide = &match->analysis->run_views[match->guide];
    const fd_run_view *other = &match->analysis->run_views[!match->guide];
    fd_map by_content = {0};
    fd_strings names = {0};
    FD_RESERVE(match->scratch, names, 1);
    for (size_t i = 0; i < guide->traces.count; i++) {
        const fd_values marked = first_parameters(match, guide->traces.items[i], step);
        for (size_t k = 0; k < marked.count; k++) {
            const char *name = fd_name_of(marked.items[k]->node);
            const uint64_t key = fd_content_key(marked.items[k]->access);
            const uint64_t known = fd_map_get(&by_content, key);
            if (!known && is_distinctive(marked.items[k]->access)) {
                fd_map_put(match->scratch, &by_content, key, names.count + FIRST_INDEX);
                FD_PUSH(match->scratch, names, name);
            } else if (known >= FIRST_INDEX && !fd_equal(names.items[known - FIRST_INDEX], name)) {
                fd_map_put(match->scratch, &by_content, key, AMBIGUOUS);
            }
        }
    }
    for (size_t i = 0; names.count && i < other->traces.count; i++) {
        learn_trace(match, other->traces.items[i], step, &by_content, &names);
    }
}

const char *fd_common_name(const fd_match *match, const fd_rank_trace *trace, const char *module) {
    if (!*module || !fd_map_get(&match->aliases, alias_key(trace, NULL))) {
        return module;
    }
    for (const char *outer = module; *outer; outer = fd_parent_name(match->scratch, outer)) {
        const uint64_t found = fd_map_get(&match->aliases, alias_key(trace, outer));
        if (found) {
            return fd_format(match->scratch, "%s%s", match->alias_names.items[found - 1],
                             module + strlen(outer));
        }
    }
    return NULL;
}
