/* Reading a command's words. All options land in one struct; each command says which it takes. */
#ifndef FD_CLI_OPTIONS_H
#define FD_CLI_OPTIONS_H

#include "cli/cli.h"

/* The steps s with first <= s < end. */
typedef struct fd_step_range {
    int64_t first;
    int64_t end;
    const char *text; /* NULL if the option was not given */
} fd_step_range;

typedef struct fd_given {
    const char *name;
    const char *value; /* "" for a flag */
} fd_given;

/* An option that was not given is false or NULL. */
typedef struct fd_request {
    bool answered; /* --help was printed, and there is nothing more to do */
    char **words;  /* what is not an option; it ends with NULL */
    int word_count;

    const char *output;
    const char *keep;
    const char *python;
    bool deterministic;
    fd_step_range steps;

    bool json;
    bool has_tolerance;
    double tolerance;
    bool has_offset;
    int64_t offset;
    fd_strings ignore;

    bool ops;
    bool all;
    bool environment;
    bool nan;
    bool has_rank;
    int64_t rank;
    const char *module;
    const char *op;

    FD_VECTOR(fd_given) own; /* read them with fd_own_option */
} fd_request;

/* With FD_THEN_COMMAND the first plain word ends our options, since the rest are the job's. */
typedef enum fd_syntax { FD_OPTIONS_ANYWHERE, FD_THEN_COMMAND } fd_syntax;

/* `accepted` holds long names without their dashes, separated by spaces. A name that fd_request
 * has no field for is the command's own: a flag, or with "=" after it an option with a value. */
fd_status fd_parse_request(fd_cli *cli, const char *accepted, fd_syntax syntax, fd_request *request,
                           fd_error *error);
/* The last value of one of the command's own options: "" for a flag, NULL if it was not given. */
const char *fd_own_option(const fd_request *request, const char *name);
fd_strings fd_own_values(fd_cli *cli, const fd_request *request, const char *name);
/* Leaves `*number` alone if the option was not given. */
fd_status fd_own_number(const fd_cli *cli, const fd_request *request, const char *name,
                        int64_t least, int64_t *number, fd_error *error);

/* `what` completes "diff takes ...". */
fd_status fd_expect_words(fd_cli *cli, const fd_request *request, int count, const char *what,
                          fd_error *error);

/* Fails with a message that also points to the help. */
fd_status fd_misuse(const fd_cli *cli, fd_error *error, const char *format, ...) FD_PRINTF(3);
/* The word that `typed` is a slip for, or NULL. */
const char *fd_nearest_word(const char *typed, const fd_strings *words);

#endif
