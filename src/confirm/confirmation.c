/* What the stages of a confirmation share, and the script that reproduces an op. */
#include "confirm/confirmation.h"
#include "base/files.h"
#include "base/text.h"
#include "trace/describe.h"
#include "trace/reader.h"
#include <ctype.h>
#include <fcntl.h>
#include <unistd.h>

void fd_confirmation_free(fd_confirmation *confirmation) {
    for (int side = 0; side < 2; side++) {
        fd_rerun *rerun = &confirmation->reruns[side];
        for (int part = 0; part < FD_PART_COUNT; part++) {
            fd_safetensors_close(&rerun->saved_ops[part].saved);
        }
        fd_run_close(&rerun->run);
        fd_run_close(&rerun->repeated);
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

const fd_expected *fd_expected_named(const fd_saved_op *saved_op, const char *name) {
    for (size_t i = 0; i < saved_op->tensors.count; i++) {
        if (fd_equal(saved_op->tensors.items[i].name, name)) {
            return &saved_op->tensors.items[i];
        }
    }
    return NULL;
}

bool fd_is_same_op(const fd_confirmation *confirmation, fd_part part) {
    const fd_site *a = confirmation->reruns[0].saved_ops[part].site;
    const fd_site *b = confirmation->reruns[1].saved_ops[part].site;
    return a && b && a->kind == b->kind && fd_equal(a->name, b->name);
}

const char *fd_site_title(fd_arena *arena, const fd_site *site) {
    return site->kind == FD_MARK ? fd_format(arena, "%s%s%s", fd_role_name(site->role),
                                             *site->name ? " " : "", site->name)
                                 : site->name;
}

#define BLANK "\nOP = \""

enum { LONGEST_TEMPLATE = 1 << 16 };

static bool has_call(fd_arena *arena, const fd_rerun *rerun) {
    return rerun->folder && access(fd_format(arena, "%s/call.json", rerun->folder), F_OK) == 0;
}

/* The name comes from a trace, and must not be able to leave its string. */
static void append_escaped(fd_text *script, const char *name) {
    for (const unsigned char *c = (const unsigned char *)name; *c; c++) {
        const bool is_plain = isascii(*c) && (isalnum(*c) || *c == '_' || *c == ':');
        fd_append(script, is_plain ? "%c" : "\\x%02x", *c);
    }
}

fd_status fd_write_script(fd_confirmation *confirmation, const char *template, fd_error *error) {
    fd_arena *arena = &confirmation->arena;
    const fd_rerun *reruns = confirmation->reruns;
    if (!has_call(arena, &reruns[0]) && !has_call(arena, &reruns[1])) {
        return FD_OK;
    }
    size_t size = 0;
    const char *text = fd_read_file(arena, template, LONGEST_TEMPLATE, &size);
    const char *blank = text ? strstr(text, BLANK) : NULL;
    if (!blank) {
        return FD_FAIL(error, FD_MISSING, "%s is missing or damaged; install firstdiff again",
                       template);
    }
    blank += strlen(BLANK);
    fd_text script = {.arena = arena};
    fd_append_bytes(&script, text, (size_t)(blank - text));
    append_escaped(&script, reruns[0].saved_ops[FD_PART_OP].site->name);
    fd_append(&script, "%s", blank);
    confirmation->script = fd_format(arena, "%s/reproduce.py", confirmation->folder);
    return fd_write_file(confirmation->script, O_CREAT | O_EXCL, script.chars.items,
                         script.chars.count, error);
}
