#include "cli/options.h"

#include <getopt.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/assert.h"
#include "base/text.h"

/* getopt names an option by its letter, or else by its row in the table plus this. */
enum { FIRST_ROW_CODE = 256 };

static const fd_option help_option = {"help", FD_TAKES_NOTHING, FD_FIELD(help), 'h'};

/* Beyond any real run, and small enough that sums of steps and offsets cannot overflow. */
static const int64_t largest_number = INT64_C(1) << 53;

fd_status fd_usage_error(const fd_cli *cli, fd_error *error, const char *format, ...) {
    char complaint[768];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(complaint, sizeof complaint, format, arguments);
    va_end(arguments);
    return FD_FAIL(error, FD_INVALID, "%s\nSee `firstdiff %s%s--help`.", complaint,
                   cli->command ? cli->command->name : "", cli->command ? " " : "");
}

static bool within_edits(const char *a, const char *b, int edits) { // NOLINT(misc-no-recursion)
    while (*a && *a == *b) {
        a++;
        b++;
    }
    if (edits == 0 || (!*a && !*b)) {
        return *a == *b;
    }
    return (*a && within_edits(a + 1, b, edits - 1)) || (*b && within_edits(a, b + 1, edits - 1)) ||
           (*a && *b && within_edits(a + 1, b + 1, edits - 1));
}

const char *fd_nearest_word(const char *typed, const fd_strings *words) {
    for (int edits = 1; edits <= 2 && (size_t)edits + 1 < strlen(typed); edits++) {
        for (size_t i = 0; i < words->count; i++) {
            if (within_edits(typed, words->items[i], edits)) {
                return words->items[i];
            }
        }
    }
    return NULL;
}

/* Reads the digits at `*text` and moves past them. False if there are none, or too many. */
static bool take_number(const char **text, int64_t *number) {
    if (**text < '0' || **text > '9') {
        return false;
    }
    char *end = NULL;
    const long long value = strtoll(*text, &end, 10);
    if (value >= largest_number) {
        return false;
    }
    *number = value;
    *text = end;
    return true;
}

static bool read_number(const char *text, int64_t *number) {
    return take_number(&text, number) && !*text;
}

static bool read_signed(const char *text, int64_t *number) {
    const bool valid = read_number(text + (*text == '-' || *text == '+'), number);
    *number = *text == '-' ? -*number : *number;
    return valid;
}

static bool read_range(const char *text, fd_step_range *range) {
    *range = (fd_step_range){.end = INT64_MAX, .text = text};
    if (*text != ':' && (!take_number(&text, &range->first) || *text != ':')) {
        return false;
    }
    return !text[1] || read_number(text + 1, &range->end);
}

static fd_status read_steps(const fd_cli *cli, const fd_option *option, const char *text,
                            fd_step_range *range, fd_error *error) {
    const char *name = option->name;
    int64_t only = 0;
    if (option->type == FD_TAKES_STEP && read_number(text, &only)) {
        *range = (fd_step_range){only, only + 1, text};
    } else if (!read_range(text, range)) {
        return fd_usage_error(
            cli, error,
            "--%s takes A:B for the steps from A up to but not including B, such as "
            "100:105, :5 or 100:; got '%s'",
            name, text);
    } else if (range->first >= range->end) {
        return fd_usage_error(cli, error, "--%s %s holds no step: B must be greater than A", name,
                              text);
    }
    return FD_OK;
}

static bool read_tolerance(const char *text, double *tolerance) {
    char *end = NULL;
    *tolerance = strtod(text, &end);
    return end != text && !*end && isfinite(*tolerance) && *tolerance >= 0;
}

static fd_status store(fd_cli *cli, const fd_option *option, const char *value, fd_request *request,
                       fd_error *error) {
    FD_ASSERT(option->field < sizeof *request);
    void *field = (char *)request + option->field;
    const char *wanted = NULL;
    switch (option->type) {
    case FD_TAKES_NOTHING:
        *(bool *)field = true;
        break;
    case FD_TAKES_TEXT:
        *(const char **)field = value;
        break;
    case FD_TAKES_LIST:
        FD_PUSH(&cli->arena, *(fd_strings *)field, value);
        break;
    case FD_TAKES_RULE:
        FD_PUSH(&cli->arena, *(fd_rule_options *)field, (fd_rule_option){option->name, value});
        break;
    case FD_TAKES_STEPS:
    case FD_TAKES_STEP:
        return read_steps(cli, option, value, field, error);
    case FD_TAKES_TOLERANCE: {
        fd_tolerance_option *tolerance = field;
        tolerance->is_auto = fd_equal(value, "auto");
        tolerance->is_given = tolerance->is_auto || read_tolerance(value, &tolerance->value);
        wanted = tolerance->is_given ? NULL : "auto, or a relative error such as 1e-4";
        break;
    }
    case FD_TAKES_OFFSET: {
        fd_optional_integer *integer = field;
        integer->is_given = read_signed(value, &integer->value);
        wanted = integer->is_given ? NULL : "a whole number of steps";
        break;
    }
    case FD_TAKES_RANK: {
        fd_optional_integer *integer = field;
        integer->is_given = read_number(value, &integer->value);
        wanted = integer->is_given ? NULL : "one rank's number, from 0";
        break;
    }
    }
    return wanted
               ? fd_usage_error(cli, error, "--%s takes %s; got '%s'", option->name, wanted, value)
               : FD_OK;
}

static const struct option *find_option(const struct option *options, int code) {
    while (options->name && options->val != code) {
        options++;
    }
    return options->name ? options : NULL;
}

/* getopt sets optopt for a short option, and for a long one that it knows. */
static fd_status reject(fd_cli *cli, const struct option *options, fd_error *error) {
    const struct option *known = find_option(options, optopt);
    if (known) {
        return fd_usage_error(cli, error, "--%s %s", known->name,
                              known->has_arg ? "needs a value" : "takes no value");
    }
    if (optopt) {
        return fd_usage_error(cli, error, "%s has no option -%c", cli->command->name, optopt);
    }
    const char *word = cli->argv[optind - 1];
    const char *typed = fd_copy_string(&cli->arena, word, strcspn(word, "="));
    fd_strings names = {0};
    for (; options->name; options++) {
        FD_PUSH(&cli->arena, names, options->name);
    }
    const char *likely = fd_nearest_word(typed + strspn(typed, "-"), &names);
    return fd_usage_error(cli, error, "%s has no option %s%s", cli->command->name, typed,
                          likely ? fd_format(&cli->arena, "; did you mean --%s?", likely) : "");
}

/* Row 0 is --help, and the command's own follow. */
static const fd_option *row_at(const fd_command *command, size_t row) {
    return row ? &command->options[row - 1] : &help_option;
}

/* Puts the command's table in getopt's form, row for row. */
static const struct option *getopt_table(fd_cli *cli, fd_text *letters) {
    FD_VECTOR(struct option) options = {0};
    for (const fd_option *row = NULL; (row = row_at(cli->command, options.count))->name;) {
        const bool takes_value = row->type != FD_TAKES_NOTHING;
        const struct option option = {
            row->name, takes_value ? required_argument : no_argument, NULL,
            row->letter ? row->letter : FIRST_ROW_CODE + (int)options.count};
        FD_PUSH(&cli->arena, options, option);
        if (row->letter) {
            fd_append(letters, "%c%s", row->letter, takes_value ? ":" : "");
        }
    }
    FD_PUSH(&cli->arena, options, (struct option){0});
    return options.items;
}

fd_status fd_parse_request(fd_cli *cli, fd_request *request, fd_error *error) {
    const fd_command *command = cli->command;
    fd_text short_options = {.arena = &cli->arena};
    fd_append(&short_options, "%s", command->takes_command ? "+" : "");
    const struct option *options = getopt_table(cli, &short_options);
    const char *letters = fd_text_string(&short_options);
    *request = (fd_request){.steps.end = INT64_MAX};
    opterr = 0;
    for (int code = 0; (code = getopt_long(cli->argc, cli->argv, letters, options, NULL)) != -1;) {
        const struct option *option = find_option(options, code);
        if (!option) {
            return reject(cli, options, error);
        }
        if (option->has_arg && (!*optarg || fd_equal(optarg, "--"))) {
            return fd_usage_error(cli, error, "--%s needs a value", option->name);
        }
        FD_TRY(store(cli, row_at(command, (size_t)(option - options)), optarg, request, error));
    }
    request->words = cli->argv + optind;
    request->word_count = cli->argc - optind;
    if (!request->help && command->takes_command && request->word_count == 0) {
        return fd_usage_error(cli, error, "%s needs a command to run, after --", command->name);
    }
    return FD_OK;
}

fd_status fd_option_number(const fd_cli *cli, const char *name, const char *text, int64_t least,
                           int64_t *number, fd_error *error) {
    if (text && !(read_number(text, number) && *number >= least)) {
        return fd_usage_error(cli, error, "--%s takes a whole number from %" PRId64 "; got '%s'",
                              name, least, text);
    }
    return FD_OK;
}

fd_status fd_expect_words(fd_cli *cli, const fd_request *request, int count, const char *what,
                          fd_error *error) {
    if (request->word_count > count) {
        return fd_usage_error(cli, error, "%s takes %s; '%s' is one too many", cli->command->name,
                              what, request->words[count]);
    }
    if (request->word_count < count) {
        return fd_usage_error(cli, error, "%s takes %s", cli->command->name, what);
    }
    return FD_OK;
}
