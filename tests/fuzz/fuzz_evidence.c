/* Any text, as a packet or a timeline: its content decides which, so the seeds do. */
#include "support/explain_support.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    explains_soundly((const char *)bytes, size);
    return 0;
}
