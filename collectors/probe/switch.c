/* Pausing: the collector's switch, and the thread that makes probes follow it. */
#define _GNU_SOURCE
#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "background.h"
#include "recorder.h"

#define MAX_FOLLOWERS 8

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static optap_follower *followers[MAX_FOLLOWERS];
static int follower_count;

void optap_switch(struct optap_control *control, bool recording) {
    if (is_paused(LOAD(control->switches)) != recording) return;
    if (recording) {
        STORE(control->opened_ns, optap_now());
        STORE(control->closed_ns, INT64_MAX);
    }
    __atomic_fetch_add(&control->switches, 1, __ATOMIC_SEQ_CST);
    if (!recording) STORE(control->closed_ns, optap_now());
    syscall(SYS_futex, &control->switches, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

bool optap_attached(void) { return live_control() != NULL; }

bool optap_recording(void) { return recording_recorder() || optap_works_for_op(); }

bool optap_can_pause(void) {
    struct optap_control *control = live_control();
    return control && LOAD(control->switches);
}

/* After pthread_exit in main, this thread would keep the process alive for ever. */
static bool main_has_ended(void) {
    return readlink("/proc/self/exe", &(char){0}, 1) < 0 && access("/proc/self", F_OK) == 0;
}

static void *follow(void *unused) {
    pthread_setname_np(pthread_self(), "optap-switch");
    for (struct optap_control *control; (control = live_control()) && LOAD(control->switches) && !main_has_ended();) {
        pthread_mutex_lock(&lock);
        uint32_t switches = ACQUIRE(control->switches);
        if (switches != optap_followed)
            for (int i = 0; i < follower_count; i++) followers[i](!is_paused(switches));
        RELEASE(optap_followed, switches);
        pthread_mutex_unlock(&lock);
        /* The timeout is for noticing those ends. */
        syscall(SYS_futex, &control->switches, FUTEX_WAIT, switches, &(struct timespec){.tv_sec = 1}, NULL, 0);
    }
    pthread_mutex_lock(&lock);
    for (; follower_count; follower_count--) followers[follower_count - 1](optap_attached());
    RELEASE(optap_followed, 0);
    pthread_mutex_unlock(&lock);
    return unused;
}

void optap_follow_switch(optap_follower *follower) {
    struct optap_control *control = live_control();
    if (!control || !LOAD(control->switches)) return follower(control != NULL);
    int program_errno = errno;
    pthread_mutex_lock(&lock);
    if (!optap_followed && optap_start_thread(follow)) RELEASE(optap_followed, ACQUIRE(control->switches));
    int place = 0;
    while (place < follower_count && followers[place] != follower) place++;
    bool follows = optap_followed && place < MAX_FOLLOWERS;
    if (follows && place == follower_count) followers[follower_count++] = follower;
    if (!follows) optap_warn("a process could not start the thread that pauses its probes, so they cost more while paused");
    follower(!follows || !is_paused(optap_followed));
    pthread_mutex_unlock(&lock);
    errno = program_errno;
}

static void forget_followers(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    follower_count = 0;
    optap_followed = 0;
}

__attribute__((constructor)) static void handle_fork(void) { pthread_atfork(NULL, NULL, forget_followers); }
