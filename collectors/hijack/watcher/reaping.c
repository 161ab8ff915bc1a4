/* Tells the collector of each child that a signal killed. Only its parent learns that: a shell carries on, and to
 * the child's ring it looks like a call of _exit. */
#define _GNU_SOURCE
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "channel.h"
#include "watcher.h"

static char *write_backwards(char *end, int number) {
    do *--end = (char)('0' + number % 10);
    while (number /= 10);
    return end;
}

static void report(pid_t child, int signal) {
    const char *address = carried_setting("OPTAP_RINGS");
    if (!address) return;
    int program_errno = errno;
    char text[32] = "", *start = write_backwards(text + sizeof text - 1, signal);
    *--start = ' ';
    post(address, WITHOUT_WAITING, "killed", write_backwards(start, child), -1);
    errno = program_errno;
}

static pid_t note(pid_t child, const int *status) {
    if (child > 0 && WIFSIGNALED(*status)) report(child, WTERMSIG(*status));
    return child;
}

static pid_t wait_for(pid_t pid, int *status, int options) { return note(NEXT(waitpid)(pid, status, options), status); }

static pid_t wait_with_usage(pid_t pid, int *status, int options, struct rusage *usage) {
    return note(NEXT(wait4)(pid, status, options, usage), status);
}

EXPORT pid_t wait(int *status) { return wait_for(-1, status ?: &(int){0}, 0); }
EXPORT pid_t waitpid(pid_t pid, int *status, int options) { return wait_for(pid, status ?: &(int){0}, options); }

EXPORT pid_t wait3(int *status, int options, struct rusage *usage) {
    return wait_with_usage(-1, status ?: &(int){0}, options, usage);
}

EXPORT pid_t wait4(pid_t pid, int *status, int options, struct rusage *usage) {
    return wait_with_usage(pid, status ?: &(int){0}, options, usage);
}

EXPORT int waitid(idtype_t type, id_t id, siginfo_t *info, int options) {
    int result = NEXT(waitid)(type, id, info, options);
    bool reaped = result == 0 && info && info->si_pid && !(options & WNOWAIT);
    if (reaped && (info->si_code == CLD_KILLED || info->si_code == CLD_DUMPED)) report(info->si_pid, info->si_status);
    return result;
}
