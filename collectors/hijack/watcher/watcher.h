/* The one library preloaded into every program. It waits for a runtime to be loaded, and only then brings in that
 * runtime's hooks. It links no libc, so it suits whichever the program has. Define _GNU_SOURCE first. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define EXPORT __attribute__((visibility("default")))

/* ---- next.c: the functions that the watcher wraps, as the program would have found them without it ---- */

#define WRAPPED_FUNCTIONS(each)                                                                                  \
    each(execve) each(execvpe) each(fexecve) each(execveat) each(posix_spawn) each(posix_spawnp) each(system) \
        each(popen) each(waitpid) each(wait4) each(waitid) each(_exit)

#define AS_NUMBER(name) NEXT_##name,
enum wrapped { WRAPPED_FUNCTIONS(AS_NUMBER) WRAPPED_COUNT };

void *next_function(enum wrapped function);
#define NEXT(name) ((__typeof__(&name))next_function(NEXT_##name))

/* Whether the program's calls come here first, which they do not after optap.profile() has loaded this. */
bool is_preloaded(void);

/* ---- endings.c ---- */

/* Whether the process may vanish now without having been killed. */
void expect_end(bool expected);

/* ---- sandbox.c ---- */

/* Whether this thread has a seccomp filter that optap itself has not. Safe in a signal handler. */
bool is_sandboxed(void);

/* For optap.profile(), whose recorder runs under this thread's filters. */
void accept_sandbox(void);

/* ---- python.c ---- */

/* If this program or library is CPython, has it announce itself when it starts. */
struct dl_phdr_info;
void recognise_python(const struct dl_phdr_info *library);

/* ---- settings.c: optap's variables, which the program can neither trip over nor lose ---- */

/* Takes the loader's entries out of the environment. Only the first call does anything. */
void hide_settings(void);

/* Puts back the variables that a parent dropped, for the probes and runtimes that are about to read them. */
EXPORT const char *optap_restore_settings(void);

/* As it was when the process started. Safe in a signal handler. */
const char *carried_setting(const char *name);

/* The environment's value, or else the carried one. */
const char *setting(const char *name);

/* How many pointers' worth of room `for_child` needs. Zero if the child is to be left alone. */
size_t room_for_child(char *const environment[]);

/* The same variables in the same places, and what brings in the watcher. Allocates nothing, as vfork demands. */
char **for_child(char *const environment[], char **room);
