#include <inttypes.h>
#include <stdlib.h>

#include "base/hash.h"
#include "base/text.h"
#include "firstdiff/replay.h"
#include "record/dumper.h"
#include "trace/describe.h"

typedef struct addition {
    fd_call *call;
    const fd_operand *operand;
    fd_use use;
    uint64_t serial;
    fd_arena staging;
} addition;

static void read_patterns(fd_arena *arena, const char *lines, fd_strings *patterns) {
    for (char *rest = fd_format(arena, "%s", lines); rest;) {
        const char *pattern = strsep(&rest, "\n");
        if (*pattern) {
            FD_PUSH(arena, *patterns, pattern);
        }
    }
}

fd_dumper *fd_dumper_new(fd_recorder *recorder) {
    fd_arena *arena = &recorder->writer.arena;
    const char *order = getenv(FD_ORDER_VARIABLE);
    const char *patterns = getenv(FD_DUMP_VARIABLE);
    const char *limit = getenv(FD_DUMP_LIMIT_VARIABLE);
    fd_dumper dumper = {.limit = limit ? strtoull(limit, NULL, 10) : FD_DEFAULT_DUMP_LIMIT};
    if (order && fd_read_order(order, &dumper.order)) {
        dumper.limit = dumper.order.limit;
        for (unsigned part = 0; part < FD_PART_COUNT; part++) {
            dumper.missing |= dumper.order.targets[part].occurrence ? 1U << part : 0;
        }
    } else if (patterns) {
        read_patterns(arena, patterns, &dumper.patterns);
    }
    return dumper.missing || dumper.patterns.count ? fd_copy(arena, &dumper, sizeof dumper) : NULL;
}

/* An id that the recorder never gave is refused later, when the op ends. */
static const char *text_of(const fd_tables *tables, fd_id id) {
    return id && id <= tables->texts.count ? tables->texts.items[id - 1] : "";
}

fd_site fd_site_of_call(const fd_call *call) {
    const fd_tables *tables = &call->recorder->writer.tables;
    const fd_place *place = &call->op.place;
    return (fd_site){.kind = place->kind,
                     .role = place->role,
                     .phase = place->phase,
                     .name = text_of(tables, place->name),
                     .overload = text_of(tables, place->overload),
                     .parameters = text_of(tables, place->parameters),
                     .module = text_of(tables, place->module)};
}

const char *fd_stated_rank(const fd_recorder *recorder) {
    const fd_tables *tables = &recorder->writer.tables;
    const uint64_t key =
        fd_map_get(&tables->numbers[FD_TABLE_STRING], fd_hash_string("process.rank"));
    const uint64_t value = key ? fd_map_get(&tables->fact_values, key) : 0;
    return value ? text_of(tables, value - 1) : NULL;
}

bool fd_is_saved_access(const fd_site *site, uint32_t slot, fd_use use) {
    return (use == FD_READS || use == FD_WRITES) && slot != FD_HIDDEN_SLOT &&
           site->kind != FD_ALLOCATE;
}

const char *fd_saved_name(fd_arena *arena, fd_map *counts, const fd_site *site, uint32_t slot,
                          fd_use use) {
    const char *name = site->kind == FD_MARK
                           ? "value"
                           : fd_format(arena, "%s.%s", use == FD_READS ? "input" : "output",
                                       fd_slot_name(arena, site, slot));
    const uint64_t key = fd_hash_string(name);
    const uint64_t earlier = fd_map_get(counts, key);
    fd_map_put(arena, counts, key, earlier + 1);
    return earlier ? fd_format(arena, "%s.%" PRIu64, name, earlier) : name;
}

static fd_status choose(void *context, fd_error *error) {
    (void)error;
    fd_call *call = context;
    const fd_recorder *recorder = call->recorder;
    const fd_dumper *dumper = recorder->dumper;
    const fd_site site = fd_site_of_call(call);
    const fd_part part = fd_ordered_part(recorder, &site);
    const bool is_wanted = part != FD_PART_COUNT || fd_matches_patterns(&dumper->patterns, &site);
    call->dump = is_wanted && !dumper->has_stopped ? calloc(1, sizeof *call->dump) : NULL;
    if (call->dump) {
        call->dump->site = site;
        call->dump->step = recorder->step;
        call->dump->rank = fd_stated_rank(recorder);
        call->dump->will_replay = part == FD_PART_OP && dumper->order.replays;
    }
    return FD_OK;
}

void fd_dump_drop(fd_call *call) {
    if (call->dump) {
        fd_arena_free(&call->dump->arena);
        free(call->dump);
        call->dump = NULL;
    }
}

void fd_dump_begin(fd_call *call) {
    fd_dump_drop(call);
    if (call->recorder->dumper) {
        fd_locked(call->recorder, choose, call);
    }
}

bool fd_call_will_replay(const fd_call *call) { return call->dump && call->dump->will_replay; }

static fd_status copy_tensor(void *context, fd_error *error) {
    addition *added = context;
    const fd_operand *operand = added->operand;
    fd_tensor tensor = operand->tensor;
    fd_dump *dump = added->call->dump;
    const char *name =
        fd_saved_name(&dump->arena, &dump->name_counts, &dump->site, operand->slot, added->use);
    const size_t bytes = fd_dense_bytes(&tensor);
    const bool follows_gpus = added->call->recorder->streams;
    const bool is_readable =
        operand->device == FD_CPU || (follows_gpus && operand->device == FD_CUDA);
    if (!is_readable || !fd_dtype_size(tensor.dtype) || (bytes && !tensor.data)) {
        return FD_OK;
    }
    const uint64_t limit = added->call->recorder->dumper->limit;
    if (bytes > limit - dump->bytes) {
        return FD_FAIL(error, FD_INVALID,
                       "the tensors of %s at step %" PRIu64 " exceed the limit of %" PRIu64
                       " bytes; raise --dump-limit",
                       dump->site.name, dump->step, limit);
    }
    if (follows_gpus && fd_late_wants(added->call, operand)) {
        FD_TRY(fd_fetch_from_gpu(added->call, operand, &added->staging, &tensor.data, error));
    }
    if (tensor.data || !bytes) {
        dump->bytes += bytes;
        fd_bundle_add(&dump->arena, &dump->bundle, name, &tensor);
    }
    return FD_OK;
}

void fd_dump_tensor(fd_call *call, const fd_operand *operand, fd_use use) {
    fd_dump *dump = call->dump;
    if (dump->status == FD_OK && fd_is_saved_access(&dump->site, operand->slot, use)) {
        addition added = {.call = call, .operand = operand, .use = use};
        dump->status = fd_catch_oom(copy_tensor, &added, &dump->error);
        fd_arena_free(&added.staging);
    }
}

static fd_status label(void *context, fd_error *error) {
    (void)error;
    const addition *added = context;
    fd_dump *dump = added->call->dump;
    const fd_site *site = &dump->site;
    const char *const labels[][2] = {
        {"op", site->name},
        {"overload", site->overload},
        {"kind", fd_kind_name(site->kind)},
        {"role", fd_role_name(site->role)},
        {"module", site->module},
        {"phase", fd_phase_name(site->phase)},
        {"rank", dump->rank ? dump->rank : "0"},
        {"step", fd_format(&dump->arena, "%" PRIu64, dump->step)},
        {"serial", fd_format(&dump->arena, "%" PRIu64, added->serial)}};
    for (size_t i = 0; i < FD_COUNT(labels); i++) {
        FD_PUSH(&dump->arena, dump->bundle.metadata,
                (fd_fact){.key = labels[i][0], .value = labels[i][1]});
    }
    return FD_OK;
}

static fd_status save_match(void *context, fd_error *error) {
    const addition *added = context;
    return fd_save_match(added->call->recorder, added->call->dump, added->serial, error);
}

void fd_dump_end(fd_call *call, uint64_t serial) {
    fd_dump *dump = call->dump;
    addition ended = {.call = call, .serial = serial};
    if (dump && dump->status == FD_OK) {
        dump->status = fd_catch_oom(label, &ended, &dump->error);
    }
    if (serial && !call->recorder->dumper->patterns.count) {
        fd_follow_order(call);
    } else if (serial && dump) {
        if (dump->status == FD_OK && dump->bundle.tensors.count) {
            dump->status = fd_catch_oom(save_match, &ended, &dump->error);
        }
        if (dump->status != FD_OK) {
            fd_stop_matching(call->recorder, dump->error.message);
        }
    }
    fd_dump_drop(call);
}
