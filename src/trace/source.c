#include "trace/writer.h"

#include <ctype.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files.h"
#include "base/source_secrets.h"
#include "base/text.h"
#include "trace/reader.h"

enum { HASH_DIGITS = 16, NO_TEXT = 1 };

typedef struct fd_source_cache {
    fd_map by_file; /* of a process; the values index `texts`, from 1 */
    fd_map by_hash;
    FD_VECTOR(fd_strings) texts;
    fd_map masked_lines; /* the addresses of the lines that fd_source_text has masked */
} fd_source_cache;

static const char *hash_of(fd_arena *arena, const char *text, size_t size) {
    return fd_format(arena, "%016" PRIx64, fd_hash_bytes(text, size));
}

bool fd_source_has_hash(fd_arena *scratch, const char *file, const char *hash) {
    size_t size = 0;
    const char *text = fd_read_file(scratch, file, FD_LONGEST_SOURCE, &size);
    /* Earlier releases stored files unmasked. */
    if (!text || fd_equal(hash, hash_of(scratch, text, size))) {
        return text != NULL;
    }
    const char *masked = fd_mask_source_file(scratch, text);
    return fd_equal(hash, hash_of(scratch, masked, strlen(masked)));
}

void fd_source_store(fd_writer *writer, fd_arena *scratch, const char *folder, const char *file,
                     const char *original) {
    /* Before hashing, since a hash of the original would let a weak password be guessed. */
    const char *text = fd_mask_source_file(scratch, original);
    const size_t size = strlen(text);
    const char *hash = hash_of(scratch, text, size);
    fd_tables_fact(&writer->tables, fd_format(scratch, FD_SOURCE_KEY "%s", file), hash,
                   writer->step);
    const char *sources = fd_format(scratch, "%s/" FD_SOURCE_FOLDER, folder);
    const char *path = fd_format(scratch, "%s/%s", sources, hash);
    if (access(path, F_OK) == 0) {
        return;
    }
    mkdir(sources, 0777);
    /* Other ranks store the same file at the same time, so it must appear whole. */
    const char *draft = fd_format(scratch, "%s.%016" PRIx64, path, writer->output.identity);
    if (fd_write_file(draft, O_CREAT | O_EXCL, text, size, NULL) != FD_OK ||
        rename(draft, path) != 0) {
        unlink(draft);
    }
}

static fd_strings split_lines(fd_arena *arena, char *text) {
    fd_strings lines = {0};
    text += fd_starts_with(text, "\xef\xbb\xbf") ? 3 : 0;
    while (*text) {
        char *start = text;
        char *end = start + strcspn(start, "\r\n");
        text = end + (*end != '\0') + fd_starts_with(end, "\r\n");
        while (end > start && isspace((unsigned char)end[-1])) {
            end--;
        }
        *end = '\0';
        FD_PUSH(arena, lines, start);
    }
    return lines;
}

/* Each node's folder has the copies that its own processes made. */
static char *read_copy(const fd_process *process, const char *hash) {
    fd_arena *arena = &process->run->arena;
    /* The hash comes from the trace, and must not name a file outside the run. */
    if (strlen(hash) != HASH_DIGITS || strspn(hash, "0123456789abcdef") != HASH_DIGITS) {
        return NULL;
    }
    const char *path =
        fd_format(arena, "%.*s" FD_SOURCE_FOLDER "/%s",
                  (int)(fd_base_name(process->path) - process->path), process->path, hash);
    size_t size = 0;
    char *text = fd_read_file(arena, path, FD_LONGEST_SOURCE, &size);
    return text && strtoull(hash, NULL, 16) == fd_hash_bytes(text, size) ? text : NULL;
}

static uint64_t load(const fd_process *process, const char *hash) {
    fd_run *run = process->run;
    fd_source_cache *cache = run->sources;
    const uint64_t number = fd_map_get(&cache->by_hash, fd_hash_string(hash));
    char *text = number ? NULL : read_copy(process, hash);
    if (!text) {
        return number ? number : NO_TEXT;
    }
    FD_PUSH(&run->arena, cache->texts, split_lines(&run->arena, text));
    fd_map_put(&run->arena, &cache->by_hash, fd_hash_string(hash), cache->texts.count);
    return cache->texts.count;
}

static const fd_strings *lines_of(const fd_process *process, const char *file) {
    fd_run *run = process->run;
    if (!run->sources) {
        run->sources = FD_NEW(&run->arena, fd_source_cache, 1);
        FD_PUSH(&run->arena, run->sources->texts, (fd_strings){0});
    }
    const uint64_t key = fd_mix(process->identity, fd_hash_string(file));
    uint64_t number = fd_map_get(&run->sources->by_file, key);
    if (!number) {
        const char *hash = fd_fact_at(&process->facts,
                                      fd_format(&run->arena, FD_SOURCE_KEY "%s", file), INT64_MAX);
        number = load(process, hash ? hash : "");
        fd_map_put(&run->arena, &run->sources->by_file, key, number);
    }
    return &run->sources->texts.items[number - 1];
}

size_t fd_source_length(const fd_process *process, const char *file) {
    return lines_of(process, file)->count;
}

const char *fd_source_text(const fd_process *process, const char *file, uint32_t line) {
    const fd_strings *lines = lines_of(process, file);
    if (line < 1 || line > lines->count) {
        return "";
    }
    /* Earlier releases stored files unmasked, and their lines must still equal those of later runs.
     */
    fd_run *run = process->run;
    const char **text = &lines->items[line - 1];
    if (!fd_map_put(&run->arena, &run->sources->masked_lines, fd_mix(0, (uintptr_t)text), 1)) {
        *text = fd_mask_source_file(&run->arena, *text);
    }
    return *text;
}

const char *fd_source_line(const fd_process *process, const char *file, uint32_t line) {
    const char *text = fd_source_text(process, file, line);
    return text + strspn(text, " \t");
}
