/* Tells a process that was killed from one that called _exit or exec, which look the same to the collector. The process
 * itself marks an orderly end. Its parent, if that waits for it, adds which signal it was. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "channel.h"
#include "watcher.h"

extern void crosscall2(void) __attribute__((weak)); /* Go's, which exits by a system call of its own */

static pid_t first_pid, marking_pid;
static uint32_t *must_go_on;

__attribute__((constructor)) static void note_start(void) { first_pid = first_pid ?: getpid(); }

/* The probe core calls this with a word in its ring. Returns whether this process is a fork. */
EXPORT bool optap_watch_ending(uint32_t *word) {
    note_start();
    if (is_preloaded() && !crosscall2) {
        must_go_on = word;
        marking_pid = getpid();
        *word = 1;
    }
    return getpid() != first_pid;
}

void expect_end(bool expected) {
    if (must_go_on && marking_pid == getpid()) *must_go_on = !expected; /* a child of vfork shares the memory */
}

static __attribute__((noreturn)) void leave(int status) {
    expect_end(true);
    NEXT(_exit)(status);
    __builtin_unreachable();
}

EXPORT void _exit(int status) { leave(status); }
EXPORT void _Exit(int status) { leave(status); }

static char *write_backwards(char *end, int number) {
    do *--end = (char)('0' + number % 10);
    while (number /= 10);
    return end;
}

static void report(pid_t child, int signal) {
    const char *address = carried_setting("OPTAP_RINGS");
    if (!address || is_sandboxed()) return;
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
