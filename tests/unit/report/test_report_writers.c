/* The JSON writer and the printer: what they make of hostile bytes, and how they lay text out. */
#include <math.h>

#include "base/json_writer.h"
#include "base/text.h"
#include "base/unicode.h"
#include "report/printer.h"
#include "support/check.h"

static char written[1 << 16];

static FILE *capture(void) {
    written[0] = '\0';
    FILE *out = fmemopen(written, sizeof written, "w");
    CHECK(out);
    return out;
}

static const char *json_of(const char *text) {
    fd_json json = {.out = capture()};
    fd_json_string(&json, NULL, text);
    fclose(json.out);
    return written;
}

static const char *json_of_real(double value) {
    fd_json json = {.out = capture()};
    fd_json_real(&json, NULL, value);
    fclose(json.out);
    return written;
}

static const char *shown(const char *text) {
    fd_printer printer = {.out = capture()};
    fd_write(&printer, FD_RED, "%s", text);
    fclose(printer.out);
    return written;
}

static bool is_printable(const char *text) {
    uint32_t character = 0;
    for (size_t length = 0; *text; text += length) {
        length = fd_decode_utf8(text, &character);
        if (length == 0 || fd_is_unprintable(character)) {
            return false;
        }
    }
    return true;
}

static void json_escapes_what_is_not_text(void) {
    CHECK(fd_equal(json_of("a\"b\\c\n\033"), "\"a\\\"b\\\\c\\n\\u001b\""));
    CHECK(fd_equal(json_of("\xc3\xa9\xf0\x9f\x94\xa5"), "\"\xc3\xa9\xf0\x9f\x94\xa5\""));
    CHECK(fd_equal(json_of("\xe2\x80\x8f\xf3\xa0\x80\x81"), "\"\\u200f\\udb40\\udc01\""));
    CHECK(fd_equal(json_of(NULL), "null"));
}

static void json_replaces_each_kind_of_bad_utf8(void) {
    CHECK(fd_equal(json_of("\xff"), "\"\\ufffd\""));
    CHECK(fd_equal(json_of("\xc0\xaf"), "\"\\ufffd\\ufffd\""));            /* overlong */
    CHECK(fd_equal(json_of("\xed\xa0\x80"), "\"\\ufffd\\ufffd\\ufffd\"")); /* surrogate */
    CHECK(fd_equal(json_of("\xf4\x90\x80\x80"), "\"\\ufffd\\ufffd\\ufffd\\ufffd\"")); /* too big */
    CHECK(fd_equal(json_of("x\xe2\x82"), "\"x\\ufffd\\ufffd\"")); /* cut short */
}

static void json_numbers_come_back_exactly(void) {
    CHECK(fd_equal(json_of_real(0.031), "0.031"));
    CHECK(fd_equal(json_of_real(-1e-300), "-1e-300"));
    CHECK(fd_equal(json_of_real(NAN), "null"));
    CHECK(fd_equal(json_of_real(-INFINITY), "null"));
    uint64_t seed = 1;
    for (int i = 0; i < 2000; i++) {
        const uint64_t bits = next_random(&seed);
        double value = 0;
        memcpy(&value, &bits, sizeof value);
        CHECK(!isfinite(value) || strtod(json_of_real(value), NULL) == value);
    }
}

static void an_unfinished_document_is_closed(void) {
    fd_json json = {.out = capture()};
    fd_json_object(&json, NULL, FD_JSON_LINES);
    fd_json_array(&json, "none", FD_JSON_LINES);
    fd_json_close(&json);
    fd_json_array(&json, "some", FD_JSON_ONE_LINE);
    fd_json_flag(&json, NULL, true);
    fd_json_object(&json, NULL, FD_JSON_LINES);
    fd_json_integer(&json, "n", -3);
    fd_json_finish(&json);
    fclose(json.out);
    CHECK(fd_equal(written, "{\n  \"none\": [],\n  \"some\": [true, {\"n\": -3}]\n}\n"));
}

static void the_printer_shows_controls_and_keeps_letters(void) {
    CHECK(fd_equal(shown("\033[2J\r\n\x7f"), "\\x1b[2J\\x0d\\x0a\\x7f"));
    CHECK(fd_equal(shown("\xc2\x9b \x9b \xe2\x80\x8f"), "\\u{9b} \\x9b \\u{200f}"));
    CHECK(fd_equal(shown("gr\xc3\xb6\xc3\x9f"
                         "e %s"),
                   "gr\xc3\xb6\xc3\x9f"
                   "e %s"));
}

static void random_bytes_always_come_out_as_text(void) {
    uint64_t seed = 2;
    for (int round = 0; round < 5000; round++) {
        char bytes[12] = "";
        for (size_t i = 0; i + 1 < sizeof bytes; i++) {
            bytes[i] = (char)next_random(&seed);
        }
        CHECK(is_printable(shown(bytes)));
        CHECK(is_printable(json_of(bytes)));
    }
}

static void a_huge_piece_is_cut_visibly(void) {
    static char huge[10000];
    memset(huge, 'x', sizeof huge - 1);
    CHECK(fd_ends_with(shown(huge), "x...") && strlen(written) < 5000);
}

static void lines_break_between_words(void) {
    fd_printer printer = {.out = capture(), .indent = 4};
    for (int i = 0; i < 11; i++) {
        fd_write(&printer, FD_PLAIN, "word%05d ", i);
    }
    fd_end_line(&printer);
    fclose(printer.out);
    CHECK(strcspn(written, "\n") == 99);
    CHECK(fd_ends_with(written, "word00009\n    word00010\n"));
}

static void counts_are_grouped_and_agree(void) {
    fd_printer printer = {.out = capture(), .colour = true};
    fd_write_count(&printer, FD_PLAIN, 1, "step");
    fd_pad(&printer, 8);
    fd_write_count(&printer, FD_PLAIN, UINT64_MAX, "op");
    fd_pad(&printer, 8);
    fd_write_count(&printer, FD_PLAIN, 100, "process");
    fd_write(&printer, FD_BOLD, "!");
    fclose(printer.out);
    CHECK(fd_equal(written, "1 step  18,446,744,073,709,551,615 ops 100 processes\033[1m!\033[0m"));
}

int main(void) {
    RUN(json_escapes_what_is_not_text);
    RUN(json_replaces_each_kind_of_bad_utf8);
    RUN(json_numbers_come_back_exactly);
    RUN(an_unfinished_document_is_closed);
    RUN(the_printer_shows_controls_and_keeps_letters);
    RUN(random_bytes_always_come_out_as_text);
    RUN(a_huge_piece_is_cut_visibly);
    RUN(lines_break_between_words);
    RUN(counts_are_grouped_and_agree);
    return finish();
}
