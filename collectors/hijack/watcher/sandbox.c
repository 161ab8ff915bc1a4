/* A program may confine itself with a seccomp filter that kills it for a call which only the watcher makes, such as
 * `socket`. No process may read its own filters, so they are counted, and compared with those that optap runs under. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "watcher.h"

static int accepted_level;

/* As `seccomp_level` in processes.py. Lines may be of any length, and a signal handler's stack is small. */
static int seccomp_level(void) {
    static const char start[] = "Seccomp";
    char text[512];
    size_t matched = 0;
    int level = 0, number = 0, program_errno = errno, status = open("/proc/thread-self/status", O_RDONLY | O_CLOEXEC);
    for (ssize_t length; status >= 0 && (length = read(status, text, sizeof text)) > 0;) {
        for (const char *each = text; each < text + length; each++) {
            if (*each == '\n') level += number, number = 0, matched = 0;
            else if (matched < sizeof start - 1) matched = *each == start[matched] ? matched + 1 : sizeof start;
            else if (matched < sizeof start && *each >= '0' && *each <= '9') number = 10 * number + *each - '0';
        }
    }
    if (status >= 0) close(status);
    errno = program_errno;
    return level;
}

void accept_sandbox(void) { accepted_level = seccomp_level(); }

bool is_sandboxed(void) {
    int usual = 0;
    for (const char *digit = carried_setting("OPTAP_SECCOMP"); digit && *digit; digit++) usual = 10 * usual + *digit - '0';
    return seccomp_level() > (accepted_level ?: usual);
}
