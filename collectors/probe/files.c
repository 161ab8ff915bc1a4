/* The two files that a process shares with the collector. No descriptor of either stays open, since the program
 * may close or reuse any of them. */
#define _GNU_SOURCE
#include <poll.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "channel.h"
#include "recorder.h"

#define ANSWER_WAIT_MS 5000

OPTAP_EXPORT bool optap_watch_ending(uint32_t *word) __attribute__((weak)); /* the watcher's */

static void *map_file(int file, size_t bytes) {
    void *mapping = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    return mapping == MAP_FAILED ? NULL : mapping;
}

static int receive_file(int line) {
    while (poll(&(struct pollfd){line, POLLIN, 0}, 1, ANSWER_WAIT_MS) < 0 && errno == EINTR) continue;
    union passed_file passed;
    struct iovec byte = {&(char){0}, 1};
    struct msghdr message = {.msg_iov = &byte, .msg_iovlen = 1, .msg_control = &passed, .msg_controllen = sizeof passed};
    int file = -1;
    if (recvmsg(line, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) > 0 && CMSG_FIRSTHDR(&message))
        memcpy(&file, CMSG_DATA(&passed.header), sizeof file);
    return file;
}

/* Asking makes the program wait for optap, so it comes second. */
static int open_control(const char *address) {
    int file = open(address, O_RDWR | O_CLOEXEC);
    int line = file < 0 ? dial(address, WAITING_BRIEFLY) : -1;
    if (line < 0) return file;
    if (send_message(line, address, "control", "", -1)) file = receive_file(line);
    close(line);
    return file;
}

struct optap_control *optap_open_control(const char *address) {
    int file = open_control(address);
    if (file < 0) return NULL;
    struct optap_control *control = map_file(file, sizeof *control);
    close(file);
    if (!control || (control->version == OPTAP_RING_VERSION && optap_collector_alive(address))) return control;
    munmap(control, sizeof *control);
    return NULL;
}

/* Calls that a stopped collector does not answer would fill its queue, so the lock is tried first. */
bool optap_collector_alive(const char *address) {
    int file = open(address, O_RDONLY | O_CLOEXEC);
    if (file >= 0) {
        bool locked = flock(file, LOCK_SH | LOCK_NB) != 0;
        close(file);
        return locked;
    }
    int line = dial(address, WITHOUT_WAITING);
    if (line >= 0) close(line);
    return line >= 0 || errno != ECONNREFUSED;
}

/* The file is memory with no name. It fills no file system, and only the pages that are written exist. */
static struct optap_ring *map_new_ring(int file, uint32_t slots) {
    struct rlimit file_size; /* passing it would raise SIGXFSZ */
    if (flock(file, LOCK_EX) != 0 || getrlimit(RLIMIT_FSIZE, &file_size) != 0) return NULL;
    while (slots >= OPTAP_MIN_RING_SLOTS && ring_bytes(slots) > file_size.rlim_cur) slots /= 2;
    errno = EFBIG;
    if (slots < OPTAP_MIN_RING_SLOTS || ftruncate(file, (off_t)ring_bytes(slots)) != 0) return NULL;
    struct optap_ring *ring = map_file(file, ring_bytes(slots));
    if (!ring) return NULL;
    ring->capacity = slots;
    ring->usable = slots < OPTAP_FIRST_SLOTS ? slots : OPTAP_FIRST_SLOTS;
    return ring;
}

struct optap_ring *optap_create_ring(const char *address, uint32_t slots, int32_t rank, bool worker) {
    int file = create_memory_file("optap-ring");
    if (file < 0) return NULL;
    struct optap_ring *ring = map_new_ring(file, slots);
    if (ring) {
        ring->pid = getpid();
        ring->rank = rank;
        ring->worker = worker;
    }
    bool handed_over = ring && post(address, WAITING_BRIEFLY, "ring", "", file);
    int cause = errno;
    if (handed_over && optap_watch_ending) ring->forked = optap_watch_ending(&ring->must_go_on);
    if (ring && !handed_over) munmap(ring, ring_bytes(ring->capacity));
    close(file);
    errno = cause;
    return handed_over ? ring : NULL;
}
