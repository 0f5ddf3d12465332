#include "align/keys.h"

#include "base/hash.h"
#include "trace/describe.h"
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

const fd_site_keys *fd_keys_of(const fd_node *node) {
    fd_track *track = fd_track_of(node);
    const fd_process *process = track->process;
    if (!track->site_keys) {
        track->site_keys = FD_NEW(track->cohort->arena, fd_site_keys, process->sites.count);
    }
    const fd_site *site = node->op->site;
    fd_site_keys *keys = &track->site_keys[site->index];
    if (!keys->full) {
        const fd_frame *stack = fd_defining_stack(site);
        keys->name = fd_mix(fd_hash_string(site->name), site->kind);
        /* Generated kernels of one name may take their tensors in any order. */
        if (site->traits & FD_KERNEL) {
            keys->name = fd_mix(keys->name, fd_hash_string(site->overload));
        }
        keys->line = frame_key(process, fd_caller_frame(stack));
        keys->module =
            fd_mix(fd_mix(keys->name, fd_hash_string(site->module)), fd_hash_string(site->node));
        keys->near = fd_mix(keys->module, keys->line);
        keys->full = fd_mix(fd_mix(keys->near, site->phase), stack_key(process, stack)) | 1;
    }
    return keys;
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
