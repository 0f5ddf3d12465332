#include <stdlib.h>

#include "base/text.h"
#include "trace/reader.h"

const char *fd_fact_at(const fd_facts *facts, const char *key, int64_t step) {
    const char *value = NULL;
    for (size_t i = 0; i < facts->count; i++) {
        const fd_fact *fact = &facts->items[i];
        /* The first value also stands for the steps before it was looked up. */
        if (*fact->key == *key && (!value || fact->step <= step) && fd_equal(fact->key, key)) {
            value = fact->value;
        }
    }
    return value;
}

int64_t fd_number_fact(const fd_facts *facts, const char *key, int64_t otherwise) {
    const char *text = fd_fact_at(facts, key, INT64_MAX);
    const long long number = text ? strtoll(text, NULL, 10) : -1;
    return number >= 0 ? number : otherwise;
}
