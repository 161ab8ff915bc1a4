/* Stands in for rocprofiler-sdk. A kernel takes 1000 ns plus one per work-item in x, and a copy 1 ns a byte.
 * Records wait for a flush. Variables named SDK_* make it misbehave. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <time.h>

#include "stand_in.h"

#define CAPACITY 100000
#define TIME_ASLEEP_NS 5000000000000 /* how far its clock is ahead */

static struct sdk_tool *tool;
static sdk_buffer_callback *deliver;
static sdk_event_callback *on_symbol;
static sdk_ticket_callback *ask_ticket;
static bool active[8], finalized;
static uint64_t contexts, symbols_context, tasks_context;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static union record {
    struct sdk_span span;
    struct sdk_dispatch dispatch;
    struct sdk_copy copy;
} records[CAPACITY];
static struct sdk_header headers[CAPACITY], *header_list[CAPACITY];
static uint64_t waiting, tasks, dropped;

static uint64_t setting(const char *name) { return getenv(name) ? strtoull(getenv(name), NULL, 10) : 0; }

int rocprofiler_get_timestamp(uint64_t *ns) {
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    *ns = now.tv_sec * 1000000000ull + now.tv_nsec + TIME_ASLEEP_NS;
    return 0;
}

static void add(uint32_t kind, union record record, uint64_t duration_ns) {
    if (!active[tasks_context] || setting("SDK_TOO_LATE")) return;
    ask_ticket(0, 1, kind, 1, 0, &record.span.ticket, NULL);
    rocprofiler_get_timestamp(&record.span.start_ns);
    record.span.end_ns = record.span.start_ns + duration_ns;
    pthread_mutex_lock(&lock);
    if (++tasks == setting("SDK_UNTIMED_TASK")) record.span.start_ns = record.span.end_ns = 0;
    if (waiting == CAPACITY || (setting("SDK_DROP_EVERY") && tasks % setting("SDK_DROP_EVERY") == 0)) {
        dropped++;
    } else if (tasks != setting("SDK_LOST_TASK")) {
        records[waiting] = record;
        headers[waiting] = (struct sdk_header){SDK_CATEGORY_TRACING, kind, &records[waiting]};
        header_list[waiting] = &headers[waiting];
        waiting++;
    }
    pthread_mutex_unlock(&lock);
}

static void dispatch(int device, uint64_t kernel, hip_dim3 work_items, hip_dim3 block) {
    struct sdk_dispatch record = {
        .agent = AGENT_OF(device), .kernel = kernel, .block = block, .work_items = work_items};
    add(SDK_BUFFER_DISPATCH, (union record){.dispatch = record}, 1000 + work_items.x);
}

static void copy(uint32_t operation, uint64_t to_agent, uint64_t from_agent, uint64_t bytes) {
    add(SDK_BUFFER_COPY, (union record){.copy = {{.operation = operation}, to_agent, from_agent, bytes}}, bytes);
}

static void symbol(uint64_t kernel, const char *name, bool loaded) {
    struct sdk_kernel_symbol payload = {sizeof payload, kernel, 1, name};
    struct sdk_event event = {SDK_CALLBACK_CODE_OBJECT, SDK_KERNEL_SYMBOL, loaded ? SDK_PHASE_LOAD : 2, &payload};
    struct sdk_callback record = {0};
    *(setting("SDK_EARLY_LAYOUT") ? &record.early : &record.late.event) = event;
    if (active[symbols_context] && !setting("SDK_TOO_LATE")) on_symbol(record, NULL, NULL);
}

int rocprofiler_flush_buffer(uint64_t buffer) {
    if (finalized) abort();
    pthread_mutex_lock(&lock);
    if (waiting) deliver(1, buffer, header_list, waiting, NULL, dropped);
    waiting = 0;
    pthread_mutex_unlock(&lock);
    return 0;
}

int rocprofiler_query_available_agents(uint32_t version, sdk_agents_callback *callback, size_t size, void *data) {
    struct sdk_agent agents[4] = {{.id = CPU_AGENT}};
    for (int device = 0; device < 3; device++)
        agents[3 - device] =
            (struct sdk_agent){.id = AGENT_OF(device), .pci_location = PCI_BUS_OF(device) << 8, .pci_domain = 1};
    return callback(version, (const struct sdk_agent *[]){agents, agents + 1, agents + 2, agents + 3}, 4, data);
}

int rocprofiler_create_context(uint64_t *context) { return !(*context = ++contexts); }
int rocprofiler_start_context(uint64_t context) { return !(active[context] = true); }
int rocprofiler_stop_context(uint64_t context) { return active[context] ? (active[context] = false) : 2; }
int timed_tasks(void) { return (int)tasks; }

int rocprofiler_configure_buffer_tracing_service(uint64_t context) {
    tasks_context = context;
    return (int)setting("SDK_REFUSAL");
}

int rocprofiler_create_buffer(uint64_t context, size_t size, size_t watermark, uint32_t policy,
                              sdk_buffer_callback *callback, void *data, uint64_t *buffer) {
    return !(deliver = callback);
}

int rocprofiler_configure_callback_tracing_service(uint64_t context, uint32_t kind, const uint32_t *operations,
                                                   size_t count, sdk_event_callback *callback, void *data) {
    symbols_context = context;
    return !(on_symbol = callback);
}

int rocprofiler_configure_external_correlation_id_request_service(uint64_t context, const uint32_t *kinds, size_t count,
                                                                  sdk_ticket_callback *callback, void *data) {
    return !(ask_ticket = callback);
}

static void finalize(void) {
    tool->finalize(tool->data);
    finalized = true;
}

int rocprofiler_force_configure(void *other_tool) {
    static bool locked;
    if (locked) return 1;
    locked = true;
    struct sdk_tool *(*configure)(uint32_t, const char *, uint32_t, void *) =
        dlsym(RTLD_DEFAULT, "rocprofiler_configure");
    if (configure && (tool = configure(10000, "1.0.0", 0, NULL))) {
        tool->initialize(NULL, tool->data);
        atexit(finalize);
    }
    return 0;
}

int rocprofiler_set_api_table(const char *name, uint64_t version, uint64_t instance, void **tables, uint64_t count) {
    rocprofiler_force_configure(NULL);
    *(struct tracer *)tables[0] = (struct tracer){symbol, dispatch, copy};
    return 0;
}
