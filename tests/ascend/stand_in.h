/* What the stand-in runtime has beyond the functions that the shipped rt.h declares. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"

typedef struct {
    uint32_t x, y, z;
} dim3;

struct task {
    const char *name;
    uint64_t blocks;   /* or a collective's elements */
    const char *group; /* of a collective, as is the dtype */
    int dtype;
    bool replayed;
    int device, stream;
    int64_t start_ns;
};

int stand_in_run(struct task *task, void *stream);
int stand_in_stall(void *stream, uint32_t us); /* as a wait for another stream does */

/* libprofapi.so and libmsprofiler.so */
typedef void task_listener(const struct task *task);
int MsprofRegisterProfileCallback(task_listener *callback);
int MsprofInit(uint32_t source, void *settings, uint32_t bytes);
int aclprofInit(const char *folder, size_t length);
void stand_in_report(const struct task *task);
int stand_in_profiled_tasks(void);

int stand_in_most_events(void);
int stand_in_live_events(void);
int stand_in_captured_events(void); /* recorded on a stream that is capturing, or updating a graph */

int aclrtSetDevice(int32_t device);
int aclmdlRICaptureTaskUpdateBegin(void *stream, void *tasks);
int aclmdlRICaptureTaskUpdateEnd(void *stream);
int rtStreamBeginCapture(void *stream, int mode);
int rtStreamEndCapture(void *stream, void **graph);
int rtModelExecute(void *graph, void *stream, uint32_t flags);
int aclrtLaunchSIMTKernelWithHostArgs(void *function, dim3 grid, dim3 block, size_t buffer, void *stream, void *config,
                                      void *args, size_t bytes, void *placeholders, size_t count);
int aclrtMemcpyBatchAsync(void **to, size_t *rooms, void **from, size_t *sizes, size_t count, void *attributes,
                          size_t *indexes, size_t attribute_count, size_t *failed, void *stream);
