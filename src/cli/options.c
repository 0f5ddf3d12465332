#include "cli/options.h"

#include <getopt.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/text.h"

enum {
    HELP = 'h',
    OUTPUT = 'o',
    KEEP = 256,
    PYTHON,
    DETERMINISTIC,
    STEPS,
    STEP,
    JSON,
    TOLERANCE,
    OFFSET,
    IGNORE,
    OPS,
    ALL,
    ENVIRONMENT,
    FIRST_NAN,
    RANK,
    MODULE,
    OP,
    FIRST_OWN
};

static const struct option known_options[] = {
    {"help", no_argument, NULL, HELP},
    {"output", required_argument, NULL, OUTPUT},
    {"keep", required_argument, NULL, KEEP},
    {"python", required_argument, NULL, PYTHON},
    {"deterministic", no_argument, NULL, DETERMINISTIC},
    {"steps", required_argument, NULL, STEPS},
    {"step", required_argument, NULL, STEP},
    {"json", no_argument, NULL, JSON},
    {"tolerance", required_argument, NULL, TOLERANCE},
    {"offset", required_argument, NULL, OFFSET},
    {"ignore", required_argument, NULL, IGNORE},
    {"ops", no_argument, NULL, OPS},
    {"all", no_argument, NULL, ALL},
    {"environment", no_argument, NULL, ENVIRONMENT},
    {"nan", no_argument, NULL, FIRST_NAN},
    {"rank", required_argument, NULL, RANK},
    {"module", required_argument, NULL, MODULE},
    {"op", required_argument, NULL, OP},
};

/* Beyond any real run, and small enough that sums of steps and offsets cannot overflow. */
static const int64_t largest_number = INT64_C(1) << 53;

fd_status fd_misuse(const fd_cli *cli, fd_error *error, const char *format, ...) {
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

static fd_status read_steps(const fd_cli *cli, int option, const char *text, fd_step_range *range,
                            fd_error *error) {
    const char *name = option == STEP ? "--step" : "--steps";
    int64_t only = 0;
    if (option == STEP && read_number(text, &only)) {
        *range = (fd_step_range){only, only + 1, text};
    } else if (!read_range(text, range)) {
        return fd_misuse(cli, error,
                         "%s takes A:B for the steps from A up to but not including B, such as "
                         "100:105, :5 or 100:; got '%s'",
                         name, text);
    } else if (range->first >= range->end) {
        return fd_misuse(cli, error, "%s %s holds no step: B must be greater than A", name, text);
    }
    return FD_OK;
}

static bool read_tolerance(const char *text, double *tolerance) {
    char *end = NULL;
    *tolerance = strtod(text, &end);
    return end != text && !*end && isfinite(*tolerance) && *tolerance >= 0;
}

static fd_status apply_value(fd_cli *cli, int option, const char *value, fd_request *request,
                             fd_error *error) {
    const char *wanted = NULL;
    switch (option) {
    case OUTPUT:
        request->output = value;
        break;
    case KEEP:
        request->keep = value;
        break;
    case PYTHON:
        request->python = value;
        break;
    case MODULE:
        request->module = value;
        break;
    case OP:
        request->op = value;
        break;
    case IGNORE:
        FD_PUSH(&cli->arena, request->ignore, value);
        break;
    case TOLERANCE:
        request->has_tolerance = read_tolerance(value, &request->tolerance);
        wanted = request->has_tolerance ? NULL : "--tolerance takes a relative error, such as 1e-4";
        break;
    case OFFSET:
        request->has_offset = read_signed(value, &request->offset);
        wanted = request->has_offset ? NULL : "--offset takes a whole number of steps";
        break;
    case RANK:
        request->has_rank = read_number(value, &request->rank);
        wanted = request->has_rank ? NULL : "--rank takes one rank's number, from 0";
        break;
    default:
        return read_steps(cli, option, value, &request->steps, error);
    }
    return wanted ? fd_misuse(cli, error, "%s; got '%s'", wanted, value) : FD_OK;
}

static void apply_flag(int option, fd_request *request) {
    request->answered |= option == HELP;
    request->deterministic |= option == DETERMINISTIC;
    request->json |= option == JSON;
    request->ops |= option == OPS;
    request->all |= option == ALL;
    request->environment |= option == ENVIRONMENT;
    request->nan |= option == FIRST_NAN;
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
        return fd_misuse(cli, error, "--%s %s", known->name,
                         known->has_arg ? "needs a value" : "takes no value");
    }
    if (optopt) {
        return fd_misuse(cli, error, "%s has no option -%c", cli->command->name, optopt);
    }
    const char *word = cli->argv[optind - 1];
    const char *typed = fd_copy_string(&cli->arena, word, strcspn(word, "="));
    fd_strings names = {0};
    for (; options->name; options++) {
        FD_PUSH(&cli->arena, names, options->name);
    }
    const char *likely = fd_nearest_word(typed + strspn(typed, "-"), &names);
    return fd_misuse(cli, error, "%s has no option %s%s", cli->command->name, typed,
                     likely ? fd_format(&cli->arena, "; did you mean --%s?", likely) : "");
}

static struct option option_named(fd_cli *cli, const char *word, size_t length, int own_code) {
    const bool takes_value = word[length - 1] == '=';
    const char *name = fd_copy_string(&cli->arena, word, length - takes_value);
    for (size_t i = 0; i < FD_COUNT(known_options); i++) {
        if (fd_equal(known_options[i].name, name)) {
            return known_options[i];
        }
    }
    return (struct option){name, takes_value ? required_argument : no_argument, NULL, own_code};
}

static const struct option *list_options(fd_cli *cli, const char *accepted) {
    FD_VECTOR(struct option) options = {0};
    FD_PUSH(&cli->arena, options, known_options[0]);
    for (const char *word = accepted; *(word += strspn(word, " ")); word += strcspn(word, " ")) {
        const struct option option =
            option_named(cli, word, strcspn(word, " "), FIRST_OWN + (int)options.count);
        FD_PUSH(&cli->arena, options, option);
    }
    FD_PUSH(&cli->arena, options, (struct option){0});
    return options.items;
}

fd_status fd_parse_request(fd_cli *cli, const char *accepted, fd_syntax syntax, fd_request *request,
                           fd_error *error) {
    const struct option *options = list_options(cli, accepted);
    const char *letters = fd_format(&cli->arena, "%sh%s", syntax == FD_THEN_COMMAND ? "+" : "",
                                    find_option(options, OUTPUT) ? "o:" : "");
    *request = (fd_request){.steps.end = INT64_MAX};
    opterr = 0;
    for (int code = 0; (code = getopt_long(cli->argc, cli->argv, letters, options, NULL)) != -1;) {
        const struct option *option = find_option(options, code);
        if (!option) {
            return reject(cli, options, error);
        }
        if (option->has_arg && (!*optarg || fd_equal(optarg, "--"))) {
            return fd_misuse(cli, error, "--%s needs a value", option->name);
        }
        if (code >= FIRST_OWN) {
            FD_PUSH(&cli->arena, request->own,
                    (fd_given){option->name, option->has_arg ? optarg : ""});
        } else if (!option->has_arg) {
            apply_flag(code, request);
        } else {
            FD_TRY(apply_value(cli, code, optarg, request, error));
        }
    }
    request->words = cli->argv + optind;
    request->word_count = cli->argc - optind;
    if (request->answered) {
        fputs(cli->command->help, stdout);
    } else if (syntax == FD_THEN_COMMAND && request->word_count == 0) {
        return fd_misuse(cli, error, "%s needs a command to run, after --", cli->command->name);
    }
    return FD_OK;
}

const char *fd_own_option(const fd_request *request, const char *name) {
    for (size_t i = request->own.count; i-- > 0;) {
        if (fd_equal(request->own.items[i].name, name)) {
            return request->own.items[i].value;
        }
    }
    return NULL;
}

fd_strings fd_own_values(fd_cli *cli, const fd_request *request, const char *name) {
    fd_strings values = {0};
    for (size_t i = 0; i < request->own.count; i++) {
        if (fd_equal(request->own.items[i].name, name)) {
            FD_PUSH(&cli->arena, values, request->own.items[i].value);
        }
    }
    return values;
}

fd_status fd_own_number(const fd_cli *cli, const fd_request *request, const char *name,
                        int64_t least, int64_t *number, fd_error *error) {
    const char *text = fd_own_option(request, name);
    if (text && !(read_number(text, number) && *number >= least)) {
        return fd_misuse(cli, error, "--%s takes a whole number from %" PRId64 "; got '%s'", name,
                         least, text);
    }
    return FD_OK;
}

fd_status fd_expect_words(fd_cli *cli, const fd_request *request, int count, const char *what,
                          fd_error *error) {
    if (request->word_count > count) {
        return fd_misuse(cli, error, "%s takes %s; '%s' is one too many", cli->command->name, what,
                         request->words[count]);
    }
    if (request->word_count < count) {
        return fd_misuse(cli, error, "%s takes %s", cli->command->name, what);
    }
    return FD_OK;
}
