#ifndef FD_MODEL_OPTIONS_H
#define FD_MODEL_OPTIONS_H

#include "base/map.h"
#include "firstdiff/diff.h"
#include "trace/model.h"

typedef enum fd_rule_kind { FD_RULE_REPLICATED, FD_RULE_SHARDED, FD_RULE_TIED } fd_rule_kind;

/* What the user says about which ranks must agree on some parameters. */
typedef struct fd_rule {
    fd_rule_kind kind;
    fd_strings patterns;
    fd_map groups; /* by rank, from 1; empty if all ranks are one group */
} fd_rule;

struct fd_analysis;

struct fd_options {
    fd_arena arena;
    double tolerance;
    bool has_auto_tolerance;
    fd_strings mapped[2]; /* from --map: the n-th name of A is the n-th of B */
    bool has_offset;
    int64_t offset;
    fd_strings ignored;
    FD_VECTOR(fd_rule) rules;
    fd_strings catalogues;      /* files of known issues, beside the built-in ones */
    uint64_t most_searched_ops; /* for spikes, in each attempt; 0 for no limit */
    bool wants_boundaries;
    bool wants_excerpts;
    bool wants_page;
    bool wants_timeline;
    /* Set with those two. It belongs to src/report, which the driver may not include. */
    void (*collect_view)(struct fd_analysis *analysis);
    void (*progress)(void *context, uint64_t done, uint64_t total);
    void *progress_context;
};

/* The flag that gives such a rule, as "--tied". */
const char *fd_rule_flag(fd_rule_kind kind);
/* The defaults, for NULL. */
const fd_options *fd_options_or_defaults(const fd_options *options);
void fd_show_progress(const fd_options *options, uint64_t done, uint64_t total);

/* Whether a pattern matches the state's name, or a module that holds it. */
bool fd_ignores_state(const fd_options *options, const fd_site *mark);
/* Whether a pattern matches the op's name, a module that it is in, or a line of its stack. */
bool fd_ignores_op(const fd_options *options, const fd_site *site);

#endif
