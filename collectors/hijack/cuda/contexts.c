/* The program's contexts, and their devices and streams. */
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "probe.h"

#define MAX_CONTEXTS 64
#define MAX_DEVICES 64

static void *contexts[MAX_CONTEXTS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static struct device {
    char name[256], capability[32], uuid[48];
    int cores;
    size_t memory_bytes;
} devices[MAX_DEVICES];
static uint32_t device_count;
static uint64_t newly_used; /* a bit for each ordinal */
static pthread_once_t described = PTHREAD_ONCE_INIT;

static void describe(struct device *device, int ordinal) {
    unsigned char id[16];
    int major = 0, minor = 0;
    nvidia.cuDeviceGetName(device->name, sizeof device->name, ordinal);
    nvidia.cuDeviceGetAttribute(&major, ATTRIBUTE_MAJOR, ordinal);
    nvidia.cuDeviceGetAttribute(&minor, ATTRIBUTE_MINOR, ordinal);
    nvidia.cuDeviceGetAttribute(&device->cores, ATTRIBUTE_MULTIPROCESSORS, ordinal);
    nvidia.cuDeviceTotalMem_v2(&device->memory_bytes, ordinal);
    snprintf(device->capability, sizeof device->capability, "%d.%d", major, minor);
    if (nvidia.cuDeviceGetUuid_v2(id, ordinal) != RESULT_SUCCESS) return;
    char *end = stpcpy(device->uuid, "GPU-");
    for (int i = 0; i < 16; i++) end += sprintf(end, i == 4 || i == 6 || i == 8 || i == 10 ? "-%02x" : "%02x", id[i]);
}

/* All at once, since a peer copy's record can name any, and comes on a thread that must not call the driver. */
static void describe_devices(void) {
    int count = 0;
    nvidia.cuDeviceGetCount(&count);
    if (count > MAX_DEVICES) count = MAX_DEVICES;
    for (int ordinal = 0; ordinal < count; ordinal++) describe(&devices[ordinal], ordinal);
    __atomic_store_n(&device_count, (uint32_t)count, __ATOMIC_RELEASE);
}

optap_device gpu(uint32_t ordinal) {
    optap_device number = OPTAP_DEVICE(OPTAP_RUNTIME_CUDA, ordinal);
    if (ordinal >= __atomic_load_n(&device_count, __ATOMIC_ACQUIRE) || optap_device_declared(number)) return number;
    const struct device *device = &devices[ordinal];
    optap_declare_device(&(struct optap_device_info){
        .device = number,
        .vendor = "nvidia",
        .name = device->name,
        .target = device->capability,
        .uuid = *device->uuid ? device->uuid : NULL,
        .cores = device->cores,
        .memory_bytes = (int64_t)device->memory_bytes,
    });
    return number;
}

static void replace_context(void *old, void *new) {
    pthread_mutex_lock(&lock);
    void **place = NULL;
    for (int i = 0; i < MAX_CONTEXTS; i++) {
        if (new && contexts[i] == new) {
            place = NULL;
            break;
        }
        if (!place && contexts[i] == old) place = &contexts[i];
    }
    if (place) *place = new;
    pthread_mutex_unlock(&lock);
}

static void copy_contexts(void **known) {
    pthread_mutex_lock(&lock);
    memcpy(known, contexts, sizeof contexts);
    pthread_mutex_unlock(&lock);
}

void note_context(void *context) {
    pthread_once(&described, describe_devices);
    if (queue_of_context(context).device != OPTAP_HOST) replace_context(NULL, context);
}

/* Inside the driver, which is not to be called from here. */
void note_new_context(void *context) {
    uint32_t ordinal;
    if (nvidia.cuptiGetDeviceId(context, &ordinal) == RESULT_SUCCESS && ordinal < MAX_DEVICES)
        __atomic_fetch_or(&newly_used, UINT64_C(1) << ordinal, __ATOMIC_RELAXED);
}

/* In a pause no call is seen, and optap must still learn which GPUs to take readings of. */
void declare_new_devices(void) {
    uint64_t ordinals = __atomic_exchange_n(&newly_used, 0, __ATOMIC_RELAXED);
    if (ordinals) pthread_once(&described, describe_devices);
    for (; ordinals; ordinals &= ordinals - 1) gpu((uint32_t)__builtin_ctzll(ordinals));
}

void forget_context(void *context) { replace_context(context, NULL); }

void forget_contexts(void) {
    pthread_mutex_lock(&lock);
    memset(contexts, 0, sizeof contexts);
    pthread_mutex_unlock(&lock);
}

void synchronize_contexts(void) {
    void *known[MAX_CONTEXTS], *popped;
    copy_contexts(known);
    for (int i = 0; i < MAX_CONTEXTS; i++) {
        if (!known[i] || nvidia.cuCtxPushCurrent_v2(known[i]) != RESULT_SUCCESS) continue;
        nvidia.cuCtxSynchronize();
        nvidia.cuCtxPopCurrent_v2(&popped);
    }
}

struct optap_queue_record queue_of_context(void *context) {
    uint32_t ordinal, id = 0;
    if (!context || nvidia.cuptiGetDeviceId(context, &ordinal) != RESULT_SUCCESS) return UNKNOWN_QUEUE;
    nvidia.cuptiGetContextId(context, &id);
    return (struct optap_queue_record){-1, gpu(ordinal), id};
}

static bool find_in(void *context, void *stream, bool per_thread, struct optap_queue_record *queue) {
    uint32_t id;
    if (!context || nvidia.cuptiGetStreamIdEx(context, stream, per_thread, &id) != RESULT_SUCCESS) return false;
    *queue = queue_of_context(context);
    queue->stream = id;
    return true;
}

struct optap_queue_record queue_of_stream(void *current_context, void *stream, bool per_thread) {
    bool is_default = (uintptr_t)stream <= STREAM_PER_THREAD;
    per_thread = stream ? (uintptr_t)stream == STREAM_PER_THREAD : per_thread;
    struct optap_queue_record queue;
    if (find_in(current_context, is_default ? NULL : stream, per_thread, &queue)) return queue;
    void *known[MAX_CONTEXTS];
    copy_contexts(known);
    for (int i = 0; !is_default && i < MAX_CONTEXTS; i++)
        if (find_in(known[i], stream, false, &queue)) return queue;
    return queue_of_context(current_context);
}
