/* Both report formats, written from reports that are made by hand. */
#include <math.h>

#include "base/text.h"
#include "model/report.h"
#include "support/check.h"

#define VECTOR_OF(array) {array, FD_COUNT(array), FD_COUNT(array)}

typedef struct example {
    fd_line line;
    fd_location locations[2];
    fd_finding finding;
    fd_report report;
} example;

static char written[1 << 18];

static void fill(example *made) {
    static const char *shapes[] = {"float32[8, 16]"};
    static fd_chain_link chain[] = {{"aten::add_", "up", 1, 4, 0.03}, {"loss", "", 1, 5, NAN}};
    made->line = (fd_line){"/job/train.py", "main", "optimizer.step()", 48};
    for (int side = 0; side < 2; side++) {
        made->locations[side] = (fd_location){.side = side,
                                              .rank = 1,
                                              .step = 4,
                                              .phase = FD_OPTIMIZER,
                                              .host = "node7",
                                              .op = "aten::add_",
                                              .node = "",
                                              .module = "up",
                                              .module_class = "Linear",
                                              .stack = {&made->line, 1, 1},
                                              .user = &made->line,
                                              .inputs = VECTOR_OF(shapes),
                                              .outputs = VECTOR_OF(shapes)};
    }
    made->finding = (fd_finding){.cause = FD_CAUSE_ARGUMENT,
                                 .step = 4,
                                 .rank = 1,
                                 .phase = FD_OPTIMIZER,
                                 .module = "up",
                                 .relative_error = 0.03125,
                                 .size = FD_BEYOND_ROUNDING,
                                 .text.summary = "lr is 0.125 against 0.025.",
                                 .text.next = "Compare the schedules.",
                                 .locations = {&made->locations[0], &made->locations[1]},
                                 .chain = VECTOR_OF(chain),
                                 .chain_length = 2};
    made->report = (fd_report){.verdict = FD_DIVERGED,
                               .runs = {"good", "bad"},
                               .ranks = 2,
                               .steps = 6,
                               .ops = 5318,
                               .largest_error = NAN,
                               .loss_differs = true,
                               .loss_step = 5,
                               .losses = {2.5000001, 2.5000002},
                               .findings = {&made->finding, 1, 1}};
}

typedef enum format { TEXT, COLOURED, JSON } format;

static const char *render(const example *made, format kind) {
    FILE *out = fmemopen(written, sizeof written, "w");
    CHECK(out);
    const fd_status status = kind == JSON
                                 ? fd_report_write_json(&made->report, out, NULL)
                                 : fd_report_write_text(&made->report, out, kind == COLOURED, NULL);
    fclose(out);
    CHECK(status == FD_OK);
    return written;
}

static bool says(const example *made, format kind, const char *phrase) {
    return strstr(render(made, kind), phrase) != NULL;
}

static void the_text_reads_like_a_compiler_error(void) {
    example made;
    fill(&made);
    CHECK(
        fd_equal(render(&made, TEXT),
                 "diverged: the runs first differ at step 4\n"
                 "  A is good, B is bad; compared 5,318 ops in 6 steps on 2 ranks\n"
                 "\n"
                 "cause[argument]: lr is 0.125 against 0.025.\n"
                 "  --> /job/train.py:48 in main\n"
                 "48 | optimizer.step()\n"
                 "   | ^^^^^^^^^^^^^^^^\n"
                 "   | aten::add_(float32[8, 16]) -> float32[8, 16]\n"
                 "   = where: step 4, rank 1, optimizer, module up (Linear), on host node7\n"
                 "   = size: relative error about 0.031, more than rounding\n"
                 "   = chain: aten::add_ -> loss at step 5\n"
                 "   = try: Compare the schedules.\n"
                 "\n"
                 "The loss first differs at step 5: 2.5000001 in A, 2.5000002 in B, on rank 0.\n"));
    CHECK(says(&made, COLOURED, "\033[1;31mdiverged\033[0m"));
}

static void each_run_gets_its_line_only_if_they_differ(void) {
    example made;
    fill(&made);
    fd_line other = made.line;
    other.file = "/checkout/train.py";
    made.locations[1].user = &other;
    CHECK(!says(&made, TEXT, "(run B)"));
    other.text = "scaler.step(optimizer)";
    CHECK(says(&made, TEXT, "(run B)\n48 | scaler.step(optimizer)\n"));
    made.finding.locations[0] = NULL;
    CHECK(says(&made, TEXT, "(only in run B)"));
    CHECK(says(&made, JSON, "\"a\": null"));
    made.finding.locations[1] = NULL;
    CHECK(says(&made, TEXT, "= where: step 4"));
}

static void an_estimate_claims_no_more_than_it_knows(void) {
    example made;
    fill(&made);
    made.finding.relative_error = 1.19e-7;
    made.finding.size = FD_ROUNDING;
    CHECK(says(&made, TEXT, "relative error under 1e-6, no more than rounding"));
    made.finding.error_is_exact = true;
    CHECK(says(&made, TEXT, "relative error 1.19e-07,"));
    made.finding.relative_error = NAN;
    made.finding.size = FD_SIZE_UNKNOWN;
    made.finding.confidence = FD_LOW;
    CHECK(!says(&made, TEXT, "size:") && says(&made, TEXT, "= confidence: low"));
    CHECK(says(&made, JSON, "\"relative_error\": null,\n"));
}

static void the_wording_fits_the_question(void) {
    example made;
    fill(&made);
    fd_location launch = made.locations[0];
    launch.serial++;
    fd_related related[] = {{fd_quoted_remark("launch"), &launch},
                            {fd_quoted_remark("access"), &made.locations[0]}};
    made.finding.related = (__typeof__(made.finding.related))VECTOR_OF(related);
    CHECK(says(&made, TEXT, "--- launch in run A: aten::add_, step 4"));
    CHECK(!says(&made, TEXT, "--- access") && says(&made, JSON, "\"label\": \"access\""));
    made.report.question = FD_ASKED_RACES;
    made.report.loss_differs = false;
    made.finding.locations[1] = NULL;
    CHECK(fd_starts_with(render(&made, TEXT), "found: 1 race with"));
    CHECK(!strstr(written, "run A") && !strstr(written, "differ"));
    made.report.question = FD_ASKED_NAN;
    made.report.verdict = FD_IDENTICAL;
    CHECK(fd_starts_with(render(&made, TEXT), "clean: no NaN or Inf"));
}

static void json_has_the_promised_fields(void) {
    static const char *const expected[] = {
        "{\n  \"format\": 1,",
        "\"verdict\": \"diverged\"",
        "\"compared\": {\"ranks\": 2, \"steps\": 6, \"ops\": 5318,",
        "\"cause\": \"argument\"",
        "\"phase\": \"optimizer\"",
        "\"relative_error\": 0.03125",
        "{\"file\": \"/job/train.py\", \"line\": 48, \"function\": \"main\",",
        "\"forward_stack\": []",
        "\"drifted\": []",
        "\"warnings\": [\n    \"Rank 1 is missing.\",\n    \"Careful.\"\n  ]\n}\n"};
    const char *lacking[] = {"Rank 1 is missing."};
    const char *warnings[] = {"Careful."};
    example made;
    fill(&made);
    made.report.lacking = (fd_strings)VECTOR_OF(lacking);
    made.report.warnings = (fd_strings)VECTOR_OF(warnings);
    for (size_t i = 0; i < FD_COUNT(expected); i++) {
        CHECK(says(&made, JSON, expected[i]));
    }
    CHECK(says(&made, TEXT, "lacking: Rank 1 is missing.\n"));
}

static void long_lists_are_capped_in_text_alone(void) {
    enum { MANY = 100 };
    example made;
    fill(&made);
    static fd_finding findings[MANY];
    static fd_env_diff env_diffs[MANY];
    for (int i = 0; i < MANY; i++) {
        findings[i] = made.finding;
        env_diffs[i] = (fd_env_diff){i == MANY - 1 ? "env.LAST" : "env.X", {"1", ""}};
    }
    made.report.findings = (__typeof__(made.report.findings))VECTOR_OF(findings);
    made.report.env_diffs = (__typeof__(made.report.env_diffs))VECTOR_OF(env_diffs);
    CHECK(says(&made, TEXT, "and 88 more") && says(&made, TEXT, "env.X: 1 against (none)"));
    CHECK(!says(&made, TEXT, "env.LAST"));
    CHECK(says(&made, JSON, "{\"key\": \"env.LAST\", \"a\": \"1\", \"b\": null}"));
}

static void no_field_can_command_the_terminal(void) {
    const char *hostile = "\033]0;x\007\r\xc2\x9b\xff\nidentical";
    const char *strings[] = {hostile};
    fd_chain_link chain[] = {{hostile, hostile, 0, 0, 0}, {hostile, hostile, 0, 0, 0}};
    fd_env_diff env_diffs[] = {{hostile, {hostile, hostile}}};
    example made;
    fill(&made);
    made.line = (fd_line){hostile, hostile, hostile, UINT32_MAX};
    fd_location *location = &made.locations[0];
    location->host = location->op = location->node = location->module = location->module_class =
        hostile;
    location->caller = &made.line;
    fd_location elsewhere = *location;
    elsewhere.serial++;
    fd_related related[] = {{fd_quoted_remark(hostile), &elsewhere}};
    fd_remark notes[] = {fd_quoted_remark(hostile)};
    made.finding.module = made.finding.text.summary = made.finding.text.next = hostile;
    made.finding.related = (__typeof__(made.finding.related))VECTOR_OF(related);
    made.finding.chain = (__typeof__(made.finding.chain))VECTOR_OF(chain);
    made.report.env_diffs = (__typeof__(made.report.env_diffs))VECTOR_OF(env_diffs);
    made.report.runs[0] = made.report.runs[1] = hostile;
    location->inputs = (fd_strings)VECTOR_OF(strings);
    made.finding.notes = (fd_remarks)VECTOR_OF(notes);
    made.report.lacking = made.report.warnings = (fd_strings)VECTOR_OF(strings);
    CHECK(!strpbrk(render(&made, TEXT), "\033\007\r\x9b\xff") && !strstr(written, "\nidentical"));
    CHECK(!strpbrk(render(&made, JSON), "\033\007\r\x9b\xff") && !strstr(written, "\nidentical"));
}

static void a_lost_write_is_an_error(void) {
    example made;
    fill(&made);
    fd_error error;
    FILE *full = fopen("/dev/full", "w");
    CHECK(full);
    CHECK(fd_report_write_text(&made.report, full, false, &error) == FD_IO);
    CHECK(strstr(error.message, "No space"));
    CHECK(fd_report_write_json(&made.report, full, NULL) == FD_IO);
    CHECK(fd_report_write_json(NULL, full, NULL) == FD_INVALID);
    fclose(full);
}

int main(void) {
    RUN(the_text_reads_like_a_compiler_error);
    RUN(each_run_gets_its_line_only_if_they_differ);
    RUN(an_estimate_claims_no_more_than_it_knows);
    RUN(the_wording_fits_the_question);
    RUN(json_has_the_promised_fields);
    RUN(long_lists_are_capped_in_text_alone);
    RUN(no_field_can_command_the_terminal);
    RUN(a_lost_write_is_an_error);
    return finish();
}
