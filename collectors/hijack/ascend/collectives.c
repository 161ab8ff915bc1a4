/* Hooks on HCCL. A collective is one kernel, whatever tasks carry it out. Its names are those of Huawei's tools. */
#include "tasks.h"

#define MAX_GROUP_STREAMS 16

static void describe(struct optap_kernel_record *kernel, const char *name) {
    kernel->name = optap_intern_constant(name);
    kernel->engine = OPTAP_ENGINE_LINK;
    kernel->communication = true;
}

/* ---- Groups. Inside one a call is only noted, and its tasks come as the outermost ends. ---- */

static __thread struct {
    unsigned depth, stream_count, calls_left_out;
    void *streams[MAX_GROUP_STREAMS];
} group;

static void add_to_group(void *stream) {
    for (unsigned i = 0; i < group.stream_count; i++)
        if (group.streams[i] == stream) return;
    if (group.stream_count < MAX_GROUP_STREAMS) group.streams[group.stream_count++] = stream;
    else group.calls_left_out++;
}

OPTAP_HOOK_FAMILY(start_group, "HcclGroupStart", 0, (), ()) { group.depth += OPTAP_FORWARD() == 0; }

/* Events time a group on each of its streams. msPTI reports each collective, and needs only one task to tie them to. */
OPTAP_HOOK_FAMILY(end_group, "HcclGroupEnd", 0, (), ()) {
    if (!group.depth || --group.depth) return;
    struct task tasks[MAX_GROUP_STREAMS];
    unsigned count = 0;
    for (bool by_mspti = false; count < group.stream_count && !by_mspti; count++) {
        struct task *task = &tasks[count];
        *task = (struct task){.kind = COLLECTIVE, .is_group = true, .work.origin = optap_call_origin(call)};
        if (call->recording) describe(&task->work.kernel, "hcom_group");
        begin_task(task, group.streams[count]);
        by_mspti = task->timer == BY_MSPTI && mspti_has_collectives;
    }
    if (call->recording && count == MAX_GROUP_STREAMS) optap_count_dropped(group.calls_left_out);
    group.stream_count = group.calls_left_out = 0;
    OPTAP_FORWARD();
    for (unsigned i = 0; i < count; i++) end_task(&tasks[i], call);
}

/* ---- Collectives ---- */

/* The stream comes last, after this many other parameters. */
#define BEFORE_1(type) type a
#define BEFORE_3(type) BEFORE_1(type), type b, type c
#define BEFORE_5(type) BEFORE_3(type), type d, type e
#define BEFORE_6(type) BEFORE_5(type), type f
#define BEFORE_7(type) BEFORE_6(type), type g
#define BEFORE_8(type) BEFORE_7(type), type h
#define BEFORE_9(type) BEFORE_8(type), type i

#define COLLECTIVE_HOOK(function, BEFORE, name)                                                     \
    OPTAP_HOOK_FAMILY(function, #function, 0, (BEFORE(word), void *stream), (BEFORE(), stream)) {   \
        if (runtime_is_simulated()) return;                                                         \
        if (group.depth && OPTAP_FORWARD(BEFORE(), stream) == 0) add_to_group(stream);              \
        if (group.depth) return;                                                                    \
        struct task task = {.kind = COLLECTIVE};                                                    \
        begin_task(&task, stream);                                                                  \
        if (OPTAP_FORWARD(BEFORE(), stream) == 0 && task.timer) describe(&task.work.kernel, name);  \
        end_task(&task, call);                                                                      \
    }

COLLECTIVE_HOOK(HcclBarrier, BEFORE_1, "hcom_barrier")
COLLECTIVE_HOOK(HcclBatchSendRecv, BEFORE_3, "hcom_batchSendRecv")
COLLECTIVE_HOOK(HcclBroadcast, BEFORE_5, "hcom_broadcast")
COLLECTIVE_HOOK(HcclAllGather, BEFORE_5, "hcom_allGather")
COLLECTIVE_HOOK(HcclSend, BEFORE_5, "hcom_send")
COLLECTIVE_HOOK(HcclRecv, BEFORE_5, "hcom_receive")
COLLECTIVE_HOOK(HcclAllReduce, BEFORE_6, "hcom_allReduce")
COLLECTIVE_HOOK(HcclReduceScatter, BEFORE_6, "hcom_reduceScatter")
COLLECTIVE_HOOK(HcclScatter, BEFORE_6, "hcom_scatter")
COLLECTIVE_HOOK(HcclAlltoAllVC, BEFORE_6, "hcom_alltoallvc")
COLLECTIVE_HOOK(HcclReduce, BEFORE_7, "hcom_reduce")
COLLECTIVE_HOOK(HcclAllGatherV, BEFORE_7, "hcom_allGatherV")
COLLECTIVE_HOOK(HcclAlltoAll, BEFORE_7, "hcom_alltoall")
COLLECTIVE_HOOK(HcclReduceScatterV, BEFORE_8, "hcom_reduceScatterV")
COLLECTIVE_HOOK(HcclAlltoAllV, BEFORE_9, "hcom_alltoallv")
