#include "base/text.h"
#include "catalogue/catalogue.h"
#include "catalogue/known_issue.h"
#include "catalogue/version.h"
#include "support/check.h"

#define WORDS "summary = s\ntest = t\n"

static fd_arena arena;

static bool holds(const char *range, const char *text) {
    fd_version version;
    CHECK(fd_parse_version(text, &version) && fd_is_range(range));
    return fd_range_holds(range, &version);
}

static void ranges_go_by_order(void) {
    CHECK(holds(">=0.8, <0.14.3", "0.14.2+cu118") && holds("<0.14.3", "0.14.3rc1"));
    CHECK(!holds("<0.14.3", "0.14.3+5d3b") && !holds("<0.14.3", "0.14.10"));
    CHECK(holds("==2.1.*", "2.1.2") && !holds("==2.1.*", "2.10") && holds("!=2.1.*", "2.2"));
    CHECK(holds("~=1.4.2", "1.4.9") && !holds("~=1.4.2", "1.5") && !holds("~=1.4.2", "1.4.1"));
    const char *const ranges[] = {"", "1.2", "=1", ">=1,", "<1 >0", "<1.*", "~=1", "<<<<1"};
    for (size_t i = 0; i < FD_COUNT(ranges); i++) {
        CHECK(!fd_is_range(ranges[i]));
    }
    const char *const versions[] = {"",   "unknown",           "2 x GB200",           "1.",
                                    "1+", "1.2.3.4.5.6.7.8.9", "99999999999999999999"};
    for (size_t i = 0; i < FD_COUNT(versions); i++) {
        CHECK(!fd_parse_version(versions[i], &(fd_version){0}));
    }
}

static void slips_are_refused_with_their_line(void) {
    static const char *const slips[][2] = {
        {"op = mm\n", "f:1: expected an entry's name"},
        {"[a]\r\rop mm\r", "f:3: expected 'key = value'"},
        {"[a]\nop = mm #1 suspect\n", "f:2: 'mm #1 suspect' would never match"},
        {"[a\n", "f:1: expected a name in brackets"},
        {"[a]\nop mm\n", "f:2: expected 'key = value'"},
        {"[a]\n\nop =\n", "f:3: 'op' has no value"},
        {"[a]\nop = mm |\n", "f:2: a choice"},
        {"[a]\ncause = racy\n", "f:2: 'racy' is not a cause"},
        {"[a]\nsetting = fast\n", "f:2: the setting 'fast' has no value"},
        {"[a]\nversions = 1.2\n", "f:2: '1.2' is no range"},
        {"[a]\ntest = x\n  y\ntest = z\n", "f:4: this entry has 'test' already"},
        {"[a]\nop = mm\ntest = t\n", "f:1: [a] needs a summary"},
        {"# x\n[a]\n" WORDS "unless op = mm\n", "f:2: [a] needs a condition"},
        {"[a]\n" WORDS "op = mm\nversions = <2\n", "f:1: [a] needs the package"},
        {"[a]\n" WORDS "op = mm\n[a]\n", "f:5: [a] is on line 1 too"},
        {"", "f: this catalogue has no entry"},
        {"# [a]\n\n", "f: this catalogue has no entry"}};
    for (size_t i = 0; i < FD_COUNT(slips); i++) {
        fd_error error;
        CHECK(fd_parse_catalogue(&arena, "f", slips[i][0], &(fd_catalogue){0}, &error) != FD_OK);
        CHECK(fd_starts_with(error.message, slips[i][1]));
    }
}

static void an_earlier_file_replaces_an_entry_of_the_same_name(void) {
    fd_catalogue catalogue = {0};
    CHECK(fd_parse_catalogue(&arena, "f", "\xef\xbb\xbf[a]\r\nsummary=new\r\ntest=t\r\nop=mm",
                             &catalogue, NULL) == FD_OK);
    CHECK(fd_parse_catalogue(&arena, "g", "[a]\n" WORDS "op=mm", &catalogue, NULL) == FD_OK);
    CHECK(catalogue.count == 1 && fd_equal(catalogue.items[0].fields[FD_ENTRY_SUMMARY], "new"));
}

static void line_ends_and_comments_change_nothing(void) {
    static const char *const lines[] = {"# Ours.",
                                        "[a]  # since May",
                                        "op =\xc2\xa0mm # the only one",
                                        "  | bmm\t#too",
                                        "cause = race ; we think",
                                        "; Words.",
                                        "summary = See issue #12; it is open.  # or closed?",
                                        "test = t",
                                        "url = https://example.org/1#top"};
    static const char *const ends[] = {"\n", "\r\n", "\r"};
    for (size_t i = 0; i < FD_COUNT(ends); i++) {
        fd_text text = {.arena = &arena};
        for (size_t k = 0; k < FD_COUNT(lines); k++) {
            fd_append(&text, "%s%s", lines[k], ends[i]);
        }
        fd_catalogue catalogue = {0};
        CHECK(fd_parse_catalogue(&arena, "f", fd_text_string(&text), &catalogue, NULL) == FD_OK);
        CHECK(catalogue.count == 1 && fd_equal(catalogue.items[0].name, "a"));
        const fd_known_issue *issue = catalogue.items;
        const fd_strings *ops = &issue->conditions.items[0].patterns;
        CHECK(ops->count == 2 && fd_equal(ops->items[0], "mm") && fd_equal(ops->items[1], "bmm"));
        CHECK(fd_equal(issue->conditions.items[1].patterns.items[0], "race"));
        CHECK(fd_equal(issue->fields[FD_ENTRY_SUMMARY], "See issue #12; it is open."));
        CHECK(fd_equal(issue->fields[FD_ENTRY_URL], "https://example.org/1#top"));
    }
}

static void damaged_text_is_read_or_refused(void) {
    static const char sound[] =
        "[a]\n" WORDS "package = p\nversions = >=1!2.0rc1.dev3, !=3.* | <1\n"
        "file = a/*.py\n  | b.py\nunless setting = x=1\nphase = data\n";
    uint64_t seed = 1;
    size_t refused = 0;
    for (int round = 0; round < 3000; round++) {
        char *text = fd_copy(&arena, sound, sizeof sound);
        for (int hit = 0; hit < 2; hit++) {
            text[next_random(&seed) % (sizeof sound - 1)] =
                sound[next_random(&seed) % sizeof sound];
        }
        fd_error error = {""};
        if (fd_parse_catalogue(&arena, "f", text, &(fd_catalogue){0}, &error) != FD_OK) {
            CHECK(fd_starts_with(error.message, "f:"));
            refused++;
        }
    }
    CHECK(refused > 0 && refused < 3000);
}

static void built_in_entries_say_where_they_come_from(void) {
    fd_catalogue catalogue = {0};
    CHECK(fd_read_built_in_catalogue(&arena, &catalogue, NULL) == FD_OK && catalogue.count >= 15);
    for (size_t i = 0; i < catalogue.count; i++) {
        const char *const *fields = catalogue.items[i].fields;
        CHECK(fields[FD_ENTRY_URL] && fd_starts_with(fields[FD_ENTRY_URL], "https://github.com/"));
        CHECK(fields[FD_ENTRY_PACKAGE] && fields[FD_ENTRY_CHECKED] && fields[FD_ENTRY_WORKAROUND]);
    }
}

/* The numbers of the issues that a report names, with spaces between them. It frees the report. */
static const char *issues_named(fd_report *report) {
    fd_text numbers = {.arena = &arena};
    for (size_t i = 0; i < report->hypotheses.count; i++) {
        fd_append(&numbers, "%s%s", i ? " " : "", fd_base_name(report->hypotheses.items[i].source));
    }
    fd_arena_free(&report->arena);
    return fd_text_string(&numbers);
}

static void add_finding(fd_report *report, fd_cause cause, const char *file,
                        bool shows_not_finite) {
    fd_location *location = FD_NEW(&report->arena, fd_location, 1);
    *location = (fd_location){.op = "append", .module = "", .module_class = ""};
    FD_PUSH(&report->arena, location->stack, (fd_line){file, "get_grad_norm_direct", "", 1});
    FD_PUSH(&report->arena, report->findings,
            (fd_finding){.cause = cause,
                         .phase = FD_FORWARD,
                         .module = "",
                         .shows_not_finite = shows_not_finite,
                         .locations = {location}});
}

#define ZERO "run1/deepspeed/runtime/zero/stage_1_and_2.py"

static const char *in_deepspeed(const char *version, const char *file, bool shows_not_finite,
                                const char *overlap) {
    fd_report report = {.question = FD_ASKED_EXPLAIN};
    add_finding(&report, FD_CAUSE_UPSTREAM, file, shows_not_finite);
    fd_attributes attributes = {0};
    fd_add_environment_attribute(&arena, &attributes, "deepspeed", version);
    fd_add_environment_attribute(&arena, &attributes, "zero_optimization.overlap_comm", overlap);
    CHECK(fd_consult_catalogue(&report, NULL, &attributes, NULL) == FD_OK);
    return issues_named(&report);
}

static void versions_code_settings_and_symptoms_all_count(void) {
    CHECK(fd_equal(in_deepspeed("0.14.2", ZERO, false, "true"), "5545"));
    CHECK(fd_equal(in_deepspeed("0.14.3", ZERO, false, "true"), ""));
    CHECK(fd_equal(in_deepspeed("0.7.7", ZERO, false, "true"), ""));
    CHECK(fd_equal(in_deepspeed("0.14.2", ZERO, false, "False"), ""));
    CHECK(fd_equal(in_deepspeed("0.14.2", "deepspeed/runtime/zero/stage3.py", false, "true"), ""));
    CHECK(fd_equal(in_deepspeed("0.16.4", ZERO, true, "true"), "7188 7965 8061"));
    CHECK(fd_equal(in_deepspeed("0.16.4", ZERO, false, "true"), ""));
    CHECK(fd_equal(in_deepspeed("0.19.2", ZERO, true, "true"), "8061"));
    CHECK(fd_equal(in_deepspeed("unknown", ZERO, false, "true"), "5545 7805"));
}

static void a_feature_that_is_off_in_one_run_only_rules_nothing_out(void) {
    fd_report report = {.question = FD_ASKED_DIFF};
    add_finding(&report, FD_CAUSE_RACE, ZERO, false);
    fd_attributes attributes = {0};
    fd_add_environment_attribute(&arena, &attributes, "deepspeed", "0.14.2");
    fd_add_environment_attribute(&arena, &attributes, "deepspeed.overlap_comm", "False");
    fd_add_environment_attribute(&arena, &attributes, "deepspeed.overlap_comm", "True");
    CHECK(fd_consult_catalogue(&report, NULL, &attributes, NULL) == FD_OK);
    CHECK(fd_equal(issues_named(&report), "5545"));
}

static void conditions_must_hold_for_one_finding(void) {
    fd_report report = {.question = FD_ASKED_DIFF};
    add_finding(&report, FD_CAUSE_RANDOM, ZERO, false);
    add_finding(&report, FD_CAUSE_RACE, "train.py", false);
    CHECK(fd_consult_catalogue(&report, NULL, &(fd_attributes){0}, NULL) == FD_OK);
    CHECK(fd_equal(issues_named(&report), ""));
}

static const char *when_drifted(const char *name, fd_cause cause) {
    fd_fact facts[] = {
        {"torch.version", "2.13.0+cpu", 0},
        {"sharding.Net.part", "placements=S(0) mesh=dp:2@0,2 root_mesh=dp:2,tp:2@all", 0},
        {"sharding.Net.whole", "placements=S(0),R mesh=dp:2,tp:2@all root_mesh=dp:2,tp:2@all", 0},
        {"sharding.Net.wrapped", "ddp_group=0", 0}};
    fd_process process = {.facts = {facts, FD_COUNT(facts), FD_COUNT(facts)}};
    fd_run runs[2] = {0};
    FD_PUSH(&arena, runs[0].processes, &process);
    fd_report report = {.question = FD_ASKED_REPLICAS};
    add_finding(&report, cause, "train.py", false);
    FD_PUSH(&arena, report.replicated, (fd_replicated){.name = name, .has_drifted = true});
    CHECK(fd_consult_catalogue_on_runs(&report, NULL, runs, NULL) == FD_OK);
    return issues_named(&report);
}

static void drift_is_told_apart_by_how_the_parameter_is_sharded(void) {
    CHECK(fd_equal(when_drifted("part", FD_CAUSE_OPERATOR), "160169"));
    CHECK(fd_equal(when_drifted("whole", FD_CAUSE_OPERATOR), ""));
    CHECK(fd_equal(when_drifted("unfrozen", FD_CAUSE_MISSING_SYNC), "20340"));
    CHECK(fd_equal(when_drifted("wrapped", FD_CAUSE_MISSING_SYNC), ""));
}

int main(void) {
    unsetenv("FIRSTDIFF_CATALOGUE");
    RUN(ranges_go_by_order);
    RUN(slips_are_refused_with_their_line);
    RUN(an_earlier_file_replaces_an_entry_of_the_same_name);
    RUN(line_ends_and_comments_change_nothing);
    RUN(damaged_text_is_read_or_refused);
    RUN(built_in_entries_say_where_they_come_from);
    RUN(versions_code_settings_and_symptoms_all_count);
    RUN(a_feature_that_is_off_in_one_run_only_rules_nothing_out);
    RUN(conditions_must_hold_for_one_finding);
    RUN(drift_is_told_apart_by_how_the_parameter_is_sharded);
    fd_arena_free(&arena);
    return finish();
}
