/* Checks an operator's plan, and launches it through the runtime as CANN's operators do. */
#include "operator.h"

#include <stdlib.h>

#include "../include/acl/acl.h"
#include "../include/optap_simulator.h"

#define ACLNN_ERR_PARAM_NULLPTR 161001
#define ACLNN_ERR_PARAM_INVALID 161002
#define MOST_ELEMENTS_WITH_DATA 4096
#define MOST_TENSORS (MOST_INPUTS + MOST_OUTPUTS)

/* The simulated runtime runs a kernel inside its launch. */
static __thread struct {
    const struct plan *plan;
    const char *fault;
} running;

static Tensor tensor_of(const struct plan *plan, int i) {
    return i < MOST_INPUTS ? plan->in[i] : plan->out[i - MOST_INPUTS];
}

static uint64_t count_parts(const struct plan *plan) { return plan->out_list ? plan->out_list->count : 1; }

/* The plan for one place in the lists, or the whole of a plan that has none. */
static struct plan part_of(const struct plan *plan, uint64_t place) {
    struct plan part = *plan;
    if (plan->out_list) part.out[0] = plan->out_list->tensors[place];
    if (plan->number_list) part.number[0] = plan->number_list->scalars[place]->value;
    for (int i = 0; i < MOST_INPUTS && plan->in_lists[i]; i++) part.in[i] = plan->in_lists[i]->tensors[place];
    return part;
}

static int check_tensors(struct plan part) {
    for (int i = 0; i < MOST_TENSORS; i++) {
        Tensor tensor = tensor_of(&part, i);
        if (tensor && (!element_bytes(tensor->dtype) || tensor->axes > MOST_AXES))
            return optapSimFail(ACLNN_ERR_PARAM_INVALID, "aclnn%s takes no tensor of aclDataType %d with %d axes",
                                part.kernel->name, tensor->dtype, tensor->axes);
    }
    return ACL_SUCCESS;
}

int make_plan(struct plan plan, uint64_t *workspace_bytes, struct plan **made) {
    if (!workspace_bytes || !made) return ACLNN_ERR_PARAM_NULLPTR;
    for (uint64_t place = 0; place < count_parts(&plan); place++) {
        int error = check_tensors(part_of(&plan, place));
        if (error) return error;
    }
    if (!(*made = malloc(sizeof plan))) return ACL_ERROR_RT_MEMORY_ALLOCATION;
    **made = plan;
    *workspace_bytes = 0;
    return ACL_SUCCESS;
}

static bool is_small(const struct plan *part) {
    for (int i = 0; i < MOST_TENSORS; i++)
        if (tensor_of(part, i) && tensor_of(part, i)->count > MOST_ELEMENTS_WITH_DATA) return false;
    return true;
}

/* With --no-compute, counters and flags still work. A small result of large tensors, such as a loss, is zero. */
static void compute_little(const struct plan *part) {
    if (is_small(part) && part->compute && !part->compute(part)) return;
    for (int i = 0; i < MOST_OUTPUTS; i++) {
        Tensor out = part->out[i];
        for (int64_t at = 0; out && out->count <= MOST_ELEMENTS_WITH_DATA && at < out->count; at++) put(out, at, 0);
    }
}

static optapSimCost run(const void *args, uint32_t blocks) {
    optapSimCost cost = {.flops = running.plan->flops};
    for (uint64_t place = 0; place < count_parts(running.plan) && !running.fault; place++) {
        struct plan part = part_of(running.plan, place);
        if (optapSimComputes()) running.fault = part.compute(&part);
        else compute_little(&part);
        for (int i = 0; i < MOST_TENSORS; i++) {
            Tensor tensor = tensor_of(&part, i);
            if (tensor) cost.bytes += (double)tensor->count * element_bytes(tensor->dtype);
        }
    }
    return cost;
}

/* Threads that load a kernel at once each get a good one. */
static aclError load_kernel(struct kernel *kernel, bool on_cubes, aclrtFuncHandle *function) {
    if ((*function = __atomic_load_n(&kernel->function, __ATOMIC_ACQUIRE))) return ACL_SUCCESS;
    aclrtBinaryLoadOption magic = {ACL_RT_BINARY_LOAD_OPT_MAGIC, {0}};
    magic.value.magic = on_cubes ? ACL_RT_BINARY_MAGIC_ELF_AICORE : ACL_RT_BINARY_MAGIC_ELF_VECTOR_CORE;
    aclrtBinHandle binary;
    aclError error = aclrtBinaryLoadFromData("", 1, &(aclrtBinaryLoadOptions){&magic, 1}, &binary)
                         ?: aclrtBinaryGetFunction(binary, kernel->name, function)
                         ?: optapSimDefineKernel(kernel->name, run);
    if (!error) __atomic_store_n(&kernel->function, *function, __ATOMIC_RELEASE);
    return error;
}

static uint32_t count_cores(bool cubes) {
    static int64_t known[2];
    int64_t cores = __atomic_load_n(&known[cubes], __ATOMIC_RELAXED);
    if (!cores && !cubes) aclrtGetDeviceInfo(0, ACL_DEV_ATTR_VECTOR_CORE_NUM, &cores);
    if (!cores) aclrtGetDeviceInfo(0, ACL_DEV_ATTR_AICORE_CORE_NUM, &cores);
    __atomic_store_n(&known[cubes], cores, __ATOMIC_RELAXED);
    return (uint32_t)cores;
}

int launch_plan(struct plan *plan, void *stream) {
    if (!plan) return ACLNN_ERR_PARAM_NULLPTR;
    void *buffers[MOST_TENSORS];
    for (int i = 0; i < MOST_TENSORS; i++) buffers[i] = tensor_of(plan, i) ? tensor_of(plan, i)->data : NULL;
    running.plan = plan;
    running.fault = NULL;
    bool on_cubes = plan->flops > 0;
    aclrtFuncHandle function;
    aclError error = load_kernel(plan->kernel, on_cubes, &function)
                         ?: aclrtLaunchKernelWithHostArgs(function, count_cores(on_cubes), stream, NULL, buffers,
                                                          sizeof buffers, NULL, 0);
    if (running.fault) error = optapSimFail(ACLNN_ERR_PARAM_INVALID, "aclnn%s: %s", plan->kernel->name, running.fault);
    free(plan);
    return error;
}

/* Stands for any operator that this library lacks. The collector names the task, and costs it, by its op. */
OPTAP_EXPORT int optapSimLaunchUncomputed(void *workspace, uint64_t bytes, struct plan *plan, void *stream) {
    static struct kernel kernel = {"uncomputed", NULL};
    return make_plan((struct plan){.kernel = &kernel}, &bytes, &plan) ?: launch_plan(plan, stream);
}
