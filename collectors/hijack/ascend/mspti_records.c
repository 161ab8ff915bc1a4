/* Joins msPTI's records to their launches, which add what it cannot know: the op, the call and the block count.
 * While its records are in doubt, launches are timed by events too, and each gets one row either way. */
#define _GNU_SOURCE
#include "../clock.h"
#include "background.h"
#include "mspti.h"

#define MAX_LAUNCHES 65536 /* outstanding; an older one keeps the times it has */
#define MAX_CORRELATIONS (4 * MAX_LAUNCHES)
#define TURN_WAIT_NS 5000000
#define GRAPH_WAIT_NS 5000000000
#define DOUBT_NS 1000000000 /* this long, or this many launches, with no record */
#define DOUBT_LAUNCHES 4096
#define SILENT_LAUNCHES (MAX_LAUNCHES / 2) /* far more than a device's queues hold */
#define OUR_CORRELATIONS 4                 /* the last custom kind, which a program is least likely to use */

/* The records of mspti_activity.h. Times are CLOCK_REALTIME, and texts last as long as the library. */

struct __attribute__((packed)) kernel_activity {
    uint32_t kind;
    uint64_t start, end;
    uint32_t device, stream;
    uint64_t correlation;
    const char *type, *name;
};

struct __attribute__((packed)) communication_activity {
    uint32_t kind, dtype;
    uint64_t count;
    uint32_t device, stream;
    uint64_t start, end;
    const char *algorithm, *name, *group;
    uint64_t correlation;
};

struct __attribute__((packed)) correlation_activity {
    uint32_t kind, external_kind;
    uint64_t external_id, correlation;
};

/* Either of the first two. */
struct report {
    enum { NO_REPORT, OF_KERNEL, OF_COLLECTIVE } kind;
    enum optap_engine engine;
    uint32_t device, stream;
    uint64_t start, end;
    const char *name, *group;
    int64_t bytes;
};

struct launch {
    enum { UNUSED, IN_FLIGHT, OWED, REPORTED, GIVEN_UP } state;
    bool overlapped; /* another thread launched meanwhile, so its record may carry this id too */
    bool awaits_events;
    struct report early; /* a quick kernel can be reported before its launch has returned */
    struct task task;
};

/* What has been launched since the last record. */
static struct silence {
    bool ever_reported;
    uint64_t after_id, launches;
    int64_t first_launch_ns, first_finish_ns;
} silence;

/* msPTI has one stack of correlation ids for all threads, so launches take turns. */
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards the rest; never held across a call to msPTI */
static struct launch *launches;
static struct correlation_activity *correlations;
static uint64_t *without_turn; /* their ids, oldest first: a record finds these by its stream */
static size_t without_turn_count, in_flight_without_turn;
static uint64_t last_id, id_with_turn, owed;
static uint32_t generation;
static int64_t graph_seen_ns; /* when a replay was last launched, or seen to end */
static bool closing, closed;
static optap_device device;        /* the only one: see keep_mspti_to_one_device */
static int64_t device_number = -1; /* msPTI's for it, which ASCEND_RT_VISIBLE_DEVICES does not change */
static struct optap_clock wall_clock;

bool mspti_has_collectives;

bool open_launch_table(void) {
    launches = calloc(MAX_LAUNCHES, sizeof *launches);
    correlations = calloc(MAX_CORRELATIONS, sizeof *correlations);
    without_turn = calloc(MAX_LAUNCHES, sizeof *without_turn);
    return launches && correlations && without_turn;
}

/* What an earlier session was owed, it has counted. */
static void forget_old_debts(void) {
    if (generation != optap_generation()) generation = optap_generation(), owed = 0;
}

static struct launch *launch_with(uint64_t id) {
    struct launch *launch = &launches[id % MAX_LAUNCHES];
    return id && launch->task.mspti_id == id && launch->task.generation == generation ? launch : NULL;
}

static bool is_unanswered(const struct launch *launch) {
    return launch && (launch->state == OWED || (launch->state == IN_FLIGHT && !launch->early.kind));
}

static bool is_described(const struct launch *launch) {
    return launch->state == IN_FLIGHT ? launch->task.is_group : launch->state != UNUSED;
}

/* How many kernels a graph has is unknown, so it owes no record. */
static void count_debt(const struct launch *launch, int change) {
    if (launch->task.kind == GRAPH) return;
    owed += (uint64_t)change;
    optap_await(change);
}

static void give_up_on(struct launch *launch) {
    const struct task *task = &launch->task;
    if (task->kind != GRAPH || task->mspti_id > silence.after_id) optap_record_work(&task->work);
    launch->state = GIVEN_UP;
    count_debt(launch, -1);
}

/* ---- Records ---- */

static bool is_of_our_device(const struct report *report) {
    return device && (device_number < 0 || device_number == report->device);
}

static void deliver_report(const struct report *report, struct launch *launch) {
    struct optap_kernel_record kernel = {.origin = OPTAP_NO_ORIGIN, .stream = report->stream};
    if (launch) kernel = launch->task.work.kernel;
    else kernel.device = is_of_our_device(report) ? device : OPTAP_DEVICE(OPTAP_RUNTIME_ASCEND, report->device);
    if (launch && launch->task.is_group) kernel.stream = report->stream;
    if (report->name && *report->name) kernel.name = optap_intern_string(report->name);
    else if (!launch) kernel.name = optap_intern_string(OPTAP_UNNAMED_KERNEL);
    if (report->engine) kernel.engine = report->engine;
    kernel.communication |= report->kind == OF_COLLECTIVE;
    if (!kernel.origin.group && report->group && *report->group) {
        kernel.origin.group = optap_intern_string(report->group);
        kernel.origin.bytes = report->bytes;
    }
    kernel.timing = OPTAP_TIMING_DEVICE;
    kernel.start_ns = report->start ? optap_clock_to_host(&wall_clock, report->start) : 0;
    kernel.duration_ns = (int64_t)(report->end - report->start);
    optap_record_kernel(&kernel);
    if (!launch || launch->state != OWED) return;
    launch->state = REPORTED;
    count_debt(launch, -1);
}

static bool is_same_kind(const struct report *report, const struct launch *launch) {
    return (report->kind == OF_COLLECTIVE) == (launch->task.kind == COLLECTIVE);
}

static bool fits(const struct report *report, const struct launch *launch) {
    return is_same_kind(report, launch) && launch->task.work.kernel.stream == report->stream &&
           is_of_our_device(report);
}

static void forget_without_turn(size_t place) {
    memmove(&without_turn[place], &without_turn[place + 1], (--without_turn_count - place) * sizeof *without_turn);
}

/* A stream runs its tasks in order. */
static struct launch *take_oldest_without_turn(const struct report *report) {
    for (size_t i = 0; i < without_turn_count;) {
        struct launch *launch = launch_with(without_turn[i]);
        bool waiting = is_unanswered(launch), found = waiting && fits(report, launch);
        if (found || !waiting) forget_without_turn(i);
        else i++;
        if (found) return launch;
    }
    return NULL;
}

static void take_report(const struct report *report, uint64_t correlation) {
    struct correlation_activity *link = &correlations[correlation % MAX_CORRELATIONS];
    uint64_t id = link->correlation == correlation ? link->external_id : 0;
    if (id) link->external_id = 0; /* each replay of a graph repeats the numbers from its capture */
    struct launch *launch = launch_with(id);
    if (!id || (launch && launch->overlapped && !(is_unanswered(launch) && fits(report, launch)))) {
        struct launch *other = take_oldest_without_turn(report);
        if (other || !launch || (launch->task.kind != COLLECTIVE && !fits(report, launch))) launch = other, id = 0;
    }
    if (launch) device_number = report->device;
    if (is_of_our_device(report)) silence = (struct silence){.ever_reported = true, .after_id = last_id};
    if (id && !launch) return; /* it has had its row, or its session has ended */
    if (launch && launch->state == GIVEN_UP) return;
    if (launch && !is_same_kind(report, launch)) {
        if (report->kind == OF_KERNEL) return; /* a part of the collective, whose row covers it */
        launch = NULL;
    }
    if (launch && launch->state == IN_FLIGHT && !launch->early.kind) launch->early = *report;
    else deliver_report(report, launch && is_described(launch) ? launch : NULL);
}

static enum optap_engine engine_of_type(const char *type) {
    if (!type) return OPTAP_ENGINE_UNKNOWN;
    return strstr(type, "MIX")      ? OPTAP_ENGINE_MIXED
           : strstr(type, "AIVEC")  ? OPTAP_ENGINE_AI_VECTOR
           : strstr(type, "AICPU")  ? OPTAP_ENGINE_AI_CPU
           : strstr(type, "AICORE") ? OPTAP_ENGINE_AI_CORE
                                    : OPTAP_ENGINE_UNKNOWN;
}

static int64_t bytes_of(const struct communication_activity *collective) {
    static const uint8_t by_dtype[] = {1, 2, 4, 2, 4, 8, 8, 1, 2, 4, 8, 2, 16, 0, 1, 1, 1, 1};
    unsigned each = collective->dtype < sizeof by_dtype ? by_dtype[collective->dtype] : 0;
    return each && collective->count ? (int64_t)(collective->count * each) : -1;
}

static void take_activity(const void *activity) {
    const struct correlation_activity *link = activity;
    const struct kernel_activity *kernel = activity;
    const struct communication_activity *collective = activity;
    HOLD(lock);
    if (closed) return;
    forget_old_debts();
    if (link->kind == KIND_CORRELATION && link->external_kind == OUR_CORRELATIONS)
        correlations[link->correlation % MAX_CORRELATIONS] = *link;
    if (link->kind == KIND_KERNEL)
        take_report(&(struct report){OF_KERNEL, engine_of_type(kernel->type), kernel->device, kernel->stream,
                                     kernel->start, kernel->end, kernel->name, NULL, -1},
                    kernel->correlation);
    if (link->kind == KIND_COMMUNICATION)
        take_report(&(struct report){OF_COLLECTIVE, OPTAP_ENGINE_LINK, collective->device, collective->stream,
                                     collective->start, collective->end, collective->name, collective->group,
                                     bytes_of(collective)},
                    collective->correlation);
}

static void read_wall_clock(void) {
    HOLD(lock);
    int64_t before_ns = optap_now();
    struct timespec wall = optap_deadline_in(0);
    optap_clock_observe(&wall_clock, before_ns, (uint64_t)(wall.tv_sec * 1000000000 + wall.tv_nsec), optap_now());
}

void read_records(uint8_t *buffer, size_t used) {
    read_wall_clock();
    void *activity;
    /* Always to the end, which is what rewinds msPTI's cursor. */
    while (OPTAP_CALL_ORIGINAL(msptiActivityGetNextRecord, (uint8_t *, size_t, void **), buffer, used, &activity) == 0)
        take_activity(activity);
}

/* ---- Launches ---- */

/* The turn's holder may be stuck on a full queue, and is waited for only briefly and once. */
static bool take_turn(void) {
    {
        HOLD(lock);
        if (id_with_turn && launches[id_with_turn % MAX_LAUNCHES].overlapped) return false;
    }
    struct timespec deadline = optap_deadline_in(TURN_WAIT_NS);
    return pthread_mutex_timedlock(&turn, &deadline) == 0;
}

/* msPTI passes over a collective that needs no task, as in a group of one, and never says that a replay has ended. */
static bool is_in_doubt(const struct task *task) {
    return closing || task->kind != KERNEL || !silence.ever_reported || silence.launches > DOUBT_LAUNCHES ||
           (silence.launches && optap_now() - silence.first_launch_ns > DOUBT_NS);
}

static bool add_launch(struct task *task) {
    HOLD(lock);
    forget_old_debts();
    struct launch *launch = &launches[++last_id % MAX_LAUNCHES];
    if (launch->state == OWED && launch->task.generation == generation) give_up_on(launch);
    task->mspti_id = last_id;
    device = task->work.kernel.device;
    *launch = (struct launch){.state = IN_FLIGHT, .task = *task};
    if (task->has_turn) {
        id_with_turn = last_id;
        launch->overlapped = in_flight_without_turn > 0;
    } else if (task->kind != GRAPH) {
        if (id_with_turn) launches[id_with_turn % MAX_LAUNCHES].overlapped = true;
        if (without_turn_count == MAX_LAUNCHES) forget_without_turn(0);
        without_turn[without_turn_count++] = last_id;
        in_flight_without_turn++;
    }
    return is_in_doubt(task);
}

bool begin_mspti(struct task *task) {
    task->work.kernel.device = this_device();
    task->work.kernel.stream = read_stream_id(task->stream);
    task->has_turn = task->kind != GRAPH && take_turn();
    bool in_doubt = add_launch(task);
    if (task->has_turn)
        OPTAP_CALL_ORIGINAL(msptiActivityPushExternalCorrelationId, (int, uint64_t), OUR_CORRELATIONS, task->mspti_id);
    return in_doubt;
}

static bool complete_launch(const struct task *task, bool enqueued) {
    HOLD(lock);
    forget_old_debts();
    if (task->has_turn) id_with_turn = 0;
    else if (task->kind != GRAPH) in_flight_without_turn--;
    struct launch *launch = launch_with(task->mspti_id);
    if (!launch && enqueued && task->generation == generation) optap_record_work(&task->work); /* it took too long */
    if (!launch) return false;
    launch->state = enqueued ? OWED : UNUSED;
    if (!enqueued) {
        if (launch->early.kind) deliver_report(&launch->early, NULL);
        return false;
    }
    launch->task = *task;
    launch->awaits_events = task->events != NULL;
    count_debt(launch, 1);
    if (task->kind == GRAPH) graph_seen_ns = optap_now();
    if (launch->early.kind) deliver_report(&launch->early, launch);
    else if (closed && !launch->awaits_events) give_up_on(launch);
    else if (task->kind != COLLECTIVE && silence.launches++ == 0) silence.first_launch_ns = optap_now();
    return silence.launches >= SILENT_LAUNCHES;
}

bool end_mspti(struct task *task, bool enqueued) {
    uint64_t popped;
    if (task->has_turn)
        OPTAP_CALL_ORIGINAL(msptiActivityPopExternalCorrelationId, (int, uint64_t *), OUR_CORRELATIONS, &popped);
    bool overdue = complete_launch(task, enqueued);
    if (task->has_turn) pthread_mutex_unlock(&turn);
    return overdue;
}

void keep_event_times(const struct task *task) {
    HOLD(lock);
    forget_old_debts();
    struct launch *launch = launch_with(task->mspti_id);
    if (!launch || launch->state != OWED) return;
    launch->task = *task;
    launch->awaits_events = false;
    if (task->kind == GRAPH) graph_seen_ns = optap_now();
    /* A graph may hold no kernel. */
    bool must_be_reported = task->kind == KERNEL || (task->kind == GRAPH && !silence.ever_reported);
    if (closed || (task->kind == COLLECTIVE && !mspti_has_collectives)) give_up_on(launch);
    else if (must_be_reported && task->work.kernel.timing == OPTAP_TIMING_EVENT && task->mspti_id > silence.after_id)
        silence.first_finish_ns = silence.first_finish_ns ?: optap_now();
}

/* ---- What has not come ---- */

void doubt_later_launches(void) {
    HOLD(lock);
    closing = true;
}

uint64_t count_owed(void) {
    HOLD(lock);
    forget_old_debts();
    return owed;
}

bool graph_kernels_may_come(void) {
    HOLD(lock);
    return graph_seen_ns && optap_now() - graph_seen_ns < GRAPH_WAIT_NS;
}

bool is_silent(int64_t patience_ns) {
    HOLD(lock);
    return silence.launches >= SILENT_LAUNCHES ||
           (silence.first_finish_ns && optap_now() - silence.first_finish_ns >= patience_ns);
}

/* It can have a row of its own later only if none of its kernels can have had one. */
static void close_unfinished_replay(struct launch *launch, bool exiting) {
    if (!exiting && launch->task.mspti_id > silence.after_id) return;
    launch->state = GIVEN_UP;
    optap_count_dropped(1);
}

static void give_up_on_each(bool exiting) {
    forget_old_debts();
    for (uint64_t id = last_id > MAX_LAUNCHES ? last_id - MAX_LAUNCHES : 0; id <= last_id; id++) {
        struct launch *launch = launch_with(id);
        if (!launch || launch->state != OWED) continue;
        if (closed && launch->awaits_events && launch->task.kind == GRAPH) close_unfinished_replay(launch, exiting);
        if (launch->awaits_events) continue;
        bool may_be_running = exiting && silence.ever_reported;
        if (launch->task.work.kernel.timing == OPTAP_TIMING_EVENT || (closed && !may_be_running)) give_up_on(launch);
    }
}

void deliver_finished(void) {
    HOLD(lock);
    if (!closed) give_up_on_each(false);
}

void close_launch_table(bool exiting) {
    HOLD(lock);
    closed = true;
    give_up_on_each(exiting);
}
