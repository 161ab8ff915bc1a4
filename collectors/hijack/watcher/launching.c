/* Every way in which the C library starts a program. Each hands the watcher on, whatever environment it is given. */
#define _GNU_SOURCE
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "watcher.h"

#ifdef __x86_64__
#define OWN_MACHINE EM_X86_64
#else
#define OWN_MACHINE EM_AARCH64
#endif

#define LONGEST_ARGUMENT (32 * 4096)

int execveat(int, const char *, char *const[], char *const[], int); /* older C libraries lack it */

/* Its loader would refuse the watcher, on the program's stderr. */
static bool is_foreign(const char *path) {
    Elf64_Ehdr header;
    int file = path ? open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY) : -1;
    if (file < 0) return false;
    bool is_elf = pread(file, &header, sizeof header, 0) == sizeof header && !memcmp(header.e_ident, ELFMAG, SELFMAG);
    close(file);
    return is_elf && (header.e_ident[EI_CLASS] != ELFCLASS64 || header.e_machine != OWN_MACHINE);
}

static bool is_foreign_on_path(const char *name) {
    if (strchr(name, '/')) return is_foreign(name);
    char path[PATH_MAX];
    for (const char *folder = setting("PATH"); folder && *folder; folder += *folder == ':') {
        size_t length = strcspn(folder, ":");
        if (length && length + strlen(name) + 2 <= sizeof path) {
            stpcpy(stpcpy(mempcpy(path, folder, length), "/"), name);
            if (access(path, X_OK) == 0) return is_foreign(path);
        }
        folder += length;
    }
    return false;
}

/* Returns what `call` gives. It is made with `environment` extended, and as it was if that is then too large. */
#define LAUNCH(foreign, call, too_large)                                 \
    int program_errno = errno;                                           \
    char *const *given = environment;                                    \
    size_t size = room_for_child(given);                                 \
    char *room[size + 1];                                                \
    if (size && !(foreign)) environment = for_child(given, room);        \
    errno = program_errno;                                               \
    int result = call;                                                   \
    if (environment == given || !(too_large)) return result;             \
    environment = given;                                                 \
    return call

static int after_failed_exec(int result) {
    expect_end(false);
    return result;
}

#define EXEC(foreign, call) LAUNCH(foreign, (expect_end(true), after_failed_exec(call)), errno == E2BIG)
#define SPAWN(foreign, call) LAUNCH(foreign, call, result == E2BIG)

static int exec_path(const char *path, char *const arguments[], char *const environment[]) {
    EXEC(is_foreign(path), NEXT(execve)(path, arguments, environment));
}

static int exec_name(const char *name, char *const arguments[], char *const environment[]) {
    EXEC(is_foreign_on_path(name), NEXT(execvpe)(name, arguments, environment));
}

EXPORT int execve(const char *path, char *const arguments[], char *const environment[]) {
    return exec_path(path, arguments, environment);
}

EXPORT int execvpe(const char *name, char *const arguments[], char *const environment[]) {
    return exec_name(name, arguments, environment);
}

EXPORT int execv(const char *path, char *const arguments[]) { return exec_path(path, arguments, environ); }
EXPORT int execvp(const char *name, char *const arguments[]) { return exec_name(name, arguments, environ); }

EXPORT int fexecve(int file, char *const arguments[], char *const environment[]) {
    EXEC(false, NEXT(fexecve)(file, arguments, environment));
}

EXPORT int execveat(int folder, const char *path, char *const arguments[], char *const environment[], int flags) {
    if (!NEXT(execveat)) return errno = ENOSYS, -1;
    EXEC(*path == '/' && is_foreign(path), NEXT(execveat)(folder, path, arguments, environment, flags));
}

#define EXEC_LIST(exec, file, environment)                                              \
    va_list list;                                                                       \
    size_t count = 1;                                                                   \
    va_start(list, first);                                                              \
    while (va_arg(list, char *)) count++;                                               \
    va_end(list);                                                                       \
    char *arguments[count + 1];                                                         \
    arguments[0] = (char *)first;                                                       \
    va_start(list, first);                                                              \
    for (size_t i = 1; i <= count; i++) arguments[i] = va_arg(list, char *);            \
    char **variables = environment;                                                     \
    va_end(list);                                                                       \
    return exec(file, arguments, variables)

EXPORT int execl(const char *path, const char *first, ...) { EXEC_LIST(exec_path, path, environ); }
EXPORT int execlp(const char *name, const char *first, ...) { EXEC_LIST(exec_name, name, environ); }
EXPORT int execle(const char *path, const char *first, ...) { EXEC_LIST(exec_path, path, va_arg(list, char **)); }

EXPORT int posix_spawn(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,
                       const posix_spawnattr_t *attributes, char *const arguments[], char *const environment[]) {
    SPAWN(is_foreign(path), NEXT(posix_spawn)(pid, path, actions, attributes, arguments, environment));
}

EXPORT int posix_spawnp(pid_t *pid, const char *name, const posix_spawn_file_actions_t *actions,
                        const posix_spawnattr_t *attributes, char *const arguments[], char *const environment[]) {
    SPAWN(is_foreign_on_path(name), NEXT(posix_spawnp)(pid, name, actions, attributes, arguments, environment));
}

/* ---- system and popen take no environment, so their shell is told to start another with the right one ---- */

struct script {
    char *start, *end;
};

static void write_text(struct script *script, const char *text, bool quoted) {
    for (; *text && script->end < script->start + LONGEST_ARGUMENT - sizeof "'\\''"; text++) {
        if (quoted && *text == '\'') script->end = stpcpy(script->end, "'\\'");
        *script->end++ = *text;
    }
    if (*text) script->end = script->start + LONGEST_ARGUMENT;
}

static void release(struct script *script) {
    if (script->start) munmap(script->start, LONGEST_ARGUMENT);
}

static const char *rewrite(struct script *script, const char *command) {
    char **given = environ;
    size_t size = command ? room_for_child(given) : 0;
    char *room[size + 1];
    char *text = size ? mmap(NULL, LONGEST_ARGUMENT, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) : NULL;
    if (!text || text == MAP_FAILED) return command;
    *script = (struct script){text, text};
    for (char **entry = for_child(given, room); *entry; entry++) {
        if (given && *given && *given++ == *entry) continue;
        write_text(script, "export '", false);
        write_text(script, *entry, true);
        write_text(script, "'; ", false);
    }
    write_text(script, "exec /bin/sh -c -- '", false);
    write_text(script, command, true);
    write_text(script, "' sh", false);
    return script->end < script->start + LONGEST_ARGUMENT ? text : command;
}

EXPORT int system(const char *command) {
    struct script script = {0};
    int status = NEXT(system)(rewrite(&script, command));
    release(&script);
    return status;
}

EXPORT FILE *popen(const char *command, const char *mode) {
    struct script script = {0};
    FILE *stream = NEXT(popen)(rewrite(&script, command), mode);
    release(&script);
    return stream;
}
