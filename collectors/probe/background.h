/* For probes that call a runtime from a thread of their own. Define _GNU_SOURCE first. */
#pragma once

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

/* Detached, and with every signal blocked, since the program's signals are for its own threads. */
static inline bool optap_start_thread(void *(*run)(void *)) {
    sigset_t all, programs;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &programs);
    pthread_t thread;
    bool started = pthread_create(&thread, NULL, run, NULL) == 0;
    if (started) pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &programs, NULL);
    return started;
}

/* For a timed wait of pthread's, which goes by the wall clock. */
static inline struct timespec optap_deadline_in(int64_t ns) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    ns += now.tv_nsec;
    return (struct timespec){now.tv_sec + ns / 1000000000, ns % 1000000000};
}

/* Whether main has called pthread_exit and the program's other threads have ended, so that the process now lives
 * only for the caller. A main thread that has ended stays among the tasks, but loses its link to the executable. */
static inline bool optap_is_last_thread(void) {
    struct stat tasks; /* has two links, and one for each task */
    return stat("/proc/self/task", &tasks) == 0 && tasks.st_nlink <= 4 && readlink("/proc/self/exe", &(char){0}, 1) < 0;
}

/* Keeps the library that has `function` in memory, even if the program closes it. Takes the loader's lock. */
static inline void optap_keep_loaded(void *function) {
    Dl_info library;
    if (dladdr(function, &library) && !dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE)) dlerror();
}
