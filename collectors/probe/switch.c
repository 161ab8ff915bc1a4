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
#include "step.h"

#define MAX_FOLLOWERS 8

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static optap_follower *followers[MAX_FOLLOWERS];
static int follower_count;
static int64_t held_until_ns, opened_ns;

enum { HELD_OFF = 1, HELD_ON };

void optap_switch(struct optap_control *control, bool recording) {
    uint32_t switches = LOAD(control->switches);
    if (is_paused(switches) != recording) return;
    if (recording) {
        STORE(control->opened_ns, optap_now());
        STORE(control->closed_ns, INT64_MAX);
    }
    if (!__atomic_compare_exchange_n(&control->switches, &switches, switches + 1, false, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED))
        return; /* another rank has done the same */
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

static void tell_followers(bool recording) {
    for (int i = 0; i < follower_count; i++) followers[i](recording);
}

static int64_t note_window(struct recorder *recorder, bool opens) {
    int64_t now_ns = optap_now();
    if (opens) opened_ns = now_ns;
    struct optap_scope_record edge = {
        .start_ns = opened_ns, .duration_ns = now_ns - opened_ns, .value = opens, .detail = OPTAP_WINDOW_EDGE};
    if (recorder && !optap_append(recorder, OPTAP_STEP, DEFINITION, &edge, sizeof edge)) count_dropped(recorder);
    return now_ns;
}

static void *follow(void *unused) {
    pthread_setname_np(pthread_self(), "optap-switch");
    for (struct optap_control *control; (control = live_control()) && LOAD(control->switches) && !main_has_ended();) {
        pthread_mutex_lock(&lock);
        uint32_t switches = ACQUIRE(control->switches);
        bool lapses = optap_held && optap_now() > held_until_ns; /* the steps have stopped, or this one is very long */
        if (lapses || (!optap_held && switches != optap_followed)) tell_followers(!is_paused(switches));
        if (lapses && optap_held == HELD_ON) note_window(current_recorder(), false);
        RELEASE(optap_followed, switches);
        if (lapses) RELEASE(optap_held, 0);
        pthread_mutex_unlock(&lock);
        /* The timeout is for noticing those ends. */
        syscall(SYS_futex, &control->switches, FUTEX_WAIT, switches, &(struct timespec){.tv_sec = 1}, NULL, 0);
    }
    pthread_mutex_lock(&lock);
    for (; follower_count; follower_count--) followers[follower_count - 1](optap_attached());
    RELEASE(optap_followed, 0);
    RELEASE(optap_held, 0);
    pthread_mutex_unlock(&lock);
    return unused;
}

static void start_following(struct optap_control *control) {
    if (!optap_followed && optap_start_thread(follow)) RELEASE(optap_followed, ACQUIRE(control->switches));
}

int64_t optap_hold_switch(struct recorder *recorder, bool recording, int64_t until_ns) {
    struct optap_control *control = recorder->control;
    int64_t now_ns = optap_now();
    pthread_mutex_lock(&lock);
    start_following(control);
    if (now_ns > LOAD(control->stepping_until_ns)) STORE(control->stepping_since_ns, now_ns);
    if (until_ns > LOAD(control->stepping_until_ns)) RELEASE(control->stepping_until_ns, until_ns);
    held_until_ns = until_ns;
    uint32_t before = optap_held, wanted = recording ? HELD_ON : HELD_OFF;
    if (before != wanted) {
        if (recording) now_ns = note_window(recorder, true);
        tell_followers(recording);
        RELEASE(optap_held, wanted);
        optap_switch(control, recording); /* for processes that have no steps, such as a loader's workers */
        if (before == HELD_ON) now_ns = note_window(recorder, false);
    }
    pthread_mutex_unlock(&lock);
    return now_ns;
}

void optap_follow_switch(optap_follower *follower) {
    struct optap_control *control = live_control();
    if (!control || !LOAD(control->switches)) return follower(control != NULL);
    int program_errno = errno;
    pthread_mutex_lock(&lock);
    start_following(control);
    int place = 0;
    while (place < follower_count && followers[place] != follower) place++;
    bool follows = optap_followed && place < MAX_FOLLOWERS;
    if (follows && place == follower_count) followers[follower_count++] = follower;
    if (!follows) optap_warn("a process could not start the thread that pauses its probes, so they cost more while paused");
    follower(!follows || !is_paused(optap_held ? optap_held : optap_followed));
    pthread_mutex_unlock(&lock);
    errno = program_errno;
}

static void forget_followers(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    follower_count = 0;
    optap_followed = optap_held = 0;
}

__attribute__((constructor)) static void handle_fork(void) { pthread_atfork(NULL, NULL, forget_followers); }
