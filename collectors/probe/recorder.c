/* Attaching a process to a session: its ring file, and what fork, exit and detach do to it. */
#define _GNU_SOURCE
#include "recorder.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#define TEXT_TABLE_BYTES (TEXT_ENTRIES * sizeof(struct text_entry))

struct recorder *optap_active;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t once = PTHREAD_ONCE_INIT;
static char directory[PATH_MAX - 64];
static bool attached; /* the ring itself is made at the first record, since most forks only exec */
static uint32_t generation = 1;
static pid_t worker;
static struct optap_control *ringless_control; /* a forked child keeps it */

static int open_in(const char *folder, const char *name, int flags) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return open(path, flags | O_CLOEXEC, 0600);
}

static void *map_zeros(void *address, size_t bytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
    void *mapping = mmap(address, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    return mapping == MAP_FAILED ? NULL : mapping;
}

static void *map_file(int file, size_t bytes) {
    void *mapping = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    return mapping == MAP_FAILED ? NULL : mapping;
}

/* A symbolic link holds the message: making one is atomic, and fails for a repeat. */
static void leave_message(const char *kind, const char *message) {
    char path[PATH_MAX];
    unsigned long long hash = optap_hash_bytes(message, strlen(message));
    snprintf(path, sizeof path, "%s/%s-%016llx", directory, kind, hash);
    if (symlink(message, path) != 0) return;
}

static int32_t rank_from_environment(void) {
    static const char *const variables[] = {"RANK",     "OPTAP_RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK",
                                            "PMI_RANK", "PMIX_RANK",  "SLURM_PROCID"};
    for (size_t i = 0; i < sizeof variables / sizeof *variables; i++) {
        const char *text = getenv(variables[i]);
        if (!text || !*text) continue;
        char *end;
        long rank = strtol(text, &end, 10);
        if (!*end && rank >= 0 && rank <= INT32_MAX) return (int32_t)rank;
    }
    return 0;
}

static size_t ring_bytes(uint32_t slots) { return sizeof(struct optap_ring) + slots * sizeof(struct optap_slot); }

/* Allocated up front, because touching a page that a full tmpfs cannot supply is a SIGBUS. */
static uint32_t allocate_slots(int file, uint32_t slots) {
    struct rlimit file_size; /* passing it would raise SIGXFSZ */
    if (getrlimit(RLIMIT_FSIZE, &file_size) != 0) return 0;
    for (; slots >= OPTAP_MIN_RING_SLOTS; slots /= 2) {
        errno = ring_bytes(slots) > file_size.rlim_cur ? EFBIG : EINTR;
        while (errno == EINTR) errno = posix_fallocate(file, 0, (off_t)ring_bytes(slots));
        if (errno == 0) return slots;
    }
    return 0;
}

/* No descriptor stays open: the program may close or reuse any of them. */
static bool create_ring(struct recorder *recorder) {
    char draft[PATH_MAX], path[PATH_MAX];
    uint32_t number = FETCH_ADD(recorder->control->next_ring, 1);
    snprintf(draft, sizeof draft, "%s/draft-%u", directory, number);
    snprintf(path, sizeof path, "%s/ring-%u", directory, number);
    int file = open(draft, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (file < 0) return false;
    uint32_t slots = flock(file, LOCK_EX) == 0 ? allocate_slots(file, recorder->control->ring_slots) : 0;
    struct optap_ring *ring = slots ? map_file(file, ring_bytes(slots)) : NULL;
    int cause = errno;
    close(file);
    if (!ring) {
        unlink(draft);
        errno = cause;
        return false;
    }
    ring->capacity = slots;
    ring->pid = getpid();
    ring->rank = rank_from_environment();
    ring->worker = ring->pid == worker;
    if (rename(draft, path) != 0) {
        munmap(ring, ring_bytes(slots));
        return false;
    }
    recorder->ring = ring;
    recorder->capacity = slots;
    return true;
}

static struct optap_control *map_control(void) {
    int file = open_in(directory, "control", O_RDWR);
    if (file < 0) return NULL;
    struct optap_control *control = map_file(file, sizeof *control);
    close(file);
    if (!control) return NULL;
    /* A ring that nobody will drain or remove would only take memory. */
    if (control->version == OPTAP_RING_VERSION && LOAD(control->recording) && optap_collector_alive(directory))
        return control;
    munmap(control, sizeof *control);
    return NULL;
}

static struct recorder *create_recorder(void) {
    struct optap_control *control = map_control();
    struct recorder *recorder = control ? calloc(1, sizeof *recorder) : NULL;
    if (!recorder) return NULL;
    recorder->control = control;
    recorder->generation = generation;
    recorder->directory = strdup(directory);
    recorder->texts = map_zeros(NULL, TEXT_TABLE_BYTES);
    recorder->next_text = 1;
    if (!create_ring(recorder)) {
        char message[256];
        snprintf(message, sizeof message, "a process could not create its ring, so its records are dropped: %m");
        leave_message("warning", message);
        recorder->ring = map_zeros(NULL, ring_bytes(0));
    }
    recorder->ring_bytes = ring_bytes(recorder->capacity);
    for (int source = 0; source < STEP_SOURCES; source++) recorder->step_start_ns[source] = optap_now();
    if (recorder->directory && recorder->texts && recorder->ring) return recorder;
    leave_message("warning", "a process had no memory left for the probe, and is not recorded");
    return NULL;
}

/* Zeros take the place of each mapping, so scopes and threads that still point there do no harm. */
static void retire_recorder(void) {
    struct recorder *recorder = __atomic_exchange_n(&optap_active, NULL, __ATOMIC_ACQ_REL);
    FETCH_ADD(generation, 1);
    if (!recorder) return;
    map_zeros(recorder->control, sizeof *recorder->control);
    map_zeros(recorder->ring, recorder->ring_bytes);
    map_zeros(recorder->texts, TEXT_TABLE_BYTES);
}

static void before_fork(void) { pthread_mutex_lock(&lock); }
static void after_fork_in_parent(void) { pthread_mutex_unlock(&lock); }

static void after_fork_in_child(void) {
    retire_recorder();
    pthread_mutex_unlock(&lock);
}

static void set_directory(const char *path) {
    bool usable = path && *path && strlen(path) < sizeof directory;
    if (usable) strcpy(directory, path);
    STORE(attached, usable);
}

static void initialize_once(void) {
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
    set_directory(getenv("OPTAP_RINGS"));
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
    struct optap_control *control = ACQUIRE(ringless_control);
    if (control) return control;
    initialize();
    if (!LOAD(attached)) return NULL;
    int program_errno = errno;
    pthread_mutex_lock(&lock);
    if (!ringless_control && attached) {
        RELEASE(ringless_control, map_control());
        STORE(attached, ringless_control != NULL);
    }
    control = ringless_control;
    pthread_mutex_unlock(&lock);
    errno = program_errno;
    return control;
}

void optap_attach(const char *path) {
    initialize();
    int program_errno = errno;
    pthread_mutex_lock(&lock);
    retire_recorder();
    struct optap_control *control = __atomic_exchange_n(&ringless_control, NULL, __ATOMIC_ACQ_REL);
    if (control) map_zeros(control, sizeof *control);
    set_directory(path);
    pthread_mutex_unlock(&lock);
    errno = program_errno;
}

void optap_detach(void) {
    note_exit();
    optap_attach(NULL);
}

bool optap_collector_alive(const char *folder) {
    int file = open_in(folder, "control", O_RDONLY);
    if (file < 0) return errno != ENOENT;
    bool locked = flock(file, LOCK_SH | LOCK_NB) != 0;
    close(file);
    return locked;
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

void optap_warn(const char *format, ...) {
    int program_errno = errno;
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    tell_collector("warning", message);
    errno = program_errno;
}
