/* Commands between their enqueue and their end.
 *
 * Their events are polled: after each wait, every few enqueues, and by a thread for when the program
 * does neither. Event callbacks would not do. They may run after clFinish has returned, and PoCL
 * never runs them for a command that failed. */
#define _GNU_SOURCE
#include <stdlib.h>

#include "background.h"
#include "layer.h"

#define MAX_PENDING (1 << 18)
#define MAX_SPARE 1024
#define ENQUEUES_PER_SWEEP 32
#define WATCH_INTERVAL_NS 50000000
#define IDLE_ROUNDS 10 /* then the thread ends, so that it cannot keep a process alive */
#define LOCK_PATIENCE_NS 2000000000

/* How many unfinished commands of an out-of-order queue a sweep looks past. Without a limit, a long
 * backlog would make every call slow. */
#define GLANCE 16
#define AFTER_WAIT 1024
#define TO_THE_END SIZE_MAX

struct list {
    struct command *first, *last;
    size_t count;
};

/* The pending commands of one queue. */
struct lane {
    struct lane *neighbor;
    uint32_t stream;
    struct list commands;
    struct progress progress;
};

/* Under tables_lock, so that an enqueue never waits for a sweep. */
static struct list arrivals, spare;
static size_t pending;
static bool watching;

/* Under sweep_lock, which is held while calling the driver. */
static pthread_mutex_t sweep_lock = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
static struct lane *lanes;

static bool stopped; /* the process is ending, and its driver with it */

static void append(struct list *list, struct command *command) {
    command->later = NULL;
    *(list->count++ ? &list->last->later : &list->first) = command;
    list->last = command;
}

static struct command *take_first(struct list *list) {
    if (!list->count) return NULL;
    struct command *command = list->first;
    list->first = command->later;
    list->count--;
    return command;
}

static void put_in_front(struct list *list, const struct list *front) {
    if (!front->count) return;
    front->last->later = list->count ? list->first : NULL;
    if (!list->count) list->last = front->last;
    list->first = front->first;
    list->count += front->count;
}

/* The holder may be stuck on a driver's lock which this thread holds, if it is in a callback. */
static bool lock_sweeps(void) {
    if (pthread_mutex_trylock(&sweep_lock) == 0) return true;
    struct timespec deadline = optap_deadline_in(LOCK_PATIENCE_NS);
    return pthread_mutex_timedlock(&sweep_lock, &deadline) == 0;
}

static struct lane *lane_of(uint32_t stream) {
    struct lane *lane = lanes;
    while (lane && lane->stream != stream) lane = lane->neighbor;
    if (lane || !(lane = malloc(sizeof *lane))) return lane;
    *lane = (struct lane){.neighbor = lanes, .stream = stream};
    return lanes = lane;
}

static void sort_arrivals(void) {
    pthread_mutex_lock(&tables_lock);
    struct list taken = arrivals;
    arrivals = (struct list){0};
    pthread_mutex_unlock(&tables_lock);
    for (struct lane *lane; taken.count && (lane = lane_of(taken.first->stream.number));)
        append(&lane->commands, take_first(&taken));
    if (!taken.count) return;
    pthread_mutex_lock(&tables_lock); /* no memory for a lane: the rest waits for a later sweep */
    put_in_front(&arrivals, &taken);
    pthread_mutex_unlock(&tables_lock);
}

static void let_go(struct list *ended) {
    if (!ended->count) return;
    for (struct command *command = ended->first; command; command = command->later) next.clReleaseEvent(command->event);
    pthread_mutex_lock(&tables_lock);
    __atomic_store_n(&pending, pending - ended->count, __ATOMIC_RELAXED);
    if (spare.count < MAX_SPARE) {
        put_in_front(&spare, ended);
        ended->count = 0;
    }
    pthread_mutex_unlock(&tables_lock);
    while (ended->count) free(take_first(ended));
}

static cl_int status_of(const struct command *command) {
    cl_int status;
    cl_int error = next.clGetEventInfo(command->event, CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof status, &status, NULL);
    return error == CL_SUCCESS ? status : error;
}

/* In an in-order queue, a complete command vouches for the end of all that were enqueued before its call began. */
static int64_t ended_until(const struct command *newest, uint32_t generation) {
    bool vouches = newest->stream.in_order && newest->generation == generation && status_of(newest) == CL_COMPLETE;
    return vouches ? newest->called_ns : 0;
}

/* Its status, with its times read if it is complete. Never asks for times early: a driver may tell the program of
 * that error. */
static cl_int examine(struct command *command, int64_t ended_until_ns) {
    if (command->returned_ns <= ended_until_ns && read_times(command)) return CL_COMPLETE;
    cl_int status = status_of(command);
    if (status == CL_COMPLETE) read_times(command);
    return status;
}

static void sweep_lane(struct lane *lane, size_t lookahead) {
    struct list running = {0};
    uint32_t generation = optap_generation();
    int64_t ended_until_ns = lane->commands.count > 1 ? ended_until(lane->commands.last, generation) : 0;
    for (bool more = true; more && lane->commands.count;) {
        struct command *complete[MAX_BATCH];
        size_t count = 0;
        struct list ended = {0};
        while (more && lane->commands.count && ended.count < MAX_BATCH) {
            struct command *command = take_first(&lane->commands);
            /* One from an earlier session was counted when that ended. */
            bool wanted = command->generation == generation;
            cl_int status = wanted ? examine(command, ended_until_ns) : CL_COMPLETE;
            append(status > CL_COMPLETE ? &running : &ended, command);
            if (status > CL_COMPLETE) {
                more = !command->stream.in_order && running.count < lookahead;
            } else if (status < CL_COMPLETE) {
                optap_drop_awaited(1);
                optap_warn("OpenCL commands that failed with status %d have no times, and count as dropped", status);
            } else if (wanted) {
                complete[count++] = command;
            }
        }
        if (count) {
            optap_await(-(int64_t)count);
            record_batch(complete, count, &lane->progress);
        }
        let_go(&ended);
    }
    put_in_front(&lane->commands, &running);
}

static void sweep(size_t lookahead) {
    if (current_call) return; /* the driver is at work further up this thread, perhaps under its locks */
    current_call = &(struct call){0}; /* what it calls on the layer's behalf is not the program's doing */
    sort_arrivals();
    for (struct lane **link = &lanes, *lane; (lane = *link);) {
        if (lane->commands.count) {
            sweep_lane(lane, lookahead);
            link = &lane->neighbor;
        } else { /* only now, so that a queue in steady use keeps its progress */
            *link = lane->neighbor;
            free(lane);
        }
    }
    current_call = NULL;
}

static bool any_pending(void) { return __atomic_load_n(&pending, __ATOMIC_RELAXED) != 0; }

void sweep_after_wait(void) {
    if (!any_pending() || !lock_sweeps()) return;
    sweep(AFTER_WAIT);
    pthread_mutex_unlock(&sweep_lock);
}

void sweep_if_free(void) {
    if (!any_pending() || pthread_mutex_trylock(&sweep_lock) != 0) return;
    sweep(GLANCE);
    pthread_mutex_unlock(&sweep_lock);
}

void sweep_everything(void) {
    if (!any_pending() || !lock_sweeps()) return;
    if (!__atomic_load_n(&stopped, __ATOMIC_RELAXED)) sweep(TO_THE_END);
    pthread_mutex_unlock(&sweep_lock);
}

static bool holds(cl_event event) {
    sort_arrivals();
    for (const struct lane *lane = lanes; lane; lane = lane->neighbor)
        for (const struct command *command = lane->commands.first; command; command = command->later)
            if (command->event == event) return true;
    return false;
}

cl_int count_event_references(cl_event event, size_t room, void *answer, size_t *answer_size) {
    bool locked, held;
    KEEPING_ERRNO(locked = lock_sweeps(), held = locked && holds(event));
    cl_int status = next.clGetEventInfo(event, CL_EVENT_REFERENCE_COUNT, room, answer, answer_size);
    if (status == CL_SUCCESS && answer && held) --*(cl_uint *)answer;
    if (locked) pthread_mutex_unlock(&sweep_lock);
    return status;
}

/* ---- The watching thread ---- */

static void *watch(void *unused) {
    pthread_setname_np(pthread_self(), "optap-opencl");
    for (int idle = 0; !__atomic_load_n(&stopped, __ATOMIC_RELAXED);) {
        nanosleep(&(struct timespec){.tv_nsec = WATCH_INTERVAL_NS}, NULL);
        pthread_mutex_lock(&tables_lock);
        idle = pending ? 0 : idle + 1;
        bool needed = watching = idle < IDLE_ROUNDS;
        pthread_mutex_unlock(&tables_lock);
        if (!needed) break;
        sweep_everything();
    }
    return unused;
}

/* When this returns, the thread is out of the driver and stays out. */
void stop_watching(void) {
    __atomic_store_n(&stopped, true, __ATOMIC_RELAXED);
    if (lock_sweeps()) pthread_mutex_unlock(&sweep_lock);
}

static void before_driver_exits(void) { KEEPING_ERRNO(sweep_everything(), stop_watching()); }

/* Exit handlers run in reverse, so one registered at the first command runs before the driver's. */
static void register_exit_handler(void) { atexit(before_driver_exits); }

static void start_watching(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_exit_handler);
    if (!optap_start_thread(watch))
        optap_warn("no thread could be started to watch OpenCL commands: they are recorded when the program waits");
}

void await_command(const struct command *command) {
    optap_await(1);
    pthread_mutex_lock(&tables_lock);
    struct command *copy = pending == MAX_PENDING ? NULL : spare.count ? take_first(&spare) : malloc(sizeof *copy);
    if (copy) {
        *copy = *command;
        append(&arrivals, copy);
        __atomic_store_n(&pending, pending + 1, __ATOMIC_RELAXED);
    }
    bool sweep_due = !copy || arrivals.count >= ENQUEUES_PER_SWEEP, was_watching = watching;
    watching = true;
    pthread_mutex_unlock(&tables_lock);
    if (!copy) {
        optap_drop_awaited(1);
        optap_warn("over %d OpenCL commands were unfinished at once, and further ones count as dropped", MAX_PENDING);
        next.clReleaseEvent(command->event);
    }
    if (!was_watching) start_watching();
    if (sweep_due) sweep_if_free();
}

/* For the end of an optap.profile() block. */
OPTAP_EXPORT void optap_opencl_flush(void) { KEEPING_ERRNO(sweep_everything()); }

/* The commands are the parent's to record. They are not freed: a sweep may have been halfway through them. */
void forget_commands_after_fork(void) {
    sweep_lock = (pthread_mutex_t)PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
    arrivals = (struct list){0};
    lanes = NULL;
    pending = 0;
    watching = false;
}
