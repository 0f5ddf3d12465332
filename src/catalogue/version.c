/* A version becomes an array of numbers that compare in order: the epoch, the release, the stage
 * and its number, the post-release and the development release. An absent part gets the number that
 * sorts it as PEP 440 does, so 1.0.dev1 < 1.0rc1 < 1.0 < 1.0.post1. */
#include <ctype.h>
#include <strings.h>

#include "base/text.h"
#include "catalogue/version.h"

enum { EPOCH, RELEASE, STAGE = RELEASE + FD_RELEASE_PARTS, STAGE_NUMBER, POST, DEV };
enum { DEV_STAGE, ALPHA, BETA, CANDIDATE, FINAL };
enum { MOST_DIGITS = 18 };

/* A longer spelling comes before one that it starts with. */
typedef struct spelling {
    const char *word;
    int stage;
} spelling;

static const char *skip_spaces(const char *at) { return at + strspn(at, " \t"); }

static const char *skip_separator(const char *at) { return at + (*at && strchr("._-", *at)); }

static bool is_digit(char character) { return character >= '0' && character <= '9'; }

static bool take_number(const char **at, int64_t *number) {
    const size_t digits = strspn(*at, "0123456789");
    if (digits == 0 || digits > MOST_DIGITS) {
        return false;
    }
    for (*number = 0; is_digit(**at); ++*at) {
        *number = *number * 10 + (**at - '0');
    }
    return true;
}

/* A word and its number, as in ".post1", "rc" or "-dev-2". */
static bool take_suffix(const char **at, const char *word, int64_t *number) {
    const char *start = skip_separator(*at);
    if (strncasecmp(start, word, strlen(word)) != 0) {
        return false;
    }
    *at = skip_separator(start + strlen(word));
    if (!take_number(at, number)) {
        *at = start + strlen(word);
        *number = 0;
    }
    return true;
}

static bool take_release(const char **at, fd_version *version) {
    int64_t *release = &version->fields[RELEASE];
    *at += tolower((unsigned char)**at) == 'v';
    if (!take_number(at, release)) {
        return false;
    }
    if (**at == '!') {
        version->fields[EPOCH] = *release;
        ++*at;
        if (!take_number(at, release)) {
            return false;
        }
    }
    for (version->parts = 1; **at == '.' && is_digit((*at)[1]); version->parts++) {
        ++*at;
        if (version->parts == FD_RELEASE_PARTS || !take_number(at, &release[version->parts])) {
            return false;
        }
    }
    return true;
}

static void take_suffixes(const char **at, int64_t *fields) {
    static const spelling stages[] = {{"alpha", ALPHA},  {"a", ALPHA},           {"beta", BETA},
                                      {"b", BETA},       {"preview", CANDIDATE}, {"pre", CANDIDATE},
                                      {"rc", CANDIDATE}, {"c", CANDIDATE}};
    fields[STAGE] = FINAL;
    for (size_t i = 0; i < FD_COUNT(stages) && fields[STAGE] == FINAL; i++) {
        if (take_suffix(at, stages[i].word, &fields[STAGE_NUMBER])) {
            fields[STAGE] = stages[i].stage;
        }
    }
    fields[POST] = -1;
    const bool is_bare_post = **at == '-' && is_digit((*at)[1]);
    const char *const posts[] = {is_bare_post ? "" : "post", "rev", "r"};
    for (size_t i = 0; i < FD_COUNT(posts) && fields[POST] < 0; i++) {
        take_suffix(at, posts[i], &fields[POST]);
    }
    fields[DEV] = INT64_MAX;
    if (take_suffix(at, "dev", &fields[DEV]) && fields[STAGE] == FINAL && fields[POST] < 0) {
        fields[STAGE] = DEV_STAGE;
    }
}

static bool take_version(const char **at, fd_version *version) {
    *version = (fd_version){0};
    *at = skip_spaces(*at);
    if (!take_release(at, version)) {
        return false;
    }
    take_suffixes(at, version->fields);
    return true;
}

bool fd_parse_version(const char *text, fd_version *version) {
    if (!take_version(&text, version)) {
        return false;
    }
    if (*text == '+' && isalnum((unsigned char)text[1])) {
        do {
            text++;
        } while (isalnum((unsigned char)*skip_separator(text)));
    }
    return !*skip_spaces(text);
}

static int compare_fields(const fd_version *a, const fd_version *b, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (a->fields[i] != b->fields[i]) {
            return a->fields[i] < b->fields[i] ? -1 : 1;
        }
    }
    return 0;
}

static int compare_versions(const fd_version *a, const fd_version *b) {
    return compare_fields(a, b, FD_VERSION_FIELDS);
}

/* False if it is malformed. */
static bool take_comparison(const char **at, const fd_version *version, bool *holds) {
    char sign[3] = "";
    *at = skip_spaces(*at);
    const size_t length = strspn(*at, "<>=!~");
    memcpy(sign, *at, length < sizeof sign ? length : 0);
    *at += length;
    fd_version bound;
    if (!fd_is_one_of(sign, "< <= > >= == != ~=") || !take_version(at, &bound)) {
        return false;
    }
    int order = compare_versions(version, &bound);
    if (fd_is_one_of(sign, "== !=") && fd_starts_with(*at, ".*")) {
        order = compare_fields(version, &bound, RELEASE + bound.parts);
        *at += 2;
    }
    if (*sign == '~') {
        *holds = order >= 0 && compare_fields(version, &bound, RELEASE + bound.parts - 1) == 0;
        return bound.parts > 1;
    }
    if (*sign == '!') {
        *holds = order != 0;
    } else {
        *holds = strchr(sign, order == 0 ? '=' : order < 0 ? '<' : '>') != NULL;
    }
    return true;
}

/* False if it is malformed. */
static bool test_range(const char *at, const fd_version *version, bool *all_hold) {
    for (*all_hold = true;; at++) {
        bool holds = false;
        if (!take_comparison(&at, version, &holds)) {
            return false;
        }
        *all_hold &= holds;
        at = skip_spaces(at);
        if (*at != ',') {
            return !*at;
        }
    }
}

bool fd_is_range(const char *range) {
    bool holds = false;
    return test_range(range, &(fd_version){0}, &holds);
}

bool fd_range_holds(const char *range, const fd_version *version) {
    bool holds = false;
    return test_range(range, version, &holds) && holds;
}
