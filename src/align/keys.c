/* A site's keys are worked out when it is first asked about, and shared between the ranks that have
 * the same site and the same source files. */
#include "align/align.h"

#include "base/text.h"

#include "trace/describe.h"
#include "trace/format.h"
#include "trace/reader.h"

static uint64_t frame_key(const fd_process *process, const fd_frame *frame) {
    if (!frame) {
        return 0;
    }
    const char *text = fd_source_line(process, frame->file, frame->line);
    return fd_mix(fd_hash_string(frame->function), *text ? fd_hash_string(text) : frame->line);
}

/* PyTorch's own frames are left out but for the innermost, since wrappers and hooks add them. */
static uint64_t stack_key(const fd_process *process, const fd_frame *stack) {
    uint64_t key = frame_key(process, stack);
    for (const fd_frame *frame = stack; frame; frame = frame->caller) {
        const fd_frame *caller = fd_caller_frame(frame);
        key = fd_mix(key, frame_key(process, caller));
        frame = caller;
    }
    return key;
}

static fd_site_keys compute_keys(const fd_rank_trace *trace, const fd_site *site) {
    const fd_process *process = trace->process;
    const uint64_t renamed = fd_map_get(&trace->run_view->module_names, fd_module_key(site));
    const uint64_t path = renamed ? renamed : fd_hash_string(site->module) | 1;
    const fd_frame *stack = fd_defining_stack(site);
    fd_site_keys keys = {.name = fd_mix(site->name_hash, site->kind)};
    /* Generated kernels of one name may take their tensors in any order. */
    if (site->traits & FD_KERNEL) {
        keys.name = fd_mix(keys.name, fd_hash_string(site->overload));
    }
    keys.line = frame_key(process, fd_caller_frame(stack));
    keys.module = fd_mix(fd_mix(keys.name, path), fd_hash_string(site->node));
    keys.near = fd_mix(keys.module, keys.line);
    keys.stack = stack_key(process, stack);
    keys.full = fd_mix(fd_mix(keys.near, site->phase), keys.stack) | 1;
    return keys;
}

static fd_key_table *table_of(fd_rank_trace *trace) {
    if (trace->key_table) {
        return trace->key_table;
    }
    const fd_process *process = trace->process;
    fd_run_view *run_view = trace->run_view;
    uint64_t sources_key = 0;
    for (size_t i = 0; i < process->facts.count; i++) {
        const fd_fact *fact = &process->facts.items[i];
        if (fd_starts_with(fact->key, FD_SOURCE_KEY)) {
            sources_key += fd_mix(fd_hash_string(fact->key), fd_hash_string(fact->value));
        }
    }
    const uint64_t key = fd_mix(sources_key, (uintptr_t)process->sites.items);
    if (!fd_map_get(&run_view->key_table_numbers, key)) {
        fd_key_table *table = fd_allocate(
            run_view->arena, 1, sizeof *table + process->sites.count * sizeof(fd_site_keys *));
        table->sources_key = sources_key;
        FD_PUSH(run_view->arena, run_view->key_tables, table);
        fd_map_put(run_view->arena, &run_view->key_table_numbers, key, run_view->key_tables.count);
    }
    trace->key_table =
        run_view->key_tables.items[fd_map_get(&run_view->key_table_numbers, key) - 1];
    return trace->key_table;
}

const fd_site_keys *fd_find_keys(fd_rank_trace *trace, const fd_site *site) {
    fd_run_view *run_view = trace->run_view;
    fd_key_table *table = table_of(trace);
    if (table->by_site[site->index]) {
        return table->by_site[site->index];
    }
    const uint64_t place = fd_mix(table->sources_key, (uintptr_t)site);
    uint64_t number = fd_map_get(&run_view->key_numbers, place);
    if (!number) {
        const fd_site_keys keys = compute_keys(trace, site);
        FD_PUSH(run_view->arena, run_view->keys, fd_copy(run_view->arena, &keys, sizeof keys));
        number = run_view->keys.count;
        fd_map_put(run_view->arena, &run_view->key_numbers, place, number);
    }
    table->by_site[site->index] = run_view->keys.items[number - 1];
    return table->by_site[site->index];
}

void fd_find_all_keys(fd_rank_trace *trace) {
    fd_key_table *table = table_of(trace);
    for (size_t i = 1; !table->is_complete && i < trace->process->sites.count; i++) {
        if (fd_can_have_partner(trace->process->sites.items[i])) {
            fd_find_keys(trace, trace->process->sites.items[i]);
        }
    }
    table->is_complete = true;
}

uint64_t fd_mix_arguments(uint64_t key, const fd_op *op) {
    for (uint32_t i = 0; i < op->argument_count; i++) {
        const fd_argument *argument = &op->arguments[i];
        key =
            fd_mix(key + argument->slot, argument->type == FD_TEXT ? fd_hash_string(argument->text)
                                                                   : (uint64_t)argument->integer);
    }
    return key;
}
