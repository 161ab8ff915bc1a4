/* Launches a tiny kernel in bursts, and prints the mean time per launch, the waits included.
 * With an argument it reads each launch's times too, which is the least that any profiler asks of the driver. */
#define _GNU_SOURCE
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define BURST 1000
#define WARM_UP_S 1.5 /* the kernel compiles and the profiler starts, once each */
#define MEASURE_S 3.0

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static void check(cl_int status) {
    if (status == CL_SUCCESS) return;
    fprintf(stderr, "OpenCL status %d\n", status);
    exit(1);
}

/* A threaded driver's speed depends on where the scheduler puts its workers, and on whether each launch wakes one.
 * So all threads share one core, where none preempts another on waking: the time is then the work done. */
static void take_turns_on_one_core(void) {
    cpu_set_t core;
    CPU_ZERO(&core);
    CPU_SET(sched_getcpu(), &core);
    if (sched_setaffinity(0, sizeof core, &core) != 0 ||
        (sched_getscheduler(0) == SCHED_OTHER && sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0}) != 0))
        perror("times will vary with the scheduler");
}

static void read_and_release(cl_event event) {
    cl_ulong time;
    check(clGetEventProfilingInfo(event, CL_PROFILING_COMMAND_START, sizeof time, &time, NULL));
    check(clGetEventProfilingInfo(event, CL_PROFILING_COMMAND_END, sizeof time, &time, NULL));
    check(clReleaseEvent(event));
}

static double run_for(double duration, cl_command_queue queue, cl_kernel kernel, bool with_events, long *launches) {
    size_t one = 1;
    cl_event events[BURST];
    double began = seconds();
    do {
        for (int i = 0; i < BURST; i++)
            check(clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &one, &one, 0, NULL, with_events ? &events[i] : NULL));
        check(clFinish(queue));
        for (int i = 0; with_events && i < BURST; i++) read_and_release(events[i]);
        *launches += BURST;
    } while (seconds() - began < duration);
    return seconds() - began;
}

int main(int argc, char **argv) {
    (void)argv;
    bool with_events = argc > 1;
    take_turns_on_one_core();
    cl_platform_id platform;
    cl_device_id device;
    cl_int status;
    check(clGetPlatformIDs(1, &platform, NULL));
    check(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL));
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, &status);
    cl_command_queue queue = clCreateCommandQueue(context, device, with_events ? CL_QUEUE_PROFILING_ENABLE : 0, &status);
    const char *source = "kernel void tiny(global int *x) { x[0]++; }";
    cl_program program = clCreateProgramWithSource(context, 1, &source, NULL, &status);
    check(clBuildProgram(program, 0, NULL, NULL, NULL, NULL));
    cl_kernel kernel = clCreateKernel(program, "tiny", &status);
    cl_mem buffer = clCreateBuffer(context, CL_MEM_READ_WRITE, sizeof(int), NULL, &status);
    check(clSetKernelArg(kernel, 0, sizeof buffer, &buffer));

    long warming = 0, timed = 0;
    run_for(WARM_UP_S, queue, kernel, with_events, &warming);
    double elapsed = run_for(MEASURE_S, queue, kernel, with_events, &timed);
    printf("{\"launch_ns\": %.1f, \"launches\": %ld}\n", elapsed * 1e9 / timed, warming + timed);
}
