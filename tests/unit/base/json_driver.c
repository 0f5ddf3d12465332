/* Reads JSON from standard input, and prints it as a Python expression that hides nothing. */
#include <inttypes.h>
#include <stdio.h>

#include "base/json_reader.h"

static void print_text(const char *text) {
    fputs("b'", stdout);
    for (; *text; text++) {
        printf("\\x%02x", (unsigned char)*text);
    }
    fputs("'", stdout);
}

static void print_node(const fd_json_node *node) {
    if (node->type == FD_JSON_STRING) {
        print_text(node->text);
    } else if (node->is_integer) {
        printf("%" PRId64, node->integer);
    } else if (node->type == FD_JSON_NUMBER) {
        printf("'%a'", node->number);
    } else if (node->type < FD_JSON_NUMBER) {
        fputs(node->type == FD_JSON_NULL ? "None" : (node->integer ? "True" : "False"), stdout);
    } else {
        fputs(node->type == FD_JSON_OBJECT ? "{" : "[", stdout);
        FD_JSON_EACH(member, node) {
            if (node->type == FD_JSON_OBJECT) {
                print_text(member->key);
                fputs(":", stdout);
            }
            print_node(member);
            fputs(",", stdout);
        }
        fputs(node->type == FD_JSON_OBJECT ? "}" : "]", stdout);
    }
}

static fd_status echo(void *context, fd_error *error) {
    fd_input_stream *input = context;
    fd_arena *arena = input->arena;
    FD_TRY(fd_input_stream_open(input, arena, "-", error));
    fd_json_reader reader = {.input = input, .scratch.arena = arena};
    const fd_json_node *document = NULL;
    FD_TRY(fd_json_read(&reader, arena, &document, error));
    FD_TRY(fd_json_end(&reader, error));
    print_node(document);
    return FD_OK;
}

int main(void) {
    fd_arena arena = {0};
    fd_input_stream input = {.arena = &arena};
    fd_error error = {""};
    const fd_status status = fd_catch_oom(echo, &input, &error);
    fputs(error.message, stderr);
    fd_input_stream_close(&input);
    fd_arena_free(&arena);
    return status != FD_OK;
}
