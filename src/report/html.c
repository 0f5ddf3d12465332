/* The report as one page. */
#include <stdlib.h>

#include "firstdiff/outputs.h"
#include "report/openings.h"
#include "report/pen.h"

fd_status fd_report_write_html(const fd_report *report, FILE *out, fd_error *error) {
    char *text = NULL;
    size_t size = 0;
    FILE *memory = open_memstream(&text, &size);
    if (!memory) {
        return FD_OUT_OF_MEMORY(error);
    }
    const fd_status status = fd_report_write_text(report, memory, false, error);
    fclose(memory);
    fputs(FD_PAGE_OPENING "<meta charset=\"utf-8\"><title>firstdiff</title><pre>", out);
    for (size_t i = 0; i < size; i++) {
        fprintf(out, text[i] == '<' || text[i] == '&' ? "&#%d;" : "%c", text[i]);
    }
    fputs("</pre>\n", out);
    free(text);
    return status == FD_OK ? fd_finish_output(out, error) : status;
}
