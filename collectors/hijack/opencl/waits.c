/* What waits for what: the host for a queue or for events, and a queue for another's events. */
#include "layer.h"

/* Where recent events came from. One that a newer event has displaced is waited for by a row that names nothing. */
#define REMEMBERED 4096

static struct event {
    cl_event handle;
    cl_command_queue queue;
    uint64_t call;
} events[REMEMBERED];

static struct event *place_of(cl_event handle) { return &events[optap_hash_step(0, (uintptr_t)handle) % REMEMBERED]; }

/* A device that has had no command has no row to refer to, and nothing to wait for. */
static bool describe(cl_command_queue queue, struct optap_queue_record *record, bool *in_order) {
    struct stream stream;
    if (!find_stream(queue, &stream) || stream.device->declared_generation != optap_generation()) return false;
    *record = (struct optap_queue_record){stream.number, stream.device->id, 0};
    *in_order = stream.in_order;
    return true;
}

static void record_wait(struct waiter waiter, enum optap_sync_kind kind, struct optap_queue_record own,
                        struct optap_queue_record awaited, uint64_t awaited_call) {
    if (kind != OPTAP_SYNC_KIND_STREAM_WAIT) own.stream = -1;
    optap_record_sync(&(struct optap_sync_record){
        .op = waiter.op,
        .call = waiter.call,
        .awaited_call = awaited_call,
        .start_ns = waiter.start_ns,
        .duration_ns = optap_now() - waiter.start_ns,
        .waiting = own,
        .awaited = awaited,
        .kind = (uint8_t)kind,
    });
}

void note_finish(struct waiter waiter, cl_command_queue queue) {
    struct optap_queue_record own;
    bool in_order;
    if (waiter.call && describe(queue, &own, &in_order)) record_wait(waiter, OPTAP_SYNC_KIND_STREAM, own, own, 0);
}

void note_events(struct waiter waiter, cl_command_queue queue, cl_uint count, const cl_event *waits, const cl_event *made) {
    for (cl_uint i = 0; waiter.call && i < count; i++) {
        struct optap_queue_record own, awaited;
        cl_command_queue source; /* a user event has none */
        bool in_order;
        if (!ASK(clGetEventInfo, waits[i], CL_EVENT_COMMAND_QUEUE, source) || !source) continue;
        if (!describe(source, &awaited, &in_order) || (source == queue && in_order)) continue;
        if (!describe(queue ? queue : source, &own, &in_order)) continue;
        pthread_mutex_lock(&tables_lock);
        struct event event = *place_of(waits[i]);
        pthread_mutex_unlock(&tables_lock);
        bool known = event.handle == waits[i] && event.queue == source;
        record_wait(waiter, queue ? OPTAP_SYNC_KIND_STREAM_WAIT : OPTAP_SYNC_KIND_EVENT, own,
                    known ? awaited : (struct optap_queue_record){-1, OPTAP_HOST, 0}, known ? event.call : 0);
    }
    if (!made) return;
    pthread_mutex_lock(&tables_lock);
    *place_of(*made) = (struct event){*made, queue, waiter.call};
    pthread_mutex_unlock(&tables_lock);
}
