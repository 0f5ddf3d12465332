#include "trace/describe.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/text.h"
#include "trace/format.h"
#include "trace/reader.h"

enum { MOST_LISTED = 12 };

bool fd_access_fingerprint(const fd_access *access, fd_fingerprint *out) {
    *out = (fd_fingerprint){.digest = access->digest};
    if (access->evidence == FD_BYTES) {
        const fd_tensor tensor = {.data = access->values,
                                  .dtype = access->layout->dtype,
                                  .ndim = access->layout->ndim,
                                  .shape = access->layout->shape};
        return fd_fingerprint_tensor(&tensor, FD_FULL, NULL, out, NULL) == FD_OK;
    }
    if (access->evidence == FD_STATISTICS) {
        const fd_statistics *stored = fd_statistics_of(access);
        out->flags = (stored->flags & (FD_HAS_NAN | FD_HAS_INF)) | FD_HAS_STATISTICS;
        out->norm = stored->norm;
        out->max_abs = stored->max_abs;
        memcpy(out->sketch, stored->sketch, sizeof out->sketch);
    }
    return access->evidence >= FD_DIGEST;
}

const char *fd_phase_name(fd_phase phase) {
    static const char *const names[] = {"setup",    "data",      "forward",
                                        "backward", "optimizer", "other"};
    return (size_t)phase < FD_COUNT(names) ? names[phase] : "other";
}

const char *fd_kind_name(fd_kind kind) {
    static const char *const names[] = {"compute",    "view",   "allocate", "entry",
                                        "first_seen", "escape", "reseed",   "launch",
                                        "wait",       "mark",   "region"};
    return (size_t)kind < FD_COUNT(names) ? names[kind] : "unknown";
}

const char *fd_role_name(fd_role role) {
    static const char *const names[] = {"",
                                        "loss",
                                        "gradient",
                                        "parameter",
                                        "buffer",
                                        "optimizer state",
                                        "module output",
                                        "model output",
                                        "leaf gradient",
                                        "initial parameter",
                                        "initial optimizer state",
                                        "model input",
                                        "hyperparameters",
                                        "final",
                                        "saved",
                                        "read out",
                                        "watched"};
    return (size_t)role < FD_COUNT(names) ? names[role] : "";
}

const char *fd_stream_title(fd_arena *arena, const fd_process *process, uint32_t stream) {
    if (!stream) {
        return "the host";
    }
    const char *key = fd_format(arena, FD_STREAM_KEY "%" PRIu32, stream);
    const char *words = fd_fact_at(&process->facts, key, INT64_MAX);
    return words ? fd_format(arena, "stream %" PRIu32 " (%s)", stream, words)
                 : fd_format(arena, "stream %" PRIu32, stream);
}

const char *fd_layout_text(fd_arena *arena, const fd_layout *layout) {
    fd_text text = {.arena = arena};
    fd_append(&text, "%s[", fd_dtype_name(layout->dtype));
    for (int dim = 0; dim < layout->ndim; dim++) {
        fd_append(&text, "%s%" PRId64, dim ? ", " : "", layout->shape[dim]);
    }
    fd_append(&text, "]");
    return fd_text_string(&text);
}

const char *fd_slot_name(fd_arena *arena, const fd_site *site, uint32_t slot) {
    if (slot >= FD_RESULT_SLOT) {
        return slot == FD_RESULT_SLOT ? "result" : "saved";
    }
    const char *name = site->parameters;
    for (uint32_t i = 0; i < slot && *name; i++) {
        name += strcspn(name, ",");
        name += *name == ',';
    }
    return *name ? fd_copy_string(arena, name, strcspn(name, ","))
                 : fd_format(arena, "argument %u", slot);
}

const char *fd_number_text(fd_arena *arena, double value, bool single) {
    char text[32];
    /* Fewer digits would turn 100 into 1e+02. */
    for (int digits = 6; digits <= 17; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, value);
        if (!isfinite(value) ||
            (single ? strtof(text, NULL) == (float)value : strtod(text, NULL) == value)) {
            break;
        }
    }
    return fd_copy_string(arena, text, strlen(text));
}

static void append_value(fd_text *text, const fd_argument *argument) {
    if (argument->type == FD_INTEGER) {
        fd_append(text, "%" PRId64, argument->integer);
    } else if (argument->type == FD_REAL) {
        fd_append(text, "%s",
                  fd_number_text(text->arena, argument->real,
                                 fabs(argument->real) < FLT_MAX &&
                                     (float)argument->real == argument->real));
    } else if (argument->type == FD_FLAG) {
        fd_append(text, "%s", argument->integer ? "True" : "False");
    } else {
        fd_append(text, "%s", argument->text);
    }
}

const char *fd_argument_text(fd_arena *arena, const fd_op *op, uint32_t slot) {
    fd_text text = {.arena = arena};
    size_t count = 0;
    for (uint32_t i = 0; i < op->argument_count; i++) {
        if (op->arguments[i].slot == slot && count++ < MOST_LISTED) {
            fd_append(&text, "%s", count > 1 ? ", " : "");
            append_value(&text, &op->arguments[i]);
        }
    }
    if (count > 1) {
        return fd_format(arena, "[%s%s]", fd_text_string(&text),
                         count > MOST_LISTED ? ", ..." : "");
    }
    return count ? fd_text_string(&text) : "None";
}

/* Where the path goes on inside a folder of installed packages, or NULL. */
static const char *installed_part(const char *file) {
    const char *found = strstr(file, "/site-packages/");
    found = found ? found : strstr(file, "/dist-packages/");
    return found ? found + strlen("/site-packages/") : NULL;
}

static bool is_framework(const char *file) {
    const char *installed = installed_part(file);
    if (installed) {
        return fd_starts_with(installed, "torch/");
    }
    /* The last ones find a PyTorch that is built in its source tree. */
    static const char *const signs[] = {"/lib/python3",  "/lib64/python3",   "<frozen ",
                                        "/torch/nn/",    "/torch/autograd/", "/torch/optim/",
                                        "/torch/utils/", "/torch/_",         "/torch/distributed/"};
    for (size_t i = 0; i < FD_COUNT(signs); i++) {
        if (strstr(file, signs[i])) {
            return true;
        }
    }
    return false;
}

const fd_frame *fd_caller_frame(const fd_frame *stack) {
    for (const fd_frame *frame = stack; frame; frame = frame->caller) {
        if (!is_framework(frame->file)) {
            return frame;
        }
    }
    return stack;
}

const fd_frame *fd_user_frame(const fd_frame *stack) {
    for (const fd_frame *frame = stack; frame; frame = frame->caller) {
        if (!is_framework(frame->file) && !installed_part(frame->file)) {
            return frame;
        }
    }
    return fd_caller_frame(stack);
}

const fd_frame *fd_defining_stack(const fd_site *site) {
    return site->forward_stack ? site->forward_stack : site->stack;
}
