/* A stand-in for libhccl.so. A collective takes a microsecond for each element.
 * With -DHCOMM it is libhcomm.so, which has the groups, after hccl_group.cc of CANN's hcomm: they nest, belong to a
 * thread, and launch nothing until the outermost ends, which then waits for the streams. */
#include "stand_in.h"

int stand_in_issue(struct task task, void *stream);

#ifdef HCOMM
int rtStreamSynchronize(void *stream);

static __thread struct {
    struct task task;
    void *stream;
} deferred[8];
static __thread int depth, waiting;

int stand_in_issue(struct task task, void *stream) {
    if (!depth) return stand_in_run(&task, stream);
    deferred[waiting].task = task, deferred[waiting++].stream = stream;
    return 0;
}

int HcclGroupStart(void) { return depth++, 0; }

int HcclGroupEnd(void) {
    if (!depth) return 5;
    if (--depth) return 0;
    for (int i = 0; i < waiting; i++) stand_in_run(&deferred[i].task, deferred[i].stream);
    while (waiting) rtStreamSynchronize(deferred[--waiting].stream);
    return 0;
}
#else
static int run(const char *name, uint64_t count, int dtype, const char *group, void *stream) {
    if (!group) return 2;
    return stand_in_issue((struct task){name, .blocks = count, .group = group, .dtype = dtype}, stream);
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
#endif
