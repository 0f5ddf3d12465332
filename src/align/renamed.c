/* Which module of one run is which of the other, where their paths differ.
 *
 *     run A:  Net      blocks.0.norm
 *     run B:  Wrapper  inner.layers.0.norm
 *
 * Ops are paired by their module's path, and state by its name. Once values differ nothing else
 * tells them apart, so the other run's paths are worked out first, from the sites of both. */
#include "align/align.h"

#include "base/occurrence.h"

typedef FD_VECTOR(const fd_site *) site_list;

/* A site for each module that runs ops, in the order of their first calls. */
static site_list list_modules(fd_arena *arena, const fd_process *process, fd_map *known) {
    site_list modules = {0};
    for (size_t i = 1; i < process->sites.count; i++) {
        const fd_site *site = process->sites.items[i];
        if (site->kind == FD_COMPUTE && *site->module_class &&
            !fd_map_put(arena, known, fd_module_key(site), 1)) {
            FD_PUSH(arena, modules, site);
        }
    }
    return modules;
}

/* Only modules that the other run lacks are paired, within their class: first by the path inside a
 * wrapper, in either run, and then in order. */
static void rename_in_rank(fd_arena *arena, const fd_rank_trace *trace) {
    fd_map known[2] = {{0}, {0}};
    site_list modules[] = {list_modules(arena, trace->process, &known[0]),
                           list_modules(arena, trace->partner->process, &known[1])};
    fd_run_view *renamed = trace->partner->run_view;
    const fd_occurrences lists = fd_occurrences_for(arena, modules[0].count, modules[1].count);
    for (int wrapped = 0; wrapped <= 2; wrapped++) {
        for (int side = 0; side < 2; side++) {
            for (size_t i = 0; i < modules[side].count; i++) {
                const fd_site *site = modules[side].items[i];
                const char *path = side == wrapped ? fd_inner_path(site->module) : site->module;
                const uint64_t key =
                    fd_mix(site->class_hash, wrapped < 2 ? fd_hash_string(path) : 0);
                lists.keys[side][i] = fd_map_get(&known[!side], fd_module_key(site)) ? 0 : key | 1;
            }
        }
        fd_pair_by_occurrence(&lists, modules[0].count, modules[1].count, true);
        for (size_t i = 0; i < modules[0].count; i++) {
            if (lists.matches[i] != FD_NO_MATCH) {
                const fd_site *a = modules[0].items[i];
                const uint64_t b = fd_module_key(modules[1].items[lists.matches[i]]);
                fd_map_put(renamed->arena, &renamed->module_names, b,
                           fd_hash_string(a->module) | 1);
                fd_map_put(arena, &known[0], b, 1);
                fd_map_put(arena, &known[1], fd_module_key(a), 1);
            }
        }
    }
}

static bool is_trained(const fd_site *site) {
    return site->role == FD_GRADIENT ||
           (site->role == FD_FINAL_STATE && (site->traits & FD_TRAINED));
}

typedef struct trained_state {
    fd_map classes;
    fd_map class_by_name;
} trained_state;

static trained_state find_trained(fd_arena *arena, const fd_process *process) {
    trained_state trained = {0};
    for (size_t i = 1; i < process->sites.count; i++) {
        const fd_site *site = process->sites.items[i];
        if (is_trained(site)) {
            fd_map_put(arena, &trained.classes, site->class_hash, 1);
            fd_map_put(arena, &trained.class_by_name, site->name_hash, site->class_hash);
        }
    }
    return trained;
}

/* A wrapper is a class that only this run trains. Its names, less their first word, are all
 * those of a class that only the other run trains. */
static void find_wrappers(fd_arena *arena, const fd_rank_trace *trace, const trained_state *own,
                          const trained_state *other) {
    fd_map *wrapped = &trace->run_view->wrapped_classes;
    fd_map seen = {0};
    for (size_t i = 1; i < trace->process->sites.count; i++) {
        const fd_site *site = trace->process->sites.items[i];
        if (!is_trained(site) || fd_map_get(&other->classes, site->class_hash)) {
            continue;
        }
        const uint64_t inner =
            fd_map_get(&other->class_by_name, fd_hash_string(fd_inner_path(site->name)));
        const bool is_first = !fd_map_put(arena, &seen, site->class_hash, 1);
        const bool fits = !fd_map_get(&own->classes, inner) &&
                          (is_first || fd_map_get(wrapped, site->class_hash) == inner);
        fd_map_put(trace->run_view->arena, wrapped, site->class_hash, fits ? inner : 0);
    }
}

void fd_rename_modules(fd_arena *scratch, const fd_run_view *run_view) {
    for (size_t i = 0; i < run_view->traces.count; i++) {
        const fd_rank_trace *trace = run_view->traces.items[i];
        const fd_rank_trace *before = i ? run_view->traces.items[i - 1] : NULL;
        /* Neighbouring ranks mostly run the same modules. */
        if (trace->partner && !(before && before->partner &&
                                before->process->sites.count == trace->process->sites.count)) {
            rename_in_rank(scratch, trace);
            const trained_state a = find_trained(scratch, trace->process);
            const trained_state b = find_trained(scratch, trace->partner->process);
            find_wrappers(scratch, trace, &a, &b);
            find_wrappers(scratch, trace->partner, &b, &a);
        }
    }
}
