/* What waits for what, from the parameters of calls. CUPTI has activity records for this, but each thread's come in
 * buffers of its own, so a wait can arrive before the event that it is for. */
#include <string.h>

#include "probe.h"
#include "recent.h"

enum action { WAITS, RECORDS_EVENT, FORGETS_EVENT, BEGINS_CAPTURE, ENDS_CAPTURE };

struct function {
    const char *stem; /* after "cu" or "cuda", and before any underscore */
    enum action action;
    enum optap_sync_kind kind;
    uint8_t stream, event; /* places among the parameters, as word_at counts them */
};

static const struct function FUNCTIONS[] = {
    {"DeviceSynchronize", WAITS, .kind = OPTAP_SYNC_KIND_DEVICE},
    {"ThreadSynchronize", WAITS, .kind = OPTAP_SYNC_KIND_DEVICE},
    {"CtxSynchronize", WAITS, .kind = OPTAP_SYNC_KIND_DEVICE},
    {"StreamSynchronize", WAITS, OPTAP_SYNC_KIND_STREAM, .stream = 1},
    {"EventSynchronize", WAITS, OPTAP_SYNC_KIND_EVENT, .event = 1},
    {"StreamWaitEvent", WAITS, OPTAP_SYNC_KIND_STREAM_WAIT, .stream = 1, .event = 2},
    {"EventRecord", RECORDS_EVENT, .event = 1, .stream = 2},
    {"EventRecordWithFlags", RECORDS_EVENT, .event = 1, .stream = 2},
    {"EventDestroy", FORGETS_EVENT, .event = 1},
    {"CtxRecordEvent", FORGETS_EVENT, .event = 2}, /* these three record it on no one stream */
    {"GreenCtxRecordEvent", FORGETS_EVENT, .event = 2},
    {"ExecutionCtxRecordEvent", FORGETS_EVENT, .event = 2},
    {"StreamBeginCapture", .action = BEGINS_CAPTURE},
    {"StreamBeginCaptureToGraph", .action = BEGINS_CAPTURE},
    {"StreamEndCapture", .action = ENDS_CAPTURE},
};

static struct callback {
    uint8_t function; /* its place above, from 1 */
    bool per_thread, names_context;
} callbacks[2][MAX_CALLBACK_ID]; /* by domain, less one */

struct event {
    uint64_t handle;
    uint64_t call;
    struct optap_queue_record queue;
    bool in_capture;
};

static struct recent events = RECENT_TABLE(1 << 11, struct event);
static _Atomic int open_captures;
static __thread struct event awaited; /* as it was when the wait began */

void learn_sync_function(int domain, uint32_t id, const char *name) {
    const char *stem = name + (strncmp(name, "cuda", 4) == 0 ? 4 : strnlen(name, 2));
    size_t length = strcspn(stem, "_");
    for (uint8_t i = 0; i < COUNT(FUNCTIONS); i++)
        if (strlen(FUNCTIONS[i].stem) == length && strncmp(FUNCTIONS[i].stem, stem, length) == 0)
            callbacks[domain - 1][id] =
                (struct callback){i + 1, strstr(name, "_ptsz") != NULL, strcmp(name, "cuCtxSynchronize_v2") == 0};
}

void forget_events(void) {
    forget_recent(&events);
    open_captures = 0;
}

bool is_capturing(void) { return open_captures > 0; }

void note_captured_launch(void) {
    if (!is_capturing()) open_captures = 1;
}

void note_sync_entry(int domain, uint32_t id, const struct api_call *call) {
    uint8_t place = callbacks[domain - 1][id].function;
    if (!place || FUNCTIONS[place - 1].action != WAITS) return;
    awaited = (struct event){word_at(call->parameters, FUNCTIONS[place - 1].event), 0, UNKNOWN_QUEUE, false};
    recall_recent(&events, &awaited);
}

static void record_wait(enum optap_sync_kind kind, struct optap_queue_record own, const optap_scope *scope, int64_t end_ns) {
    bool for_event = kind == OPTAP_SYNC_KIND_EVENT || kind == OPTAP_SYNC_KIND_STREAM_WAIT;
    struct optap_origin origin = optap_current_origin(scope);
    if (own.device == OPTAP_HOST) own.device = awaited.queue.device; /* a thread needs no context to wait for an event */
    optap_record_sync(&(struct optap_sync_record){
        .op = origin.op,
        .call = origin.call,
        .awaited_call = awaited.call,
        .start_ns = optap_start_of(scope),
        .duration_ns = end_ns - optap_start_of(scope),
        .waiting = {kind == OPTAP_SYNC_KIND_STREAM_WAIT ? own.stream : -1, own.device, own.context},
        .awaited = for_event ? awaited.queue : own,
        .kind = (uint8_t)kind,
    });
}

/* Streams are looked up only once the call has succeeded, which shows that they exist. */
static struct optap_queue_record queue_of(struct callback callback, const struct api_call *call) {
    uint8_t place = FUNCTIONS[callback.function - 1].stream;
    if (place) return queue_of_stream(call->context, (void *)word_at(call->parameters, place), callback.per_thread);
    return queue_of_context((void *)word_at(call->parameters, callback.names_context) ?: call->context);
}

void note_sync_exit(int domain, uint32_t id, const struct api_call *call, const optap_scope *scope, int64_t end_ns) {
    struct callback callback = callbacks[domain - 1][id];
    if (!callback.function) return;
    const struct function *function = &FUNCTIONS[callback.function - 1];
    bool capturing = is_capturing();
    if (function->action == ENDS_CAPTURE && capturing) open_captures--;
    if (status_of(call)) return;
    if (function->action == BEGINS_CAPTURE) open_captures++;
    struct event event = {word_at(call->parameters, function->event), 0, UNKNOWN_QUEUE, false};
    if (function->action == RECORDS_EVENT)
        event = (struct event){event.handle, optap_current_origin(scope).call, queue_of(callback, call), capturing};
    if (function->action != WAITS && event.handle) remember_recent(&events, &event);
    /* Within a capture, waiting for an event only adds an edge to the graph. */
    bool adds_edge = function->kind == OPTAP_SYNC_KIND_STREAM_WAIT && capturing && awaited.in_capture;
    if (function->action == WAITS && scope && !adds_edge) record_wait(function->kind, queue_of(callback, call), scope, end_ns);
}
