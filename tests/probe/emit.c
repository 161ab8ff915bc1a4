/* A native program that records through the core, for tests that need no PyTorch. Each argument is a step:
 *   ops=N   name=TEXT   open=TEXT   wait (print "waiting", read a line)   devices   standdown   churn=N */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "optap.h"

static void ops(long count, const char *name) {
    while (count--) optap_end(optap_begin_op(optap_intern_string(name), 0, -1));
}

static void kernel(optap_device device, const char *name, int64_t start_ns, int64_t duration_ns) {
    optap_record_kernel(&(struct optap_kernel_record){
        .origin = optap_current_origin(NULL), .name = optap_intern_string(name), .device = device, .stream = 7,
        .start_ns = start_ns, .duration_ns = duration_ns, .engine = OPTAP_ENGINE_GPU, .grid = {4, 2, 1}});
}

/* Two steps, whose kernels run after the step that launched them has ended. */
static void devices(void) {
    optap_device gpu = OPTAP_DEVICE(OPTAP_RUNTIME_HIP, 3);
    struct optap_device_info info = {.device = gpu, .vendor = "amd", .name = "Stand-in", .target = "gfx90a:xnack+"};
    for (int step = 0; step < 2; step++) {
        optap_declare_device(&info);
        optap_scope *outer = optap_begin_op(optap_intern_string("outer"), 0, -1);
        kernel(gpu, "direct", optap_now() + 100000000, 1000);
        optap_scope *inner = optap_begin_op(optap_intern_string("inner"), 0, -1);
        kernel(gpu, "nested", optap_now() + 100000000, 200);
        optap_record_transfer(&(struct optap_transfer_record){
            .origin = optap_current_origin(NULL), .device = gpu, .start_ns = optap_now(), .duration_ns = 30,
            .bytes = 4096, .direction = OPTAP_DIRECTION_HOST_TO_DEVICE});
        optap_end(inner);
        optap_end(outer);
        optap_step(OPTAP_STEP_SOURCE_EXPLICIT);
    }
    kernel(gpu, "ncclDevKernel_AllReduce", optap_now(), 5);
    kernel(gpu, "no start", 0, 5);
    kernel(gpu, "ends first", optap_now(), -5);
    kernel(gpu, "next year", optap_now(), 31536000000000000);
}

int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        const char *step = argv[i];
        if (!strncmp(step, "ops=", 4)) ops(atol(step + 4), "op");
        if (!strncmp(step, "name=", 5)) ops(1, step + 5);
        if (!strncmp(step, "open=", 5)) optap_begin_op(optap_intern_string(step + 5), 0, -1);
        if (!strcmp(step, "devices")) devices();
        if (!strcmp(step, "wait")) {
            puts("waiting");
            fflush(stdout);
            while (getchar() > '\n') {}
        }
        if (!strcmp(step, "standdown")) {
            while (optap_recording()) ops(1000, "op");
            puts("stood down");
        }
        for (long left = strncmp(step, "churn=", 6) ? 0 : atol(step + 6); left > 0; left--) {
            if (fork() == 0) {
                ops(1, "child");
                _exit(0);
            }
            wait(NULL);
        }
    }
    return 0;
}
