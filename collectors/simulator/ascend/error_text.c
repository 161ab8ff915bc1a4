/* The text beside a thread's latest error. Most errors have only their code. */
#include <stdarg.h>
#include <stdio.h>

#include "include/optap_simulator.h"
#include "optap.h"

static __thread struct {
    char text[512];
    bool unread;
} latest;

int optapSimFail(int code, const char *format, ...) {
    int length = sprintf(latest.text, "optap's simulated runtime: ");
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(latest.text + length, sizeof latest.text - (size_t)length, format, arguments);
    va_end(arguments);
    latest.unread = true;
    return code;
}

/* As on CANN, reading the text clears it, and NULL says that there is none. */
OPTAP_EXPORT const char *aclGetRecentErrMsgImpl(void) {
    bool unread = latest.unread;
    latest.unread = false;
    return unread ? latest.text : NULL;
}
