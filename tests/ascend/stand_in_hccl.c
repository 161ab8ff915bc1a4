/* A stand-in for libhccl.so. A collective takes a microsecond for each element. */
#include "stand_in.h"

static int run(const char *name, uint64_t count, int dtype, const char *group, void *stream) {
    if (!group) return 2;
    return stand_in_run(&(struct task){name, .blocks = count, .group = group, .dtype = dtype}, stream);
}

/* As FFTS+ tasks, which are no kernels. A communicator is its group's name. */
int HcclAllReduce(void *from, void *to, uint64_t count, int dtype, int op, const char *group, void *stream) {
    return run("hcom_allReduce__503_0_1", count, dtype, group, stream);
}

/* With a kernel inside, as in HCCL's vector mode. */
int HcclAlltoAllV(void *from, const uint64_t *counts, void *offsets, int dtype, void *to, void *to_counts,
                  void *to_offsets, int to_dtype, const char *group, void *stream) {
    return stand_in_run(&(struct task){"aiv_all_to_all", .blocks = 1}, stream)
               ?: run("hcom_alltoallv__503_1_1", counts[0], dtype, group, stream);
}

/* In a group of one, which needs no task. */
int HcclBarrier(const char *group, void *stream) { return 0; }
