/* Asks the kernel whether a thread runs, and if not, what it waits for. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "sampler.h"

#ifndef SYS_statx /* the headers may be older than the kernel */
#define SYS_statx (SYS_read == 0 ? 332 : 291)
#endif
#define WITHOUT_ASKING_A_SERVER 0x4000 /* AT_STATX_DONT_SYNC */
#define TEXT_BYTES 256
#define CLOSED -1
#define A_GLANCE_AT_THE_GIL_NS 100000

/* ---- Files in /proc ---- */

/* `file` keeps it open, unless descriptors are scarce: rings need them more. */
static bool read_task_file(const struct process *process, int32_t tid, const char *name, int *file, char *text, size_t room) {
    int opened = file ? *file : CLOSED;
    if (opened == CLOSED) {
        char path[64];
        struct rlimit limit;
        snprintf(path, sizeof path, "/proc/%d/task/%d/%s", process->outer_pid, tid, name);
        if ((opened = open(path, O_RDONLY | O_CLOEXEC)) < 0) return false;
        if (file && !getrlimit(RLIMIT_NOFILE, &limit) && (rlim_t)opened < limit.rlim_cur / 4) *file = opened;
    }
    ssize_t length = pread(opened, text, room - 1, 0);
    if (!file || *file != opened) close(opened);
    text[length > 0 ? length : 0] = 0;
    return length > 0;
}

/* The letter that ps shows, or zero if the thread has ended. */
static char read_state(const struct process *process, const struct task *task) {
    char text[TEXT_BYTES];
    if (!read_task_file(process, task->outer_tid, "stat", NULL, text, sizeof text)) return 0;
    const char *name_end = strrchr(text, ')');
    return name_end && name_end[1] && !strchr("ZX", name_end[2]) ? name_end[2] : 0;
}

/* A thread in a pid namespace knows itself by the last number in its NSpid. */
static int32_t find_outer_tid(const struct process *process, int32_t tid) {
    char text[8192];
    snprintf(text, sizeof text, "/proc/%d/task", process->outer_pid);
    DIR *tasks = opendir(text);
    int32_t found = 0;
    for (struct dirent *entry; tasks && !found && (entry = readdir(tasks));) {
        int32_t outer_tid = atoi(entry->d_name);
        if (!read_task_file(process, outer_tid, "status", NULL, text, sizeof text)) continue;
        char *line = strstr(text, "\nNSpid:\t");
        if (!line) continue;
        *strchrnul(line + 1, '\n') = 0;
        if (atoi(strrchr(line, '\t')) == tid) found = outer_tid;
    }
    if (tasks) closedir(tasks);
    return found;
}

void open_task(struct task *task, const struct process *process, int32_t tid) {
    int32_t outer_tid = process->pid == process->outer_pid ? tid : find_outer_tid(process, tid);
    *task = (struct task){.tid = tid, .outer_tid = outer_tid, .schedstat_file = CLOSED, .syscall_file = CLOSED};
}

void close_task(struct task *task) {
    if (task->schedstat_file != CLOSED) close(task->schedstat_file);
    if (task->syscall_file != CLOSED) close(task->syscall_file);
}

bool poll_task(struct task *task, const struct process *process) {
    char text[TEXT_BYTES], *rest = text;
    uint64_t run_ns = 0, turns = 0;
    if (read_task_file(process, task->outer_tid, "schedstat", &task->schedstat_file, text, sizeof text)) {
        run_ns = strtoull(rest, &rest, 10);
        strtoull(rest, &rest, 10);
        turns = strtoull(rest, &rest, 10);
    } else if (task->schedstat_file != CLOSED || !read_state(process, task)) {
        return false;
    }
    task->has_run = !turns || turns != task->turns || run_ns != task->run_ns;
    task->latest_run_ns = turns ? run_ns - task->run_ns : UINT64_MAX;
    task->run_ns = run_ns;
    task->turns = turns;
    return true;
}

/* ---- What a thread waits for ---- */

static const char *descriptor_kind(const struct process *process, const struct task *task, uint64_t descriptor) {
    char path[64];
    uint16_t facts[128]; /* a struct statx. Plain stat could hang with the file system that the program waits for */
    snprintf(path, sizeof path, "/proc/%d/task/%d/fd/%d", process->outer_pid, task->outer_tid, (int)descriptor);
    if (syscall(SYS_statx, AT_FDCWD, path, WITHOUT_ASKING_A_SERVER, 1, facts)) return NULL;
    mode_t mode = facts[14];
    return S_ISFIFO(mode) ? "pipe" : S_ISSOCK(mode) ? "socket" : S_ISREG(mode) || S_ISBLK(mode) ? "file" : NULL;
}

static const char *call_kind(const struct process *process, const struct task *task, long call, const uint64_t *arguments) {
    switch (call) {
#ifdef SYS_poll /* aarch64 has only their successors */
    case SYS_open: case SYS_stat: case SYS_lstat: case SYS_unlink: case SYS_rename: case SYS_mkdir: case SYS_rmdir:
    case SYS_access: case SYS_readlink:
        return "file";
    case SYS_pause: return "sleep";
    case SYS_epoll_wait: return "poll";
    case SYS_vfork: return "child";
    case SYS_select: return (int)arguments[0] ? "poll" : "sleep";
    case SYS_poll:
#endif
    case SYS_ppoll: return (int)arguments[1] ? "poll" : "sleep";
    case SYS_pselect6: return (int)arguments[0] ? "poll" : "sleep"; /* as time.sleep does before 3.11 */
    case SYS_epoll_pwait: return "poll";
    case SYS_nanosleep: case SYS_clock_nanosleep: case SYS_rt_sigsuspend: case SYS_rt_sigtimedwait:
        return "sleep";
    case SYS_futex: case SYS_flock: case SYS_fcntl: case SYS_semop: case SYS_semtimedop:
        return "lock";
    case SYS_wait4: case SYS_waitid: case SYS_clone:
        return "child";
    case SYS_read: case SYS_readv: case SYS_pread64: case SYS_preadv:
        return descriptor_kind(process, task, arguments[0]) ?: "read";
    case SYS_write: case SYS_writev: case SYS_pwrite64: case SYS_pwritev: case SYS_sendfile:
        return descriptor_kind(process, task, arguments[0]) ?: "write";
    case SYS_openat: case SYS_close: case SYS_fsync: case SYS_fdatasync: case SYS_sync: case SYS_msync: case SYS_fstat:
    case SYS_newfstatat: case SYS_statx: case SYS_getdents64: case SYS_unlinkat: case SYS_renameat: case SYS_mkdirat:
    case SYS_ftruncate: case SYS_fallocate: case SYS_lseek: case SYS_faccessat: case SYS_readlinkat: case SYS_io_getevents:
        return "file";
    case SYS_accept: case SYS_accept4: case SYS_connect: case SYS_recvfrom: case SYS_recvmsg: case SYS_sendto:
    case SYS_sendmsg:
        return "socket";
    case SYS_ioctl: return "ioctl";
    case SYS_mmap: return "mmap";
    case SYS_munmap: return "munmap";
    case SYS_mprotect: return "mprotect";
    case SYS_madvise: return "madvise";
    case SYS_restart_syscall: return "restart_syscall";
    case -1: return "page fault";
    default: return NULL;
    }
}

static struct activity blocked_in(const char *kind) {
    struct activity activity = {.state = BLOCKED};
    if (kind) memcpy(activity.blocked_in, kind, strlen(kind));
    return activity;
}

/* The text is "running", or the number of the system call and its arguments. */
static struct activity from_system_call(const struct process *process, const struct task *task, char *text) {
    if (*text == 'r') return (struct activity){.state = RUNNING};
    long call = strtol(text, &text, 10);
    uint64_t arguments[2];
    for (int i = 0; i < 2; i++) arguments[i] = strtoull(text, &text, 16);
    if (call == SYS_futex && arguments[0] - process->gil_address < sizeof process->gil)
        return (struct activity){.state = WANTS_GIL};
    if (call < 0 && (read_state(process, task) | ' ') == 't') return blocked_in("stopped");
    struct activity activity = blocked_in(call_kind(process, task, call, arguments));
    if (!*activity.blocked_in) snprintf(activity.blocked_in, sizeof activity.blocked_in, "syscall %d", (int)call);
    return activity;
}

/* Where the system call may not be read, the kernel may still name the function that sleeps. A wait for the GIL then
 * shows by waking every 5 ms, while glibc's condition variable counts a waiter. */
static struct activity from_wait_channel(const struct process *process, const struct task *task, bool holds_gil) {
    static const char *const kinds[][2] = {
        {"futex", "lock"}, {"lock_inode", "lock"}, {"nanosleep", "sleep"}, {"pipe", "pipe"},     {"poll", "poll"},
        {"select", "poll"}, {"do_wait", "child"},  {"unix_", "socket"},    {"sk_wait", "socket"}, {"accept", "socket"},
    };
    char state = read_state(process, task), function[TEXT_BYTES];
    if (state == 'R') return (struct activity){.state = RUNNING};
    if ((state | ' ') == 't') return blocked_in("stopped");
    if (!read_task_file(process, task->outer_tid, "wchan", NULL, function, sizeof function)) strcpy(function, "0");
    bool may_be_futex = state == 'S' && (*function == '0' || strstr(function, "futex"));
    /* glibc 2.41 removed the 8 bytes before the count. */
    const char *released = (const char *)&process->gil.released;
    bool has_waiters = (uint32_t)int_at(released, __GLIBC_PREREQ(2, 41) ? 28 : 36) >> 3;
    if (may_be_futex && task->has_run && process->gil.locked && !holds_gil && has_waiters)
        return (struct activity){.state = WANTS_GIL};
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++)
        if (strstr(function, kinds[i][0])) return blocked_in(kinds[i][1]);
    return blocked_in(state == 'D' ? "file" : NULL);
}

struct activity read_activity(struct thread *thread, const struct process *process) {
    struct task *task = &thread->task;
    char text[TEXT_BYTES];
    bool holds_gil = process->gil.locked > 0 && process->gil.holder == thread->address;
    struct activity activity = read_task_file(process, task->outer_tid, "syscall", &task->syscall_file, text, sizeof text)
                                   ? from_system_call(process, task, text)
                                   : from_wait_channel(process, task, holds_gil);
    /* A waiter wakes to look at the GIL, and on a busy machine then queues for a core. It still waits for the GIL. */
    if (activity.state == RUNNING && thread->activity.state == WANTS_GIL && process->gil.locked > 0 && !holds_gil &&
        task->latest_run_ns < A_GLANCE_AT_THE_GIL_NS)
        activity.state = WANTS_GIL;
    activity.holds_gil = holds_gil && activity.state != WANTS_GIL;
    return activity;
}
