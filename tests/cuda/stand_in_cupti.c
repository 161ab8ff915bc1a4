/* Stands in for the release of CUPTI whose API version is VERSION. Its rules come from NVIDIA's headers and manual:
 * one subscriber unless all ask to share, no mixing of the plain functions with those named _v2, the wall clock by
 * default, and finalizing itself on a fatal error. Two come from PyTorch's source: before version 27 a refused buffer
 * can crash it, and a process that has used the _v2 functions cannot go back. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "stand_in.h"

#define RECORD_BYTES 512
#define REFUSED CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED
#define EACH(item, array) for (__typeof__(&array[0]) item = array; item < array + sizeof array / sizeof *array; item++)

/* With the plain functions there is one, whoever calls them. */
static struct recorder {
    bool kinds[128];
    void (*request)(), (*complete)();
    struct buffer { uint8_t *records; size_t size, used; } buffers[4096];
    size_t buffer_count, dropped;
} recorders[3], *const plain = &recorders[2];

static struct CUpti_Subscriber_st {
    CUpti_CallbackFunc callback;
    bool shares, callbacks[8][2048];
} subscribers[2];

static enum { UNUSED, PLAIN, V2 } functions_used;
static CUpti_TimestampCallbackFunc clock_callback;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pid_t owner;
static bool failed;

/* While set, no work ends, so only a forced flush gives buffers back. */
int device_is_busy;

/* Runs once, before the next subscription. */
void (*before_subscribing)(void);

int buffers_held(void) { return (int)__atomic_load_n(&plain->buffer_count, __ATOMIC_RELAXED); }

#define USES(family) \
    if (failed) abort(); \
    if (functions_used != UNUSED && functions_used != family) return REFUSED; \
    functions_used = family

/* ---- What the driver tells it ---- */

static void notify(CUpti_CallbackDomain domain, uint32_t id, const void *data) {
    EACH(each, subscribers) if (each->callback && each->callbacks[domain][id]) each->callback(NULL, domain, id, data);
}

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return clock_callback ? clock_callback() : time.tv_sec * 1000000000ull + time.tv_nsec;
}

static void hand_over(struct recorder *recorder) {
    for (struct buffer *each = recorder->buffers; each < recorder->buffers + recorder->buffer_count; each++) {
        if (recorder == plain) recorder->complete(NULL, 0, each->records, each->size, each->used);
        else recorder->complete(each->records, each->size, each->used, NULL);
    }
    recorder->buffer_count = 0;
}

static void append(struct recorder *recorder, const void *record, size_t bytes) {
    struct buffer *last = recorder->buffer_count ? &recorder->buffers[recorder->buffer_count - 1] : NULL;
    if (!last || last->used + RECORD_BYTES > last->size) {
        if (!device_is_busy) hand_over(recorder);
        *(last = &recorder->buffers[recorder->buffer_count]) = (struct buffer){0};
        recorder->request(&last->records, &last->size, &(size_t){0}, NULL);
        if (!last->records && VERSION < 27) abort();
        if (!last->records) return (void)__atomic_fetch_add(&recorder->dropped, 1, __ATOMIC_RELAXED);
        recorder->buffer_count++;
    }
    memcpy(last->records + last->used, record, bytes);
    last->used += RECORD_BYTES;
}

static void report(const void *record, size_t bytes) {
    pthread_mutex_lock(&lock);
    EACH(each, recorders) if (each->kinds[((const CUpti_Activity *)record)->kind]) append(each, record, bytes);
    pthread_mutex_unlock(&lock);
}

static void drop(void) { __atomic_fetch_add(&plain->dropped, 1, __ATOMIC_RELAXED); }

static void fail(void) {
    CUpti_StateData state = {.notification = {CUPTI_ERROR_OUT_OF_MEMORY, "no room for a device buffer"}};
    notify(CUPTI_CB_DOMAIN_STATE, CUPTI_CBID_STATE_FATAL_ERROR, &state);
    cuptiFinalize();
    failed = true;
}

static int features_enabled(void) {
    int count = 0;
    EACH(kind, plain->kinds) count += *kind;
    EACH_CALL(call) count += subscribers->callbacks[call->domain][call->id];
    return count;
}

int kernels_enabled(void) { return __atomic_load_n(&plain->kinds[CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL], __ATOMIC_RELAXED); }

__attribute__((constructor)) static void attach(void) {
    static const struct tool own = {notify, report, now, drop, fail, features_enabled};
    tool = &own;
    device_is_busy = getenv("DEVICE_IS_BUSY") != NULL;
}

/* ---- Subscribers ---- */

static CUptiResult subscribe(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc callback, bool shares) {
    void (*interlude)(void) = __atomic_exchange_n(&before_subscribing, NULL, __ATOMIC_RELAXED);
    if (interlude) interlude();
    if (getenv("CUPTI_HELD_BY")) return REFUSED;
    EACH(each, subscribers) if (each->callback && !(shares && each->shares)) return REFUSED;
    *(*handle = &subscribers[subscribers->callback != NULL]) = (struct CUpti_Subscriber_st){callback, .shares = shares};
    owner = getpid();
    return CUPTI_SUCCESS;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc callback, void *) { return subscribe(handle, callback, false); }
CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) { return memset(handle, 0, sizeof *handle), CUPTI_SUCCESS; }

#if VERSION >= 130000
CUptiResult cuptiSubscribe_v2(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc callback, void *, CUpti_SubscriberParams *given) {
    if (getenv("CUPTI_HELD_BY")) snprintf(given->oldSubscriberName, given->oldSubscriberSize, "%s", getenv("CUPTI_HELD_BY"));
    size_t sharing = offsetof(CUpti_SubscriberParams, oldSubscriberSize) + sizeof(size_t); /* which older headers lack */
    return subscribe(handle, callback, VERSION >= 130300 && given->structSize > sharing && ((uint8_t *)given)[sharing]);
}
#endif

CUptiResult cuptiEnableCallback(uint32_t enable, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain, CUpti_CallbackId id) {
    return handle->callbacks[domain][id] = enable, CUPTI_SUCCESS;
}

CUptiResult cuptiFinalize(void) {
    if (subscribers[0].callback && subscribers[1].callback) return CUPTI_SUCCESS;
    pthread_mutex_lock(&lock);
    EACH(each, recorders) hand_over(each), memset(each->kinds, 0, sizeof each->kinds);
    memset(subscribers, 0, sizeof subscribers);
    if (functions_used == PLAIN) functions_used = UNUSED;
    clock_callback = NULL;
    pthread_mutex_unlock(&lock);
    return CUPTI_SUCCESS;
}

/* ---- Questions ---- */

CUptiResult cuptiGetVersion(uint32_t *version) { return *version = VERSION, CUPTI_SUCCESS; }
CUptiResult cuptiGetDeviceId(CUcontext context, uint32_t *device) { return *device = context->device, CUPTI_SUCCESS; }
CUptiResult cuptiGetContextId(CUcontext context, uint32_t *id) { return *id = context->id, CUPTI_SUCCESS; }
CUptiResult cuptiGetGraphNodeId(CUgraphNode node, uint64_t *id) { return *id = node->id, CUPTI_SUCCESS; }

CUptiResult cuptiGetResultString(CUptiResult result, const char **text) {
    return *text = result == CUPTI_ERROR_OUT_OF_MEMORY ? "CUPTI_ERROR_OUT_OF_MEMORY" : "an error", CUPTI_SUCCESS;
}

CUptiResult cuptiGetStreamIdEx(CUcontext context, CUstream stream, uint8_t per_thread, uint32_t *id) {
    if (stream && context && stream->context != context) return CUPTI_ERROR_INVALID_STREAM;
    return *id = stream ? stream->id : per_thread ? 13 : 7, CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char **name) {
    EACH_CALL(call) if (call->domain == domain && call->id == id) return *name = call->versioned, CUPTI_SUCCESS;
    return CUPTI_ERROR_INVALID_PARAMETER;
}

/* ---- Activities ---- */

static CUptiResult set_kind(struct recorder *recorder, CUpti_ActivityKind kind, bool on) {
    if (kind == (CUpti_ActivityKind)atoi(getenv("REFUSED_KIND") ?: "0")) return CUPTI_ERROR_NOT_COMPATIBLE;
    return recorder->kinds[kind] = on, CUPTI_SUCCESS;
}

static CUptiResult next_record(uint8_t *records, size_t valid, CUpti_Activity **record) {
    uint8_t *next = *record ? (uint8_t *)*record + RECORD_BYTES : records;
    return next < records + valid ? *record = (CUpti_Activity *)next, CUPTI_SUCCESS : CUPTI_ERROR_MAX_LIMIT_REACHED;
}

static CUptiResult take_dropped(struct recorder *recorder, size_t *count) {
    return *count = __atomic_exchange_n(&recorder->dropped, 0, __ATOMIC_RELAXED), CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) { USES(PLAIN); return set_kind(plain, kind, true); }
CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) { USES(PLAIN); return set_kind(plain, kind, false); }
CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc f) { USES(PLAIN); return clock_callback = f, CUPTI_SUCCESS; }
CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t, size_t *count) { return take_dropped(plain, count); }
CUptiResult cuptiActivityGetNextRecord(uint8_t *records, size_t valid, CUpti_Activity **record) { return next_record(records, valid, record); }

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request, CUpti_BuffersCallbackCompleteFunc complete) {
    USES(PLAIN);
    owner = getpid();
    return plain->request = request, plain->complete = complete, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t flags) {
    if (getpid() != owner) abort(); /* the real one hangs */
    pthread_mutex_lock(&lock);
    EACH(each, recorders) if (flags & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED || !device_is_busy) hand_over(each);
    pthread_mutex_unlock(&lock);
    return CUPTI_SUCCESS;
}

/* Under names of their own, since the headers declare them only from CUDA 13.3. */
#if VERSION >= 130300
#define FOR_SHARING(name, ...) \
    CUptiResult shared_##name(CUpti_SubscriberHandle, __VA_ARGS__) __asm__("cupti" #name "_v2"); \
    CUptiResult shared_##name(CUpti_SubscriberHandle handle, __VA_ARGS__)
#define OWN (&recorders[handle - subscribers])

FOR_SHARING(ActivityEnable, CUpti_ActivityKind kind, void *) { USES(V2); return set_kind(OWN, kind, true); }
FOR_SHARING(ActivityDisable, CUpti_ActivityKind kind, void *) { USES(V2); return set_kind(OWN, kind, false); }
FOR_SHARING(ActivityRegisterCallbacks, void (*request)(), void (*complete)()) { USES(V2); return OWN->request = request, OWN->complete = complete, CUPTI_SUCCESS; }
FOR_SHARING(ActivityGetNextRecord, uint8_t *records, size_t valid, CUpti_Activity **record) { return (void)handle, next_record(records, valid, record); }
FOR_SHARING(ActivityGetNumDroppedRecords, CUcontext, uint32_t, size_t *count) { return take_dropped(OWN, count); }
FOR_SHARING(GetTimestamp, uint64_t *ns) { return (void)handle, *ns = now(), CUPTI_SUCCESS; }
#endif
