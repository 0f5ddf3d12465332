/* The report as one page. The markup, style and script are fixed, and built from page/. After them
 * come the text report, which is all that shows where scripts are blocked, and two JSON documents
 * that the script draws. */
#include <stdlib.h>

#include "base/text.h"
#include "firstdiff/outputs.h"
#include "report/printer.h"
#include "report/sections.h"
#include "report/wording/wording.h"

enum {
    MOST_DATA_BYTES = 4400000,
    MOST_TEXT_BYTES = 100000,
    MOST_FINDINGS = 256,
    MOST_SENTENCES = 256,
    MOST_HALVINGS = 11
};

enum { TEXT, REPORT, VIEW, PIECES };

extern const unsigned char fd_page_markup[];

typedef struct piece {
    char *bytes;
    size_t size;
} piece;

static fd_status write_brief_json(const fd_report *report, int halvings, FILE *out,
                                  fd_error *error) {
    fd_report brief = *report;
    brief.findings.count = fd_share_of(report->findings.count, MOST_FINDINGS, halvings);
    brief.env_diffs.count = fd_share_of(report->env_diffs.count, MOST_SENTENCES, halvings);
    brief.lacking.count = fd_share_of(report->lacking.count, MOST_SENTENCES, halvings);
    brief.warnings.count = fd_share_of(report->warnings.count, MOST_SENTENCES, halvings);
    brief.replicated.count = 0; /* the view has them */
    return fd_report_write_json(&brief, out, error);
}

static fd_status render(const fd_report *report, int which, int halvings, piece *into,
                        fd_error *error) {
    free(into->bytes);
    *into = (piece){0};
    FILE *memory = open_memstream(&into->bytes, &into->size);
    if (!memory) {
        return FD_OUT_OF_MEMORY(error);
    }
    const fd_status status = which == TEXT     ? fd_report_write_text(report, memory, false, error)
                             : which == REPORT ? write_brief_json(report, halvings, memory, error)
                                               : fd_write_view(report, halvings, memory, error);
    return fclose(memory) != 0 || status == FD_IO ? FD_OUT_OF_MEMORY(error) : status;
}

static size_t embedded_size(const piece *json) {
    size_t size = json->size;
    for (size_t i = 0; i < json->size; i++) {
        size += json->bytes[i] == '<' ? strlen("\\u003c") - 1 : 0;
    }
    return size;
}

/* Each list loses its later half until the page fits. */
static fd_status render_all(const fd_report *report, piece pieces[PIECES], fd_error *error) {
    FD_TRY(render(report, TEXT, 0, &pieces[TEXT], error));
    for (int halvings = 0; halvings <= MOST_HALVINGS; halvings++) {
        FD_TRY(render(report, REPORT, halvings, &pieces[REPORT], error));
        FD_TRY(render(report, VIEW, halvings, &pieces[VIEW], error));
        if (embedded_size(&pieces[REPORT]) + embedded_size(&pieces[VIEW]) <= MOST_DATA_BYTES) {
            break;
        }
    }
    return FD_OK;
}

static void embed_text(const piece *text, FILE *out) {
    fputs("<pre id=\"text\">", out);
    for (size_t i = 0; i < text->size && i < MOST_TEXT_BYTES; i++) {
        if (text->bytes[i] == '<' || text->bytes[i] == '&') {
            fputs(text->bytes[i] == '<' ? "&lt;" : "&amp;", out);
        } else {
            fputc(text->bytes[i], out);
        }
    }
    fputs("</pre>\n", out);
}

/* Nothing can end a script element without a '<', and JSON has those only inside strings. */
static void embed_json(const char *id, const piece *json, FILE *out) {
    fprintf(out, "<script type=\"application/json\" id=\"%s\">", id);
    for (const char *at = json->bytes; *at;) {
        const size_t plain = strcspn(at, "<");
        fwrite(at, 1, plain, out);
        at += plain;
        if (*at) {
            fputs("\\u003c", out);
            at++;
        }
    }
    fputs("</script>\n", out);
}

static fd_status write_page(const fd_report *report, void *out, fd_error *error) {
    piece pieces[PIECES] = {0};
    fd_status status = render_all(report, pieces, error);
    if (status == FD_OK) {
        fputs(FD_PAGE_OPENING, out);
        fputs((const char *)fd_page_markup, out);
        embed_text(&pieces[TEXT], out);
        embed_json("report-data", &pieces[REPORT], out);
        embed_json("view-data", &pieces[VIEW], out);
        status = fd_finish_output(out, error);
    }
    for (int i = 0; i < PIECES; i++) {
        free(pieces[i].bytes);
    }
    return status;
}

fd_status fd_report_write_html(const fd_report *report, FILE *out, fd_error *error) {
    if (!report || !out) {
        return FD_FAIL(error, FD_INVALID, "fd_report_write_html needs a report and a stream");
    }
    return fd_write_worded(report, write_page, out, error);
}
