/* Hooks on HCCL. A collective is one kernel, whatever tasks carry it out. Its names are those of Huawei's tools. */
#include "tasks.h"

/* Inside a group a call is only noted, and its tasks come at the group's end. */
static __thread unsigned open_groups;

OPTAP_HOOK_FAMILY(start_group, "HcclGroupStart", 0, (), ()) { open_groups += OPTAP_FORWARD() == 0; }
OPTAP_HOOK_FAMILY(end_group, "HcclGroupEnd", 0, (), ()) { open_groups -= open_groups > 0; }

static void describe(struct optap_kernel_record *kernel, const char *name) {
    kernel->name = optap_intern_constant(name);
    kernel->engine = OPTAP_ENGINE_LINK;
    kernel->communication = true;
}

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
        if (open_groups || runtime_is_simulated()) return;                                          \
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
