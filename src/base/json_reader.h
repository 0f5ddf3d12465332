/* Reads JSON as Python's json module does, bare NaN and Infinity included, from a stream of any
 * length. The caller walks the outer levels, and reads or skips each value that it meets there:
 *
 *     fd_json_reader reader = {.input = &input, .scratch.arena = &arena};
 *     FD_TRY(fd_json_enter(&reader, FD_JSON_ARRAY, error));
 *     for (bool more; (status = fd_json_next(&reader, &more, error)) == FD_OK && more;)
 *         FD_TRY(fd_json_read(&reader, &item_arena, &item, error));
 *
 * A message gives the input's name, the line and column, and what was expected there. */
#ifndef FD_BASE_JSON_READER_H
#define FD_BASE_JSON_READER_H

#include "base/input_stream.h"
#include "base/text.h"

enum {
    FD_JSON_DEEPEST = 100,
    FD_JSON_LARGEST_VALUE = 64 << 20 /* the memory of one fd_json_read; skipping has no limit */
};

typedef enum fd_json_type {
    FD_JSON_NULL,
    FD_JSON_FLAG,
    FD_JSON_NUMBER,
    FD_JSON_STRING,
    FD_JSON_ARRAY,
    FD_JSON_OBJECT
} fd_json_type;

typedef struct fd_json_node {
    fd_json_type type;
    bool is_integer;                 /* a whole number that `integer` holds: 3 and 3.0 both are */
    const char *key;                 /* "" outside an object */
    const struct fd_json_node *next; /* in its array or object */
    union {
        struct {
            double number;
            int64_t integer; /* and a flag */
        };
        const char *text; /* NUL and lone surrogates have become U+FFFD */
        struct {
            const struct fd_json_node *first;
            size_t count;
        };
    };
    uint32_t line; /* where it starts */
    uint32_t column;
} fd_json_node;

typedef struct fd_json_reader {
    fd_input_stream *input;
    fd_text scratch;
    bool joins_lines; /* a line break inside a string is a space: an editor has wrapped the text */
    int depth;
    bool has_members; /* the innermost open array or object */
    bool in_object[FD_JSON_DEEPEST + 1];
} fd_json_reader;

/* The type of the value that comes next, which stays unread. */
fd_status fd_json_peek(fd_json_reader *reader, fd_json_type *type, fd_error *error);
/* Opens the array or object that must come next. */
fd_status fd_json_enter(fd_json_reader *reader, fd_json_type type, fd_error *error);
/* Moves to the next member, or else closes the array or object and clears `*more`. */
fd_status fd_json_next(fd_json_reader *reader, bool *more, fd_error *error);
/* The key that fd_json_next has just passed. It lasts until the next call on the reader. */
const char *fd_json_key(const fd_json_reader *reader);
/* Reads the next value whole, into `arena`. */
fd_status fd_json_read(fd_json_reader *reader, fd_arena *arena, const fd_json_node **out,
                       fd_error *error);
fd_status fd_json_skip(fd_json_reader *reader, fd_error *error);
/* Fails if anything but white space is left. */
fd_status fd_json_end(fd_json_reader *reader, fd_error *error);

/* These take NULL, and a node of another type, as absent. Of repeated keys the last counts. */
const fd_json_node *fd_json_member(const fd_json_node *object, const char *key);
const fd_json_node *fd_json_first(const fd_json_node *array_or_object);
const char *fd_json_text_at(const fd_json_node *object, const char *key, const char *absent);
int64_t fd_json_integer_at(const fd_json_node *object, const char *key, int64_t absent);
double fd_json_number_at(const fd_json_node *object, const char *key, double absent);
bool fd_json_flag_at(const fd_json_node *object, const char *key);

// NOLINTBEGIN(bugprone-macro-parentheses): `item` is a name that it declares
#define FD_JSON_EACH(item, parent) \
    for (const fd_json_node *item = fd_json_first(parent); (item); (item) = (item)->next)
// NOLINTEND(bugprone-macro-parentheses)

/* For good JSON that holds the wrong thing: "NAME: line 3, column 7: ...". Returns FD_DAMAGED. */
fd_status fd_json_reject(const char *name, const fd_json_node *node, fd_error *error,
                         const char *format, ...) FD_PRINTF(4);

#endif
