/* Reading a command's words. Each command has a table of the options that it accepts, and each row
 * says what the option takes and which field of fd_request receives it. */
#ifndef FD_CLI_OPTIONS_H
#define FD_CLI_OPTIONS_H

#include <stddef.h>

#include "cli/cli.h"
#include "firstdiff/outputs.h"

/* The steps s with first <= s < end. */
typedef struct fd_step_range {
    int64_t first;
    int64_t end;
    const char *text; /* NULL if the option was not given */
} fd_step_range;

typedef struct fd_optional_integer {
    bool is_given;
    int64_t value;
} fd_optional_integer;

typedef struct fd_tolerance_option {
    bool is_given;
    bool is_auto;
    double value;
} fd_tolerance_option;

/* One of --replicated, --sharded and --tied. */
typedef struct fd_rule_option {
    const char *name;
    const char *value;
} fd_rule_option;

/* In the order given, since the last pattern that matches a name counts. */
typedef FD_VECTOR(fd_rule_option) fd_rule_options;

/* An option that was not given is false, NULL or empty. */
struct fd_request {
    bool help;
    char **words; /* what is not an option; it ends with NULL */
    int word_count;

    /* Recording. */
    const char *output;
    const char *keep;
    const char *python;
    bool deterministic;
    bool gpu_tokens;
    fd_step_range steps;
    const char *level;
    const char *ranks;
    const char *last;
    fd_strings dump_patterns;
    const char *dump_limit;

    /* Analysis. */
    bool json;
    const char *against;
    bool bisect;
    bool boundaries;
    const char *map;
    fd_tolerance_option tolerance;
    fd_optional_integer offset;
    fd_strings ignore;
    fd_strings catalogues;
    fd_rule_options rules;
    const char *output_paths[FD_OUTPUT_EVIDENCE + 1]; /* by fd_output_kind */

    /* show */
    bool ops;
    bool all;
    bool environment;
    bool nan;
    bool spikes;
    fd_optional_integer rank;
    const char *module;
    const char *op;

    /* confirm */
    const char *finding;
    const char *replays;
    const char *commands[2];
    bool dry_run;
    bool force;

    /* audit */
    const char *sample;

    /* guard */
    const char *every;
    const char *on_drift;
    const char *timeout;
};

/* Each is followed by the type of the field that it fills. */
typedef enum fd_option_type {
    FD_TAKES_NOTHING,   /* bool */
    FD_TAKES_TEXT,      /* const char *; the last one given counts, and the command checks it */
    FD_TAKES_LIST,      /* fd_strings */
    FD_TAKES_RULE,      /* fd_rule_options */
    FD_TAKES_STEPS,     /* fd_step_range, from A:B */
    FD_TAKES_STEP,      /* the same, or from one number */
    FD_TAKES_TOLERANCE, /* fd_tolerance_option */
    FD_TAKES_OFFSET,    /* fd_optional_integer, with a sign */
    FD_TAKES_RANK       /* fd_optional_integer */
} fd_option_type;

/* A table ends with a row of zeros, and needs none for --help. */
struct fd_option {
    const char *name; /* without its dashes */
    fd_option_type type;
    size_t field;
    char letter; /* of its short form, or 0 */
};

#define FD_FIELD(field) offsetof(fd_request, field)
#define FD_OPTION(name, type, field) {name, type, FD_FIELD(field), 0}

/* Reads `cli->argv` by the table of `cli->command`. */
fd_status fd_parse_request(fd_cli *cli, fd_request *request, fd_error *error);
/* Reads the value of --`name`. Leaves `*number` alone if `text` is NULL. */
fd_status fd_option_number(const fd_cli *cli, const char *name, const char *text, int64_t least,
                           int64_t *number, fd_error *error);

/* `what` completes "diff takes ...". */
fd_status fd_expect_words(fd_cli *cli, const fd_request *request, int count, const char *what,
                          fd_error *error);

/* Fails with a message that also points to the help. */
fd_status fd_usage_error(const fd_cli *cli, fd_error *error, const char *format, ...) FD_PRINTF(3);
/* The word that `typed` is a misspelling of, or NULL. */
const char *fd_nearest_word(const char *typed, const fd_strings *words);

#endif
