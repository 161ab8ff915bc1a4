/* Attaching a process to a session, and what fork, exit and detach do to it. */
#define _GNU_SOURCE
#include "recorder.h"

#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "channel.h"
#include "rank.h"

#define TEXT_TABLE_BYTES ((TEXT_ENTRIES + RECENT_TEXTS) * sizeof(struct text_entry))
#define MESSAGES_REMEMBERED 64

struct recorder *optap_active;
uint32_t optap_followed, optap_held;
optap_handover_finder *optap_find_handover;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t once = PTHREAD_ONCE_INIT;
static char address[PATH_MAX];
static bool attached; /* the ring itself is made at the first record, since most forks only exec */
static uint32_t generation = 1;
static pid_t worker;
static struct optap_control *session_control; /* a forked child keeps it */
static uint64_t said[MESSAGES_REMEMBERED];    /* hashes, since a hook may say the same at every call */

static void *map_zeros(void *place, size_t bytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (place ? MAP_FIXED : 0);
    void *mapping = mmap(place, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    return mapping == MAP_FAILED ? NULL : mapping;
}

static void leave_message(const char *kind, const char *message) {
    uint64_t hash = hash_bytes(message, strlen(message)), *place = &said[hash % MESSAGES_REMEMBERED];
    if (*place != hash) post(address, WAITING_BRIEFLY, kind, message, -1);
    *place = hash;
}

static struct optap_control *map_control(void) {
    if (!session_control) RELEASE(session_control, optap_open_control(address));
    return session_control;
}

static struct recorder *create_recorder(void) {
    struct optap_control *control = map_control();
    if (!control || !LOAD(control->recording)) return NULL;
    struct optap_ring *ring = optap_create_ring(address, control->ring_slots, rank_from_environment(), getpid() == worker);
    if (!ring && errno == ECONNREFUSED) {
        STORE(control->recording, optap_collector_alive(address));
        if (!LOAD(control->recording)) return NULL;
    }
    if (!ring) {
        char message[256];
        snprintf(message, sizeof message, "a process could not create its ring, so its records are dropped: %m");
        leave_message("warning", message);
        ring = map_zeros(NULL, ring_bytes(0));
    }
    struct recorder *recorder = ring ? calloc(1, sizeof *recorder) : NULL;
    if (recorder) {
        recorder->control = control;
        recorder->ring = ring;
        recorder->capacity = ring->capacity;
        recorder->generation = generation;
        recorder->address = strdup(address);
        recorder->texts = map_zeros(NULL, TEXT_TABLE_BYTES);
        recorder->next_text = 1;
        for (int source = 0; source < STEP_SOURCES; source++) recorder->step_start_ns[source] = optap_now();
        if (recorder->address && recorder->texts) return recorder;
    }
    leave_message("unrecorded", "a process had no memory left for the probe, and is not recorded");
    return NULL;
}

/* Zeros take the place of each mapping, so scopes and threads that still point there do no harm. */
static void retire_recorder(void) {
    struct recorder *recorder = __atomic_exchange_n(&optap_active, NULL, __ATOMIC_ACQ_REL);
    FETCH_ADD(generation, 1);
    memset(said, 0, sizeof said);
    if (!recorder) return;
    map_zeros(recorder->ring, ring_bytes(recorder->capacity));
    map_zeros(recorder->texts, TEXT_TABLE_BYTES);
}

static void before_fork(void) { pthread_mutex_lock(&lock); }
static void after_fork_in_parent(void) { pthread_mutex_unlock(&lock); }

static void after_fork_in_child(void) {
    retire_recorder();
    pthread_mutex_unlock(&lock);
}

static void set_address(const char *path) {
    bool usable = path && *path && strlen(path) < sizeof address;
    if (usable) strcpy(address, path);
    STORE(attached, usable);
}

static void initialize_once(void) {
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
    set_address(getenv("OPTAP_RINGS"));
}

/* Also called on demand, since a hook can run before this library's constructor. */
__attribute__((constructor)) static void initialize(void) { pthread_once(&once, initialize_once); }

__attribute__((destructor)) static void note_exit(void) {
    struct recorder *recorder = ACQUIRE(optap_active);
    if (recorder) STORE(recorder->ring->exited, 1);
}

struct recorder *optap_open_recorder(void) {
    initialize();
    if (!LOAD(attached)) return NULL;
    int program_errno = errno;
    pthread_mutex_lock(&lock);
    struct recorder *recorder = LOAD(optap_active);
    if (!recorder && attached) {
        recorder = create_recorder();
        RELEASE(optap_active, recorder);
        STORE(attached, recorder != NULL);
    }
    pthread_mutex_unlock(&lock);
    errno = program_errno;
    return recorder;
}

struct optap_control *optap_map_control(void) {
    struct optap_control *control = ACQUIRE(session_control);
    if (control) return control;
    initialize();
    if (!LOAD(attached)) return NULL;
    int program_errno = errno;
    pthread_mutex_lock(&lock);
    control = attached ? map_control() : NULL;
    STORE(attached, control != NULL);
    pthread_mutex_unlock(&lock);
    errno = program_errno;
    return control;
}

void optap_attach(const char *path) {
    initialize();
    int program_errno = errno;
    pthread_mutex_lock(&lock);
    retire_recorder();
    struct optap_control *control = __atomic_exchange_n(&session_control, NULL, __ATOMIC_ACQ_REL);
    if (control) map_zeros(control, sizeof *control);
    set_address(path);
    pthread_mutex_unlock(&lock);
    errno = program_errno;
}

void optap_detach(void) {
    note_exit();
    optap_attach(NULL);
}

void optap_reread_rank(void) {
    struct recorder *recorder = ACQUIRE(optap_active);
    if (recorder) STORE(recorder->ring->rank, rank_from_environment());
}

void optap_note_worker(void) {
    pthread_mutex_lock(&lock);
    worker = getpid();
    if (optap_active) STORE(optap_active->ring->worker, 1);
    pthread_mutex_unlock(&lock);
}

uint32_t optap_generation(void) { return LOAD(generation); }

void optap_count_dropped(uint64_t records) {
    struct recorder *recorder = current_recorder();
    if (recorder) FETCH_ADD(recorder->control->dropped, records);
}

void optap_await(int64_t records) {
    struct recorder *recorder = current_recorder();
    if (recorder) FETCH_ADD(recorder->ring->awaited, records);
}

static void tell_collector(const char *kind, const char *message) {
    initialize();
    int program_errno = errno;
    pthread_mutex_lock(&lock);
    if (attached) leave_message(kind, message);
    pthread_mutex_unlock(&lock);
    errno = program_errno;
}

void optap_note_loaded(enum optap_runtime runtime) { tell_collector("runtime", (char[]){(char)('0' + runtime), 0}); }

static void tell_formatted(const char *kind, const char *format, va_list arguments) {
    int program_errno = errno;
    char message[1024];
    vsnprintf(message, sizeof message, format, arguments);
    tell_collector(kind, message);
    errno = program_errno;
}

void optap_warn(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    tell_formatted("warning", format, arguments);
    va_end(arguments);
}

void optap_warn_unrecorded(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    tell_formatted("unrecorded", format, arguments);
    va_end(arguments);
}

void optap_post(const char *collector, const char *kind, const char *message) {
    post(collector, WAITING_BRIEFLY, kind, message, -1);
}
