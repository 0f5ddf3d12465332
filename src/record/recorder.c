/* A recorder's life, and the names and facts that it keeps. */
#include "record/recorder.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/files.h"
#include "base/secrets.h"
#include "base/text.h"
#include "record/dump.h"
#include "trace/launch.h"
#include "trace/writer.h"

/* How long a GPU may do nothing before we close without it. After an error it may never go on. */
enum { PATIENCE_SECONDS = 60, PATIENCE_AFTER_ERROR = 5 };

typedef struct call_args {
    fd_recorder *recorder;
    const char *first;
    const char *second;
    fd_id caller;
    uint32_t line;
    fd_id result;
    uint64_t steps;
} call_args;

static fd_status copy_definitions(void *context, fd_error *error) {
    return fd_position_copy_definitions(context, error);
}

bool fd_locked(fd_recorder *recorder, fd_status (*body)(void *context, fd_error *error),
               void *context) {
    pthread_mutex_lock(&recorder->lock);
    if (recorder->status == FD_OK) {
        recorder->status = fd_catch_oom(body, context, &recorder->error);
        if (recorder->status == FD_OK &&
            fd_position_is_behind(&recorder->position, &recorder->writer)) {
            recorder->status = fd_catch_oom(copy_definitions, recorder, &recorder->error);
        }
        if (recorder->status != FD_OK) {
            fd_position_stop(recorder);
        }
        if (recorder->scratch.blocks) {
            fd_arena_free(&recorder->scratch);
        }
    }
    const bool succeeded = recorder->status == FD_OK;
    pthread_mutex_unlock(&recorder->lock);
    return succeeded;
}

static void put_fact(fd_recorder *recorder, const char *key, const char *value) {
    fd_tables_fact(&recorder->writer.tables, key, value, recorder->step);
}

static fd_status start(void *context, fd_error *error) {
    const call_args *args = context;
    fd_recorder *recorder = args->recorder;
    /* Absolute, since the job may change its directory. */
    char *folder = FD_NEW(&recorder->writer.arena, char, PATH_MAX);
    if (!realpath(args->first, folder)) {
        return FD_FAIL(error, FD_MISSING, "there is no run at %s; create it before recording",
                       args->first);
    }
    recorder->folder = folder;
    fd_writer_start(&recorder->writer, folder, FD_PROCESS_PREFIX);
    recorder->dumper = fd_dumper_new(recorder);
    const char *tokens = getenv("FIRSTDIFF_TOKENS");
    recorder->token_passes.is_off = tokens && strcmp(tokens, "0") == 0;
    recorder->token_passes.waits_for_gpus = tokens && strcmp(tokens, "gpu") == 0;
    if (!recorder->token_passes.is_off) {
        recorder->token_passes.key = fd_token_key_of(fd_token_secret(&recorder->scratch));
        put_fact(recorder, FD_TOKEN_CHECK_FACT,
                 fd_format(&recorder->scratch, "%016" PRIx64,
                           fd_hash_token(&recorder->token_passes.key, UINT64_C(1) << 62)));
    }
    fd_reuse_start(&recorder->reuse);
    char host[256] = "";
    put_fact(recorder, "process.host", gethostname(host, sizeof host - 1) ? "" : host);
    put_fact(recorder, "process.pid", fd_format(&recorder->scratch, "%ld", (long)getpid()));
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    put_fact(recorder, "process.started",
             fd_format(&recorder->scratch, "%" PRId64,
                       (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000));
    put_fact(recorder, "process.fingerprint_path", fd_fingerprint_path());
    fd_note_launch(&recorder->writer.tables, &recorder->scratch, folder);
    return FD_OK;
}

static void destroy(fd_recorder *recorder, bool keeps_position) {
    fd_position_close(&recorder->position, keeps_position);
    pthread_mutex_destroy(&recorder->write_queue.draining);
    for (size_t i = 0; i < recorder->inflight_ops.count; i++) {
        /* Not fd_inflight_release: the host may have freed its storages by now. */
        fd_arena_free(&recorder->inflight_ops.items[i].arena);
    }
    fd_arena_free(&recorder->token_passes.arena);
    fd_writer_free(&recorder->writer);
    pthread_mutex_destroy(&recorder->lock);
    free(recorder);
}

fd_status fd_recorder_open(const char *folder, const fd_host *host, fd_recorder **out,
                           fd_error *error) {
    *out = NULL;
    fd_recorder *recorder = calloc(1, sizeof *recorder);
    if (!recorder) {
        return FD_OUT_OF_MEMORY(error);
    }
    pthread_mutex_init(&recorder->lock, NULL);
    pthread_mutex_init(&recorder->write_queue.draining, NULL);
    recorder->host = host ? *host : (fd_host){0};
    fd_locked(recorder, start, &(call_args){.recorder = recorder, .first = folder});
    const fd_status status = fd_recorder_status(recorder, error);
    if (status == FD_OK) {
        *out = recorder;
    } else {
        destroy(recorder, false);
    }
    return status;
}

static fd_status finish(void *context, fd_error *error) {
    const call_args *args = context;
    fd_queue_note_lost(args->recorder);
    fd_position_note_launches(args->recorder);
    return fd_writer_finish(&args->recorder->writer, args->line, error);
}

fd_status fd_recorder_close(fd_recorder *recorder, bool finished, fd_error *error) {
    fd_queue_finish(recorder, finished ? PATIENCE_SECONDS : PATIENCE_AFTER_ERROR);
    fd_locked(recorder, finish,
              &(call_args){.recorder = recorder, .line = finished ? FD_FINISHED : FD_RAISED});
    const fd_status status = fd_recorder_status(recorder, error);
    destroy(recorder, status != FD_OK || (!finished && recorder->op_count));
    return status;
}

void fd_recorder_discard(fd_recorder *recorder) {
    fd_queue_finish(recorder, 0);
    fd_writer_erase(&recorder->writer);
    destroy(recorder, false);
}

static fd_status start_rotation(void *context, fd_error *error) {
    const call_args *args = context;
    fd_recorder *recorder = args->recorder;
    if (recorder->op_count) {
        return FD_FAIL(error, FD_INVALID, "fd_recorder_keep_last must come before the first op");
    }
    fd_rotation_start(&recorder->writer.rotation, &recorder->writer.output, args->steps);
    put_fact(recorder, "record.last", fd_format(&recorder->scratch, "%" PRIu64, args->steps));
    return FD_OK;
}

void fd_recorder_keep_last(fd_recorder *recorder, uint64_t steps) {
    if (steps) {
        fd_locked(recorder, start_rotation, &(call_args){.recorder = recorder, .steps = steps});
    }
}

void fd_recorder_make_light(fd_recorder *recorder) {
    recorder->is_light = true;
    fd_recorder_fact(recorder, "record.level", "light");
}

fd_status fd_recorder_status(fd_recorder *recorder, fd_error *error) {
    pthread_mutex_lock(&recorder->lock);
    const fd_status status = recorder->status;
    if (status != FD_OK && error) {
        *error = recorder->error;
    }
    pthread_mutex_unlock(&recorder->lock);
    return status;
}

static fd_status fail(void *context, fd_error *error) {
    /* A C++ exception's message may go on with a backtrace. */
    const char *reason = ((const call_args *)context)->first;
    return FD_FAIL(error, FD_INVALID, "%.*s", (int)strcspn(reason, "\n"), reason);
}

void fd_recorder_fail(fd_recorder *recorder, const char *reason) {
    fd_locked(recorder, fail, &(call_args){.first = reason});
}

static fd_status add_string(void *context, fd_error *error) {
    (void)error;
    call_args *args = context;
    args->result = fd_tables_string(&args->recorder->writer.tables, args->first);
    return FD_OK;
}

fd_id fd_recorder_string(fd_recorder *recorder, const char *text) {
    call_args args = {.recorder = recorder, .first = text};
    fd_locked(recorder, add_string, &args);
    return args.result;
}

/* Masking is slow, and most texts come again and again. */
static fd_status add_text(void *context, fd_error *error) {
    (void)error;
    call_args *args = context;
    fd_recorder *recorder = args->recorder;
    fd_tables *tables = &recorder->writer.tables;
    const uint64_t hash = fd_hash_string(args->first);
    args->result = fd_map_get(&recorder->masked_texts, hash);
    if (!args->result && *args->first) {
        args->result = fd_tables_string(tables, fd_mask_secrets(&recorder->scratch, args->first));
        fd_map_put(tables->arena, &recorder->masked_texts, hash, args->result);
    }
    return FD_OK;
}

fd_id fd_recorder_text(fd_recorder *recorder, const char *text) {
    call_args args = {.recorder = recorder, .first = text};
    fd_locked(recorder, add_text, &args);
    return args.result;
}

static fd_status add_frame(void *context, fd_error *error) {
    call_args *args = context;
    fd_recorder *recorder = args->recorder;
    fd_tables *tables = &recorder->writer.tables;
    if (args->caller > tables->counts[FD_TABLE_FRAME]) {
        return FD_FAIL(error, FD_INVALID, "a frame's caller is not a frame of this recorder");
    }
    const fd_id file = fd_tables_string(tables, args->first);
    if (!fd_map_put(&recorder->writer.arena, &recorder->stored_sources, file, 1)) {
        size_t size = 0;
        const char *text = fd_read_file(&recorder->scratch, args->first, FD_LONGEST_SOURCE, &size);
        if (text) {
            fd_source_store(&recorder->writer, &recorder->scratch, recorder->folder, args->first,
                            text);
        }
    }
    args->result = fd_tables_frame(tables, args->caller, file,
                                   fd_tables_string(tables, args->second), args->line);
    return FD_OK;
}

fd_id fd_recorder_frame(fd_recorder *recorder, fd_id caller, const char *file, const char *function,
                        uint32_t line) {
    call_args args = {recorder, file, function, caller, line, 0, 0};
    fd_locked(recorder, add_frame, &args);
    return args.result;
}

static fd_status add_source(void *context, fd_error *error) {
    (void)error;
    const call_args *args = context;
    fd_recorder *recorder = args->recorder;
    fd_source_store(
        &recorder->writer, &recorder->scratch, recorder->folder, args->first,
        fd_copy_string(&recorder->scratch, args->second, strnlen(args->second, FD_LONGEST_SOURCE)));
    return FD_OK;
}

void fd_recorder_source(fd_recorder *recorder, const char *file, const char *text) {
    fd_locked(recorder, add_source,
              &(call_args){.recorder = recorder, .first = file, .second = text});
}

static fd_status add_fact(void *context, fd_error *error) {
    (void)error;
    const call_args *args = context;
    put_fact(args->recorder, args->first, fd_mask_secrets(&args->recorder->scratch, args->second));
    return FD_OK;
}

void fd_recorder_fact(fd_recorder *recorder, const char *key, const char *value) {
    fd_locked(recorder, add_fact,
              &(call_args){.recorder = recorder, .first = key, .second = value});
}

static fd_status add_environment(void *context, fd_error *error) {
    (void)error;
    fd_recorder *recorder = context;
    for (char **variable = environ; variable && *variable; variable++) {
        const size_t length = strcspn(*variable, "=");
        if ((*variable)[length] && fd_is_relevant_variable(*variable, length)) {
            put_fact(recorder, fd_format(&recorder->scratch, "env.%.*s", (int)length, *variable),
                     fd_mask_secrets(&recorder->scratch, *variable + length + 1));
        }
    }
    return FD_OK;
}

void fd_recorder_environment(fd_recorder *recorder) {
    fd_locked(recorder, add_environment, recorder);
}

static fd_status end_step(void *context, fd_error *error) {
    fd_recorder *recorder = context;
    fd_inflight_expire(recorder);
    fd_recorder_expose(recorder);
    __atomic_store_n(&recorder->step, recorder->step + 1, __ATOMIC_RELAXED);
    return fd_queue_step(recorder, error);
}

void fd_recorder_step(fd_recorder *recorder) {
    if (recorder->is_light) {
        fd_inflight_infer_waits(recorder);
    }
    fd_locked(recorder, end_step, recorder);
}
