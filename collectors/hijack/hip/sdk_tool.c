/* optap as a tool of rocprofiler-sdk: what it asks for, and when records are flushed. */
#define _GNU_SOURCE
#include <pthread.h>
#include <unistd.h>

#include "background.h"
#include "sdk.h"

#define BUFFER_BYTES (8u << 20)
#define FLUSH_INTERVAL_NS 100000000

/* Tasks have a context to themselves, which is stopped in a pause. Kernels are named as they load, so that goes on. */
static uint64_t names_context, context, buffer;
static bool started, sees_kernels;

static pthread_mutex_t flush_lock = PTHREAD_MUTEX_INITIALIZER;
static bool finalized;
static pid_t working_process; /* the first to give the device work: its forks inherit records that are not theirs */

bool hip_sdk_is_on(void) { return __atomic_load_n(&started, __ATOMIC_RELAXED); }

bool hip_sdk_is_tracing(void) { return hip_sdk_is_on() && __atomic_load_n(&sees_kernels, __ATOMIC_RELAXED); }

static bool owns_records(void) { return __atomic_load_n(&working_process, __ATOMIC_RELAXED) == getpid(); }

/* Returns whether there may be more to flush later. The SDK logs an error if it is flushed after finalizing. */
static bool flush(bool finally) {
    if (!owns_records()) return false;
    pthread_mutex_lock(&flush_lock);
    if (!finalized) OPTAP_CALL_ORIGINAL(rocprofiler_flush_buffer, (uint64_t), buffer);
    bool open = !(finalized |= finally);
    pthread_mutex_unlock(&flush_lock);
    return open;
}

void hip_sdk_flush(void) { flush(false); }

/* While any context traces tasks, the SDK makes a signal for each. Those under way are reported all the same. */
static void trace_tasks(bool wanted) {
    pid_t worker = __atomic_load_n(&working_process, __ATOMIC_RELAXED);
    if (worker && worker != getpid()) return;
    pthread_mutex_lock(&flush_lock);
    if (hip_sdk_is_on() && !wanted) OPTAP_CALL_ORIGINAL(rocprofiler_stop_context, (uint64_t), context);
    int status = hip_sdk_is_on() && wanted ? OPTAP_CALL_ORIGINAL(rocprofiler_start_context, (uint64_t), context) : 0;
    if (status != 0) {
        __atomic_store_n(&started, false, __ATOMIC_RELAXED);
        hip_sdk_stands_down("rocprofiler_start_context failed with status %d", status);
    }
    pthread_mutex_unlock(&flush_lock);
}

void hip_sdk_follow_session(void) {
    static uint64_t followed = UINT64_MAX;
    uint32_t generation = optap_generation();
    if (!hip_sdk_is_on() || __atomic_load_n(&followed, __ATOMIC_ACQUIRE) == generation) return;
    optap_follow_switch(trace_tasks);
    __atomic_store_n(&followed, generation, __ATOMIC_RELEASE);
}

void hip_sdk_give_up(void) {
    if (!hip_sdk_is_on()) return;
    trace_tasks(false);
    __atomic_store_n(&started, false, __ATOMIC_RELAXED);
}

/* Left alone, the SDK delivers only half-full buffers. */
static void *keep_flushing(void *unused) {
    pthread_setname_np(pthread_self(), "optap-hip");
    do nanosleep(&(struct timespec){.tv_nsec = FLUSH_INTERVAL_NS}, NULL);
    while (flush(false) && !optap_is_last_thread());
    return NULL;
}

static void start_flushing(void) {
    pid_t nobody = 0;
    if (__atomic_load_n(&working_process, __ATOMIC_RELAXED) ||
        !__atomic_compare_exchange_n(&working_process, &nobody, getpid(), false, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        return;
    if (!optap_start_thread(keep_flushing))
        optap_warn("no thread could be started to collect HIP's device records, so they may come only at exit");
}

/* Called by the thread that is handing a task to the device. */
static int on_task(uint64_t thread, uint64_t from_context, uint32_t kind, uint32_t operation, uint64_t correlation,
                   uint64_t *ticket, void *data) {
    start_flushing();
    *ticket = hip_issue_ticket();
    return 0;
}

static bool is_kernel_symbol(const struct sdk_event *event) {
    return event->kind == SDK_CALLBACK_CODE_OBJECT && event->operation == SDK_KERNEL_SYMBOL;
}

static void on_code_object(struct sdk_callback record, void *event_data, void *data) {
    /* The layouts are told apart by content: an ancestor is a small id, and never reads as an event's start. */
    const struct sdk_event *event = record.early.kind == SDK_CALLBACK_CODE_OBJECT && record.early.operation
                                        ? &record.early
                                        : &record.late.event;
    if (!is_kernel_symbol(event)) return;
    const struct sdk_kernel_symbol *symbol = event->payload;
    /* Proof that the SDK got in before the device runtime started. Otherwise it would report nothing. */
    __atomic_store_n(&sees_kernels, true, __ATOMIC_RELAXED);
    if (event->phase == SDK_PHASE_LOAD) {
        hip_sdk_kernel_loaded(symbol->kernel, symbol->name);
    } else {
        hip_sdk_kernel_unloaded(symbol->kernel);
    }
}

#define OR_STAND_DOWN(name, ...)                                     \
    do {                                                             \
        int status = OPTAP_CALL_ORIGINAL(name, __VA_ARGS__);         \
        if (status == 0) break;                                      \
        hip_sdk_stands_down(#name " failed with status %d", status); \
        return -1;                                                   \
    } while (0)

static int initialize(void *finalize_now, void *data) {
    static const uint32_t symbols[] = {SDK_KERNEL_SYMBOL}, tasks[] = {SDK_REQUEST_COPY, SDK_REQUEST_DISPATCH};
    OR_STAND_DOWN(rocprofiler_query_available_agents, (uint32_t, sdk_agents_callback *, size_t, void *),
                  SDK_AGENT_VERSION, hip_note_agents, sizeof(struct sdk_agent), NULL);
    OR_STAND_DOWN(rocprofiler_create_context, (uint64_t *), &names_context);
    OR_STAND_DOWN(rocprofiler_create_context, (uint64_t *), &context);
    OR_STAND_DOWN(rocprofiler_configure_callback_tracing_service,
                  (uint64_t, uint32_t, const uint32_t *, size_t, sdk_event_callback *, void *), names_context,
                  SDK_CALLBACK_CODE_OBJECT, symbols, 1, on_code_object, NULL);
    /* Discarding, because the lossless policy makes the program's completion signals wait for us. */
    OR_STAND_DOWN(rocprofiler_create_buffer,
                  (uint64_t, size_t, size_t, uint32_t, sdk_buffer_callback *, void *, uint64_t *), context,
                  BUFFER_BYTES, BUFFER_BYTES / 2, SDK_POLICY_DISCARD, hip_read_records, NULL, &buffer);
    for (uint32_t kind = SDK_BUFFER_COPY; kind <= SDK_BUFFER_DISPATCH; kind++)
        OR_STAND_DOWN(rocprofiler_configure_buffer_tracing_service,
                      (uint64_t, uint32_t, const uint32_t *, size_t, uint64_t), context, kind, NULL, 0, buffer);
    OR_STAND_DOWN(rocprofiler_configure_external_correlation_id_request_service,
                  (uint64_t, const uint32_t *, size_t, sdk_ticket_callback *, void *), context, tasks, 2, on_task,
                  NULL);
    OR_STAND_DOWN(rocprofiler_start_context, (uint64_t), names_context);
    OR_STAND_DOWN(rocprofiler_start_context, (uint64_t), context);
    __atomic_store_n(&started, true, __ATOMIC_RELAXED);
    return 0;
}

/* From the SDK's exit handler, once it has waited for the device. It reports no later work. */
static void finalize(void *data) {
    __atomic_store_n(&started, false, __ATOMIC_RELAXED);
    hip_sdk_stands_down(NULL);
    flush(true);
}

/* The client's struct differs between versions, and naming ourselves in it is optional. */
OPTAP_EXPORT struct sdk_tool *rocprofiler_configure(uint32_t version, const char *version_text, uint32_t priority,
                                                    void *client) {
    static struct sdk_tool tool = {sizeof tool, initialize, finalize, NULL};
    return hip_tool_is_offered() ? &tool : NULL;
}
