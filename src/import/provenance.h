/* Whether, in quoted source, a value has just been through a collective. */
#ifndef FD_IMPORT_PROVENANCE_H
#define FD_IMPORT_PROVENANCE_H

#include "import/statements.h"

enum { FD_MOST_COLLECTIVES = 4 };

typedef struct fd_history {
    fd_provenance role;
    fd_word collectives[FD_MOST_COLLECTIVES]; /* the latest first */
    size_t collective_count;
} fd_history;

/* The history of what `op`, in the last statement of `code`, was given or made. */
fd_history fd_trace_value(const fd_code *code, const char *op, bool is_input);
/* Whether the last statement calls `op` as a function, of a module or by its bare name. */
bool fd_calls_function(const fd_code *code, const char *op);

#endif
