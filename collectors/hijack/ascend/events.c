/* Times a task by an event on each side of it. Events belong to a context, so each context has a pool. */
#include <stdlib.h>
#include <string.h>

#include "../clock.h"
#include "tasks.h"

#define MAX_POOLS 64
#define MAX_PAIRS 2048      /* of a device's 65536 events */
#define MAX_PAIRS_310P 128  /* of its 1023 */
#define MAX_BUSY_STREAMS 32 /* noted in one pass, so as not to ask about their later tasks */
#define CALIBRATION_SPIN_NS 200000

struct event_pair {
    struct event_pair *next;
    struct pool *pool;
    uint32_t pool_life;
    void *start, *end;
    bool end_recorded;
    int64_t unfinished_at_ns; /* the latest moment at which the end had certainly not come */
    struct task task;
};

struct pool {
    bool open;
    uint32_t life; /* counts closings, which a pair that another thread is using may miss */
    void *context;
    optap_device device;
    unsigned pairs, most_pairs;
    struct event_pair *spare, *oldest, **newest_link;
    struct optap_clock clock;
    int64_t calibrated_ns;
    const void *last_stream; /* with last_end_ns, places tasks when the runtime gives no timestamps */
    int64_t last_end_ns;
};

/* Never held while an event is recorded, which blocks if the stream's queue is full. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct pool pools[MAX_POOLS];
static bool stopped;

#define EACH_POOL(pool) \
    for (struct pool *pool = pools; pool < pools + MAX_POOLS; pool++) \
        if (pool->open)

static void destroy_pair(struct event_pair *pair) {
    if (pair->start) destroy_event(pair->start);
    if (pair->end) destroy_event(pair->end);
    free(pair);
}

static void put_back(struct event_pair *pair) {
    pair->next = pair->pool->spare;
    pair->pool->spare = pair;
}

/* ---- Reading ---- */

static void deliver(struct pool *pool, struct event_pair *pair) {
    float ms;
    uint64_t start_us, end_us;
    if (read_elapsed_ms(&ms, pair->start, pair->end) != 0) {
        deliver_as_enqueued(&pair->task);
        return;
    }
    int64_t duration_ns = ms >= 0 && ms < 1e9 ? (int64_t)((double)ms * 1e6 + 0.5) : -1; /* or invalid */
    int64_t start_ns = pair->task.stream == pool->last_stream ? pool->last_end_ns : 0;
    if (read_timestamp_us(pair->start, &start_us) == 0 && read_timestamp_us(pair->end, &end_us) == 0) {
        optap_clock_observe(&pool->clock, pair->unfinished_at_ns, end_us * 1000, optap_now());
        start_ns = optap_clock_to_host(&pool->clock, start_us * 1000);
    }
    if (start_ns < enqueued_at(&pair->task)) start_ns = enqueued_at(&pair->task);
    pool->last_stream = pair->task.stream;
    pool->last_end_ns = start_ns + duration_ns;
    deliver_task(&pair->task, OPTAP_TIMING_EVENT, start_ns, duration_ns);
}

static void unlink_pair(struct pool *pool, struct event_pair **link) {
    struct event_pair *pair = *link;
    if (!(*link = pair->next)) pool->newest_link = link;
    put_back(pair);
}

/* A query that fails in the pool's own context will never work; in another, it may. */
static void read_finished(struct pool *pool, bool in_its_context) {
    const void *busy[MAX_BUSY_STREAMS];
    unsigned busy_count = 0;
    for (struct event_pair **link = &pool->oldest, *pair; (pair = *link);) {
        bool behind = false;
        for (unsigned i = 0; i < busy_count && !behind; i++) behind = busy[i] == pair->task.stream;
        if (behind) {
            link = &pair->next;
            continue;
        }
        int64_t asked_ns = optap_now();
        int complete = 0, status = query_event(pair->end, &complete);
        if (status == 0 && complete) deliver(pool, pair);
        else if (status != 0 && in_its_context) deliver_as_enqueued(&pair->task);
        else {
            if (status == 0) pair->unfinished_at_ns = asked_ns;
            if (busy_count < MAX_BUSY_STREAMS) busy[busy_count++] = pair->task.stream;
            link = &pair->next;
            continue;
        }
        unlink_pair(pool, link);
    }
}

bool poll_events(void) {
    HOLD(lock);
    bool outstanding = false;
    EACH_POOL(pool) {
        if (!pool->oldest) continue;
        if (pool->context) set_context(pool->context);
        read_finished(pool, true);
        outstanding |= pool->oldest != NULL;
    }
    return outstanding;
}

void read_own_events(void) {
    HOLD(lock);
    EACH_POOL(pool) if (pool->oldest && pool->context == read_context()) read_finished(pool, true);
}

/* ---- Timing a task ---- */

static struct pool *pool_for(void *context, optap_device device) {
    EACH_POOL(pool) if (pool->context == context && pool->device == device) return pool;
    for (struct pool *pool = pools; pool < pools + MAX_POOLS; pool++) {
        if (pool->open) continue;
        unsigned most_pairs = strstr(read_soc().name, "Ascend310P") ? MAX_PAIRS_310P : MAX_PAIRS;
        *pool = (struct pool){true, pool->life, context, device, .most_pairs = most_pairs};
        pool->newest_link = &pool->oldest;
        return pool;
    }
    return NULL;
}

/* The limit is the device's, whatever the number of its contexts. */
static bool may_grow(const struct pool *growing) {
    unsigned pairs = 0;
    EACH_POOL(pool) pairs += pool->device == growing->device ? pool->pairs : 0;
    return pairs < growing->most_pairs;
}

static struct event_pair *take_pair(struct pool *pool) {
    if (!pool->spare && !may_grow(pool) && pool->oldest) {
        int complete = 0; /* the oldest alone is asked first, or a full pool would be walked at every launch */
        if (query_event(pool->oldest->end, &complete) != 0 || complete) read_finished(pool, true);
    }
    struct event_pair *pair = pool->spare;
    if (pair) {
        pool->spare = pair->next;
        return pair;
    }
    if (!may_grow(pool) || !(pair = calloc(1, sizeof *pair))) return NULL;
    if (create_timing_event(&pair->start) != 0 || create_timing_event(&pair->end) != 0) {
        destroy_pair(pair);
        pool->most_pairs = pool->pairs;
        return NULL;
    }
    pool->pairs++;
    pair->pool = pool;
    pair->pool_life = pool->life;
    return pair;
}

/* On an idle stream an event is stamped at once, which ties the device's clock to the host's far more
 * tightly than a poll can. */
static void calibrate(struct event_pair *pair, void *stream) {
    int64_t before_ns = optap_now();
    int complete = 0;
    uint64_t us;
    if (record_event(pair->end, stream) != 0) return;
    while (query_event(pair->end, &complete) == 0 && !complete && optap_now() - before_ns < CALIBRATION_SPIN_NS) {}
    int64_t after_ns = optap_now();
    if (!complete || read_timestamp_us(pair->end, &us) != 0) return;
    HOLD(lock);
    if (pair->pool_life == pair->pool->life) optap_clock_observe(&pair->pool->clock, before_ns, us * 1000, after_ns);
}

bool begin_events(struct task *task) {
    void *context = read_context();
    int32_t ordinal = optap_current_device();
    read_device(&ordinal);
    bool calibration_due;
    {
        HOLD(lock);
        struct pool *pool = stopped ? NULL : pool_for(context, OPTAP_DEVICE(OPTAP_RUNTIME_ASCEND, ordinal));
        if (!pool || !(task->events = take_pair(pool))) return false;
        calibration_due = !pool->oldest && optap_now() - pool->calibrated_ns > OPTAP_CLOCK_PERIOD_NS;
        if (calibration_due) pool->calibrated_ns = optap_now();
    }
    if (calibration_due) calibrate(task->events, task->stream);
    if (record_event(task->events->start, task->stream) == 0) return true;
    end_events(task, false);
    task->events = NULL;
    return false;
}

void mark_end(struct task *task) {
    task->events->unfinished_at_ns = optap_now();
    task->events->end_recorded = record_event(task->events->end, task->stream) == 0;
}

bool end_events(struct task *task, bool enqueued) {
    struct event_pair *pair = task->events;
    struct pool *pool = pair->pool;
    HOLD(lock);
    bool pool_alive = pair->pool_life == pool->life;
    if (!enqueued || !pair->end_recorded || !pool_alive) {
        if (enqueued) deliver_as_enqueued(task);
        if (pool_alive) put_back(pair);
        else free(pair); /* its events may have gone with their context */
        return false;
    }
    pair->task = *task;
    pair->next = NULL;
    *pool->newest_link = pair;
    pool->newest_link = &pair->next;
    return true;
}

/* ---- Ending ---- */

static bool selects_pool(const struct selection *selection, const struct pool *pool) {
    return selection->scope == ON_DEVICE    ? pool->device == selection->device
           : selection->scope == IN_CONTEXT ? pool->context == selection->handle
                                            : true;
}

static bool selects_pair(const struct selection *selection, const struct event_pair *pair) {
    return selection->scope != ON_STREAM || pair->task.stream == selection->handle;
}

static uint64_t count_unfinished(const void *selection) {
    HOLD(lock);
    uint64_t count = 0;
    EACH_POOL(pool) {
        if (!selects_pool(selection, pool)) continue;
        read_finished(pool, false);
        for (const struct event_pair *pair = pool->oldest; pair; pair = pair->next)
            count += selects_pair(selection, pair);
    }
    return count;
}

void await_events(void) { wait_for_device(count_unfinished, &(struct selection){.scope = EVERYWHERE}); }

static void give_up_on(const struct selection *selection, struct pool *pool) {
    for (struct event_pair **link = &pool->oldest; *link;) {
        if (!selects_pair(selection, *link)) {
            link = &(*link)->next;
            continue;
        }
        deliver_as_enqueued(&(*link)->task);
        unlink_pair(pool, link);
    }
}

void settle_events(struct selection selection, bool wait) {
    if (wait) wait_for_device(count_unfinished, &selection);
    else count_unfinished(&selection);
    HOLD(lock);
    EACH_POOL(pool) if (selects_pool(&selection, pool)) give_up_on(&selection, pool);
}

static bool close_pools(const struct selection *selection) {
    HOLD(lock);
    bool had_events = false;
    EACH_POOL(pool) {
        if (!selects_pool(selection, pool)) continue;
        give_up_on(selection, pool);
        had_events |= pool->spare != NULL;
        for (struct event_pair *pair = pool->spare, *next; pair; pair = next) {
            next = pair->next;
            destroy_pair(pair);
        }
        pool->open = false;
        pool->life++;
    }
    return had_events;
}

void close_events(struct selection selection) {
    wait_for_device(count_unfinished, &selection);
    close_pools(&selection);
}

bool stop_using_events(void) {
    {
        HOLD(lock);
        stopped = true;
    }
    await_events();
    return close_pools(&(struct selection){.scope = EVERYWHERE});
}

static void forget_pools(void) {
    EACH_POOL(pool) pool->open = false, pool->life++;
}

void abandon_events(void) {
    HOLD(lock);
    stopped = true;
    forget_pools();
}

/* The parent's events are no use in a child, and its tasks are not the child's to report. */
static void reset_in_child(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    forget_pools();
}

__attribute__((constructor)) static void handle_fork(void) { pthread_atfork(NULL, NULL, reset_in_child); }
