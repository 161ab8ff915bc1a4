/* The program's own profiler, making the calls that PyTorch's make. It counts the kernels that it is given. */
#include <cupti.h>
#include <dlfcn.h>
#include <time.h>

#define V2(name) ((CUptiResult(*)())dlsym(dlopen("libcupti.so.13", RTLD_LAZY), #name "_v2"))

static CUpti_SubscriberHandle subscriber;
static uint8_t records[1 << 20]; /* which must not be freed */
static int kernels;

static void ignore(void *, CUpti_CallbackDomain, CUpti_CallbackId, const void *) {}
static void request(uint8_t **buffer, size_t *size, size_t *) { *buffer = records, *size = sizeof records; }

/* Only those on the wall clock, since it registers no other. */
static void count(uint8_t *buffer, size_t, size_t used) {
    for (CUpti_Activity *record = NULL; buffer == records && !cuptiActivityGetNextRecord(buffer, used, &record);)
        kernels += ((CUpti_ActivityKernel10 *)record)->start / 1000000000 + 3600 > (uint64_t)time(NULL);
}

static void complete(CUcontext, uint32_t, uint8_t *buffer, size_t size, size_t used) { count(buffer, size, used); }

/* Kineto's first profile of any kind, up to August 2026. If it fails, all later ones are of the CPU alone. */
int subscribe(void) { return cuptiSubscribe(&subscriber, ignore, NULL); }

int start(void) { return cuptiActivityRegisterCallbacks(request, complete) ?: cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL); }

/* The cupti_monitor back end. */
int start_monitor(int shares) {
    struct { size_t size; const char *name; char *holder; size_t holder_size; uint8_t shares; } parameters = {sizeof parameters, "monitor", .shares = shares};
    return V2(cuptiSubscribe)(&subscriber, ignore, NULL, &parameters) ?: V2(cuptiActivityRegisterCallbacks)(subscriber, request, count)
        ?: V2(cuptiActivityEnable)(subscriber, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, NULL);
}

void stop_monitor(void) {
    V2(cuptiActivityDisable)(subscriber, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, NULL);
    cuptiUnsubscribe(subscriber);
}

int kernels_seen(void) { return cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED), kernels; }
