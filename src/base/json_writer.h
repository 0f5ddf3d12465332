/* Streams one JSON document, which is valid UTF-8 whatever bytes it is given. It allocates nothing.
 * `key` is NULL for the document itself and inside an array. Check the stream for errors. */
#ifndef FD_BASE_JSON_WRITER_H
#define FD_BASE_JSON_WRITER_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#include "base/arena.h"

enum { FD_JSON_MAX_DEPTH = 16 };

typedef enum fd_json_shape { FD_JSON_LINES, FD_JSON_ONE_LINE } fd_json_shape;

/* Start one as `fd_json json = {.out = file}`. */
typedef struct fd_json {
    FILE *out;
    int depth;
    struct fd_json_level {
        char closer;
        bool one_line;
        bool has_members;
    } levels[FD_JSON_MAX_DEPTH + 1];
} fd_json;

/* The caller keeps within FD_JSON_MAX_DEPTH: nesting comes from the code, never from data. */
void fd_json_object(fd_json *json, const char *key, fd_json_shape shape);
void fd_json_array(fd_json *json, const char *key, fd_json_shape shape);
void fd_json_close(fd_json *json);
/* Closes all that is open, so that even a document cut short by an error can be parsed. */
void fd_json_finish(fd_json *json);

/* NULL becomes null, and a byte that is not UTF-8 becomes U+FFFD. */
void fd_json_string(fd_json *json, const char *key, const char *value);
void fd_json_strings(fd_json *json, const char *key, const fd_strings *values, fd_json_shape shape);
void fd_json_integer(fd_json *json, const char *key, int64_t value);
void fd_json_count(fd_json *json, const char *key, uint64_t value);
/* NaN and the infinities become null. */
void fd_json_real(fd_json *json, const char *key, double value);
void fd_json_flag(fd_json *json, const char *key, bool value);
void fd_json_null(fd_json *json, const char *key);

#endif
