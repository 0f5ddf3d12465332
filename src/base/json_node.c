#include <inttypes.h>
#include <stdio.h>

#include "base/json_reader.h"

const fd_json_node *fd_json_first(const fd_json_node *array_or_object) {
    return array_or_object && array_or_object->type >= FD_JSON_ARRAY ? array_or_object->first
                                                                     : NULL;
}

const fd_json_node *fd_json_member(const fd_json_node *object, const char *key) {
    const fd_json_node *found = NULL;
    FD_JSON_EACH(member, object && object->type == FD_JSON_OBJECT ? object : NULL) {
        if (member->key[0] == key[0] && fd_equal(member->key, key)) {
            found = member;
        }
    }
    return found;
}

const char *fd_json_text_at(const fd_json_node *object, const char *key, const char *absent) {
    const fd_json_node *member = fd_json_member(object, key);
    return member && member->type == FD_JSON_STRING ? member->text : absent;
}

int64_t fd_json_integer_at(const fd_json_node *object, const char *key, int64_t absent) {
    const fd_json_node *member = fd_json_member(object, key);
    return member && member->is_integer ? member->integer : absent;
}

double fd_json_number_at(const fd_json_node *object, const char *key, double absent) {
    const fd_json_node *member = fd_json_member(object, key);
    return member && member->type == FD_JSON_NUMBER ? member->number : absent;
}

bool fd_json_flag_at(const fd_json_node *object, const char *key) {
    const fd_json_node *member = fd_json_member(object, key);
    return member && member->type == FD_JSON_FLAG && member->integer;
}

fd_status fd_json_reject(const char *name, const fd_json_node *node, fd_error *error,
                         const char *format, ...) {
    char reason[sizeof error->message / 2];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    return FD_FAIL(error, FD_DAMAGED, "%s: line %" PRIu32 ", column %" PRIu32 ": %s", name,
                   node->line, node->column, reason);
}
