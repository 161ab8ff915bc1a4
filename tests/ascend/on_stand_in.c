/* Programs for the stand-in runtime, chosen by the first argument. */
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <runtime/rt.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "stand_in.h"

#define OK(call) assert((call) == 0)
#define AN_HOUR 3600000000u

int aclnnMatmulGetWorkspaceSize(int, int, int, int, int, double, uint64_t *, void **);
int aclnnMatmul(void *, uint64_t, void *, void *);
int aclnnNpuFormatCastCalculateSizeAndFormat(long, long, long, long, long, long);
int aclnnUnforeseen(long, long, long, long, long, long, long, long, long, float, double);
int HcclAllReduce(void *, void *, uint64_t, int, int, const char *, void *);
int HcclAlltoAllV(void *, const uint64_t *, void *, int, void *, void *, void *, int, const char *, void *);
int HcclBarrier(const char *, void *);
int HcclGroupStart(void);
int HcclGroupEnd(void);

static rtStream_t stream;

static int launch_on(rtStream_t queue, const char *name, uint32_t us) {
    rtBinHandle binary;
    OK(rtDevBinaryRegister(&(rtDevBinary_t){RT_DEV_BINARY_MAGIC_ELF_AIVEC, 0, "image", 5}, &binary));
    OK(rtFunctionRegister(binary, name, name, name, 0));
    return rtKernelLaunch(name, us, NULL, 0, NULL, queue);
}

static int launch(const char *name, uint32_t us) { return launch_on(stream, name, us); }

static void plain(void) {
    static char host[300000];
    void *device, *executor;
    uint64_t bytes;
    OK(rtMalloc(&device, sizeof host, 0, 0));
    OK(rtMemcpy(device, sizeof host, host, 100, RT_MEMCPY_HOST_TO_DEVICE));
    OK(launch("long", 500000));
    OK(launch("short", 500));
    assert(launch("refused", 0) == 107000);
    OK(aclnnMatmulGetWorkspaceSize(100, 100, 100, 100, 100, 200.0, &bytes, &executor));
    OK(aclnnMatmul(NULL, bytes, executor, stream));
    OK(rtMemcpyAsync(host, sizeof host, device, sizeof host, RT_MEMCPY_DEFAULT, stream));
    OK(rtStreamSynchronize(stream));
    OK(rtFree(device));
    OK(rtDeviceReset(1));
    printf("%d events left", stand_in_live_events());
}

static void *launch_many(void *name) {
    rtStream_t own;
    OK(rtSetDevice(getenv("ONE_DEVICE") ? 1 : ((char *)name)[1] - '0'));
    OK(rtStreamCreate(&own, 0));
    for (int i = 0; i < 300; i++) OK(launch_on(own, name, 1));
    OK(rtStreamSynchronize(own));
    return NULL;
}

static void threads(void) {
    static char names[][3] = {"t0", "t1", "t2", "t3"};
    pthread_t workers[4];
    for (int i = 0; i < 4; i++) OK(pthread_create(&workers[i], NULL, launch_many, names[i]));
    for (int i = 0; i < 4; i++) OK(pthread_join(workers[i], NULL));
}

static void forks(void) {
    OK(launch("before_fork", 20000));
    int status;
    if (fork() == 0) exit(launch("in_child", 10));
    assert(wait(&status) > 0 && status == 0);
}

static void graph(void) {
    void *captured;
    OK(launch("eager", 10));
    OK(rtStreamBeginCapture(stream, 0));
    OK(launch("captured", 10));
    OK(rtStreamEndCapture(stream, &captured));
    OK(aclmdlRICaptureTaskUpdateBegin(stream, captured));
    OK(launch("updated", 10));
    OK(aclmdlRICaptureTaskUpdateEnd(stream));
    assert(aclmdlRICaptureTaskUpdateBegin(stream, NULL) == 107000);
    OK(rtModelExecute(captured, stream, 0));
    OK(rtStreamSynchronize(stream));
    printf("%d captured events", stand_in_captured_events());
}

/* The first kernel holds the rest back, so that all of them are outstanding at once. */
static void crowd(void) {
    OK(launch("blocker", 300000));
    for (int i = 0; i < 999; i++) OK(launch("queued", 1));
    printf("%d", stand_in_most_events());
    int (*create)(void **, uint32_t) = dlsym(RTLD_DEFAULT, "rtEventCreateWithFlag");
    void *event;
    for (int i = 0; i < 1023; i++) OK(create(&event, 0));
    assert(create(&event, 0) == 207007);
}

static void wide_calls(void) {
    char from[2][64] = {"first", "second"};
    void *to[2];
    size_t sizes[] = {16, 48}, failed = 0;
    for (int i = 0; i < 2; i++) OK(rtMalloc(&to[i], 64, 0, 0));
    OK(aclrtMemcpyBatchAsync(to, sizes, (void *[]){from[0], from[1]}, sizes, 2, NULL, NULL, 0, &failed, stream));
    assert(failed == SIZE_MAX && strcmp(to[1], "second") == 0);
    OK(aclrtLaunchSIMTKernelWithHostArgs(to, (dim3){1, 2, 3}, (dim3){4, 5, 6}, 7, stream, NULL, NULL, 8, NULL, 9));
    OK(aclnnNpuFormatCastCalculateSizeAndFormat(1, 2, 3, 4, 5, 6));
    OK(aclnnUnforeseen(1, 2, 3, 4, 5, 6, 7, 8, 9, 0.5f, 0.25));
}

static void selections(void) {
    OK(rtSetDevice(1));
    errno = 0;
    assert(rtSetDevice(9) == 107001 && errno == ENODEV);
    OK(rtSetDevice(2));
}

static void on_request(uint8_t **buffer, size_t *bytes, size_t *most) { *buffer = malloc(*bytes = 4096); }
static void on_complete(uint8_t *buffer, size_t bytes, size_t used) { printf("%zu bytes", used); }

static void own_mspti(void) {
    OK(launch("before", 10));
    void *mspti = dlopen("libmspti.so", RTLD_NOW);
    void *subscriber;
    OK(((int (*)(void **, void *, void *))dlsym(mspti, "msptiSubscribe"))(&subscriber, NULL, NULL));
    OK(((int (*)(void *, void *))dlsym(mspti, "msptiActivityRegisterCallbacks"))(on_request, on_complete));
    OK(((int (*)(int))dlsym(mspti, "msptiActivityEnable"))(2));
    OK(launch("after", 10));
    OK(rtStreamSynchronize(stream));
    OK(((int (*)(uint32_t))dlsym(mspti, "msptiActivityFlushAll"))(1));
    OK(((int (*)(void *))dlsym(mspti, "msptiUnsubscribe"))(subscriber));
}

static void own_profiler(void) {
    OK(MsprofInit(0xFF, NULL, 0));
    OK(launch("before", 10));
    OK(getenv("ACL_JSON") ? MsprofInit(2, "{}", 2) : aclprofInit(".", 1));
    OK(launch("after", 10));
    printf("%d profiled", stand_in_profiled_tasks());
}

static void collectives(void) {
    OK(launch("before", 10));
    OK(HcclAllReduce(NULL, NULL, 2000, 4, 0, "world", stream));
    assert(HcclAllReduce(NULL, NULL, 2000, 4, 0, NULL, stream) == 2);
    OK(HcclAlltoAllV(NULL, &(uint64_t){3000}, NULL, 11, NULL, NULL, NULL, 11, "experts", stream));
    OK(HcclBarrier("alone", stream));
    OK(rtStreamSynchronize(stream));
}

/* Nested as torch_npu nests them. The last collective keeps the group's end waiting until the others are reported. */
static void grouped(void) {
    rtStream_t other;
    OK(rtStreamCreate(&other, 0));
    OK(launch("before", 10));
    OK(HcclGroupStart() || HcclGroupStart());
    OK(HcclAllReduce(NULL, NULL, 2000, 4, 0, "world", stream));
    OK(HcclGroupEnd());
    OK(HcclAllReduce(NULL, NULL, 3000, 4, 0, "world", stream));
    OK(HcclAllReduce(NULL, NULL, 200000, 4, 0, "world", other));
    OK(HcclGroupEnd());
    OK(HcclGroupStart());
    assert(HcclAllReduce(NULL, NULL, 2000, 4, 0, NULL, stream) == 2);
    OK(HcclGroupEnd());
    assert(HcclGroupEnd() == 5);
}

static void random_tasks(void) {
    int (*described)(void *, void *, void *) = dlsym(RTLD_DEFAULT, "aclrtRandomNumAsync");
    int (*control)(uintptr_t *, uint32_t, uint32_t) = dlsym(RTLD_DEFAULT, "rtGeneralCtrl");
    /* Normal, in bfloat16. The seed is one byte among others, and the count an address. */
    uint8_t description[104] = {27, [4] = 2, [65] = 42, 0xff, [73] = 1, [80] = 1, 0x10, [89] = 8};
    OK(described(description, stream, NULL));
    rtStarsDsaSqe_t entry = {.sqeHeader.type = 15, .functionType = 1, .dataType = 6, .paramAddrValBitmap = 0x60,
                             .dsaCfgSeedLow = 7, .dsaCfgNumberLow = 500};
    uintptr_t values[] = {(uintptr_t)&entry, sizeof entry, (uintptr_t)stream, 0};
    OK(control(values, 3, 6));
    entry.functionType = 0;
    OK(control(values, 4, 11));
    OK(control((uintptr_t[]){1, 64, 3}, 3, 12));
}

/* Its last kernels end after msPTI has been read, and are still unread as it exits. */
static void exits_at_once(void) {
    OK(launch("early", 100000));
    OK(rtStreamSynchronize(stream));
    for (int i = 0; i < 3000; i++) OK(launch("late", 1));
    OK(rtStreamSynchronize(stream));
}

/* More than the probe has room for while it waits for msPTI. */
static void flood(void) {
    for (int i = 0; i < 100000; i++) {
        OK(rtKernelLaunch("flood", 1, NULL, 0, NULL, stream));
        if (i % 500 == 499) OK(rtStreamSynchronize(stream));
    }
}

static sem_t stuck, freed;
static void stick(void) { sem_post(&stuck), sem_wait(&freed); }

static void *launch_into_full_queue(void *unused) {
    OK(rtSetDevice(1));
    OK(rtKernelLaunch("stuck", 7, stick, 1, NULL, NULL));
    return NULL;
}

static void overtakes(void) {
    pthread_t other;
    OK(sem_init(&stuck, 0, 0) || sem_init(&freed, 0, 0));
    OK(pthread_create(&other, NULL, launch_into_full_queue, NULL));
    OK(sem_wait(&stuck));
    for (uint32_t blocks = 1; blocks <= 3; blocks++) OK(launch("overtaking", blocks));
    OK(sem_post(&freed) || pthread_join(other, NULL));
}

static void hang(void) {
    OK(launch("finished", 10));
    OK(launch("endless", AN_HOUR));
    OK(launch("behind_it", 10));
}

/* The record of the first kernel comes after the replay's launch, and says nothing of the replay. */
static void replay_behind(uint32_t us) {
    OK(launch("known", 10));
    OK(rtStreamSynchronize(stream));
    OK(rtDeviceReset(0)); /* makes the probe read msPTI, which it then trusts */
    OK(launch("first", 100000));
    OK(stand_in_stall(stream, us));
    OK(rtModelExecute(&stream, stream, 0));
}

static void only_replay(void) { OK(rtModelExecute(&stream, stream, 0) || rtStreamSynchronize(stream)); }
static void late_replay(void) { replay_behind(200000); }
static void hung_replay(void) { replay_behind(AN_HOUR); }

static void backwards(void) { OK(launch("backwards", 10)); }

/* Neither waits nor exits, until its input ends. */
static void linger(void) {
    OK(launch("unawaited", 10));
    getchar();
    raise(SIGKILL);
}

static void unloaded(void) {
    void *library = dlopen(getenv("SECOND_RUNTIME"), RTLD_NOW);
    int (*set_device)(int32_t) = dlsym(library, "rtSetDevice");
    OK(dlclose(library));
    assert(dlopen(getenv("OTHER_LIBRARY"), RTLD_NOW));
    printf("%#x", set_device(0));
}

int main(int count, char **arguments) {
#define PROGRAM(name) {#name, name}
    static const struct {
        const char *name;
        void (*run)(void);
    } programs[] = {PROGRAM(plain),      PROGRAM(threads),    PROGRAM(forks),     PROGRAM(graph),
                    PROGRAM(crowd),      PROGRAM(wide_calls), PROGRAM(selections), PROGRAM(own_mspti),
                    PROGRAM(hang),       PROGRAM(backwards),  PROGRAM(linger),    PROGRAM(unloaded),
                    PROGRAM(flood),      PROGRAM(overtakes),  PROGRAM(collectives), PROGRAM(own_profiler),
                    PROGRAM(random_tasks), PROGRAM(exits_at_once), PROGRAM(grouped), PROGRAM(late_replay),
                    PROGRAM(hung_replay), PROGRAM(only_replay)};
    OK(aclrtSetDevice(1));
    OK(rtStreamCreate(&stream, 0));
    for (size_t i = 0; i < sizeof programs / sizeof *programs; i++)
        if (strcmp(programs[i].name, arguments[1]) == 0) return programs[i].run(), 0;
    return 2;
}
