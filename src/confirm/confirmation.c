#include "confirm/confirmation.h"

#include "base/text.h"
#include "trace/describe.h"
#include "trace/reader.h"

void fd_confirmation_free(fd_confirmation *confirmation) {
    for (int side = 0; side < 2; side++) {
        fd_rerun *rerun = &confirmation->reruns[side];
        for (int part = 0; part < FD_PART_COUNT; part++) {
            fd_saved_close(&rerun->exhibits[part].saved);
        }
        fd_run_close(&rerun->run);
        fd_run_close(&rerun->again);
        fd_arena_free(&confirmation->steps[side].arena);
    }
    fd_arena_free(&confirmation->arena);
}

fd_status fd_load_scratch_step(fd_confirmation *confirmation, int slot, const fd_process *process,
                               const fd_step_entry *entry, fd_error *error) {
    fd_step *step = &confirmation->steps[slot];
    fd_arena_free(&step->arena);
    *step = (fd_step){0};
    return fd_step_load(process, entry, step, error);
}

const fd_process *fd_process_at(const fd_run *run, int64_t rank, int64_t attempt) {
    for (size_t i = 0; i < run->processes.count; i++) {
        if (run->processes.items[i]->rank == rank && run->processes.items[i]->attempt == attempt) {
            return run->processes.items[i];
        }
    }
    return NULL;
}

const fd_expected *fd_expected_named(const fd_exhibit *exhibit, const char *name) {
    for (size_t i = 0; i < exhibit->tensors.count; i++) {
        if (fd_equal(exhibit->tensors.items[i].name, name)) {
            return &exhibit->tensors.items[i];
        }
    }
    return NULL;
}

bool fd_is_same_op(const fd_confirmation *confirmation, fd_part part) {
    const fd_site *a = confirmation->reruns[0].exhibits[part].site;
    const fd_site *b = confirmation->reruns[1].exhibits[part].site;
    return a && b && a->kind == b->kind && fd_equal(a->name, b->name);
}

const char *fd_site_title(fd_arena *arena, const fd_site *site) {
    return site->kind == FD_MARK ? fd_format(arena, "%s%s%s", fd_role_name(site->role),
                                             *site->name ? " " : "", site->name)
                                 : site->name;
}
