/* A site's keys are worked out when it is first asked about, and shared between the ranks that have
 * the same site and the same source files. */
#include "align/align.h"

#include "base/text.h"
#include "base/workers.h"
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

static void index_sources(fd_rank_trace *trace) {
    const fd_process *process = trace->process;
    for (size_t i = 0; i < process->facts.count; i++) {
        const fd_fact *fact = &process->facts.items[i];
        if (fd_starts_with(fact->key, FD_SOURCE_KEY)) {
            trace->sources_key += fd_mix(fd_hash_string(fact->key), fd_hash_string(fact->value));
        }
    }
    __atomic_store_n(&trace->site_keys,
                     FD_NEW(trace->run_view->arena, const fd_site_keys *, process->sites.count),
                     __ATOMIC_RELEASE);
}

static void find_keys(void *context) {
    const fd_node *node = context;
    fd_rank_trace *trace = fd_trace_of(node);
    fd_run_view *run_view = trace->run_view;
    const fd_site *site = node->op->site;
    if (!trace->site_keys) {
        index_sources(trace);
    }
    const uint64_t place = fd_mix(trace->sources_key, (uintptr_t)site);
    uint64_t number = fd_map_get(&run_view->key_numbers, place);
    if (!number) {
        const fd_site_keys keys = compute_keys(trace, site);
        FD_PUSH(run_view->arena, run_view->keys, fd_copy(run_view->arena, &keys, sizeof keys));
        number = run_view->keys.count;
        fd_map_put(run_view->arena, &run_view->key_numbers, place, number);
    }
    __atomic_store_n(&trace->site_keys[site->index], run_view->keys.items[number - 1],
                     __ATOMIC_RELEASE);
}

const fd_site_keys *fd_find_keys(const fd_node *node) {
    fd_with_lock(fd_trace_of(node)->run_view->lock, find_keys, (void *)node);
    return __atomic_load_n(&fd_trace_of(node)->site_keys[node->op->site->index], __ATOMIC_ACQUIRE);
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
