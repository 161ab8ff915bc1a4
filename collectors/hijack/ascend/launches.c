/* Hooks on every form of launch, and on the aclnn operators that make most of them. */
#include "tasks.h"

typedef struct {
    uint32_t x, y, z;
} dim3;

struct launch_names {
    const char *library, *kernel, *op;
};

static struct kernel kernel_named(const char *name, enum optap_engine engine) {
    return (struct kernel){optap_intern_string(name && *name ? name : OPTAP_UNNAMED_KERNEL), engine};
}

static struct kernel on_vector_core(struct kernel kernel) {
    return (struct kernel){kernel.name, OPTAP_ENGINE_AI_VECTOR};
}

static void describe(struct optap_kernel_record *record, struct kernel kernel, dim3 grid, dim3 block) {
    *record = (struct optap_kernel_record){
        .name = kernel.name,
        .engine = kernel.engine,
        .grid = {grid.x, grid.y, grid.z},
        .block = {block.x, block.y, block.z},
    };
}

/* Arguments on the host have no types here, so each word that could be an address is noted. */
static void note_arguments(struct optap_call *call, const void *arguments, uint32_t bytes) {
    for (size_t at = 0; arguments && at + sizeof(word) <= bytes && optap_checks_host_memory(); at += sizeof(word)) {
        word value;
        __builtin_memcpy(&value, (const char *)arguments + at, sizeof value);
        if (value >> 32 && !(value >> 57)) OPTAP_NOTE(&call->memory, OPTAP_ACTION_PASS, OPTAP_SPACE_ANY, (void *)value);
    }
}

/* How rtArgsEx_t begins. */
struct argument_block {
    const void *arguments, *host_inputs;
    uint32_t bytes;
};

#define ARGUMENTS(start, bytes) note_arguments(call, (const void *)(start), (uint32_t)(bytes))
#define ARGUMENT_BLOCK(block) \
    if (block && optap_checks_host_memory()) \
    ARGUMENTS(((struct argument_block *)block)->arguments, ((struct argument_block *)block)->bytes)

/* The kernel is looked up only after a launch that worked, since the runtime has then vouched for its handle. */
#define SHAPED_LAUNCH_HOOK(id, symbols, parameters, arguments, kernel_, grid, block, ...)                  \
    OPTAP_HOOK_FAMILY(id, symbols, 0, parameters, arguments) {                                             \
        struct task task = {.kind = KERNEL};                                                               \
        __VA_ARGS__;                                                                                       \
        begin_task(&task, stream);                                                                         \
        if (OPTAP_FORWARD arguments == 0 && task.timer) describe(&task.work.kernel, kernel_, grid, block); \
        end_task(&task, call);                                                                             \
    }

#define LAUNCH_HOOK(id, symbols, parameters, arguments, kernel_, ...) \
    SHAPED_LAUNCH_HOOK(id, symbols, parameters, arguments, kernel_, ((dim3){blocks, 1, 1}), (dim3){0}, __VA_ARGS__)

/* ---- By stub ---- */

LAUNCH_HOOK(by_stub, "rtKernelLaunch", (const void *stub, uint32_t blocks, word a, word b, word c, void *stream),
            (stub, blocks, a, b, c, stream), kernel_by_stub(stub), ARGUMENTS(a, b))

LAUNCH_HOOK(by_stub_flagged, "rtKernelLaunchWithFlag",
            (const void *stub, uint32_t blocks, word a, word b, void *stream, word flags),
            (stub, blocks, a, b, stream, flags), kernel_by_stub(stub), ARGUMENT_BLOCK(a))

LAUNCH_HOOK(by_stub_configured, "rtKernelLaunchWithFlagV2",
            (const void *stub, uint32_t blocks, word a, word b, void *stream, word flags, word config),
            (stub, blocks, a, b, stream, flags, config), kernel_by_stub(stub), ARGUMENT_BLOCK(a))

LAUNCH_HOOK(vector_by_stub, "rtVectorCoreKernelLaunch",
            (const void *stub, uint32_t blocks, word a, word b, void *stream, word flags, word config),
            (stub, blocks, a, b, stream, flags, config), on_vector_core(kernel_by_stub(stub)), ARGUMENT_BLOCK(a))

/* ---- By binary and tiling key ---- */

LAUNCH_HOOK(by_key, "rtKernelLaunchWithHandle rtKernelLaunchWithHandleV2",
            (void *binary, uint64_t key, uint32_t blocks, word a, word b, void *stream, word config),
            (binary, key, blocks, a, b, stream, config), kernel_by_key(binary, key), ARGUMENT_BLOCK(a))

LAUNCH_HOOK(vector_by_key, "rtVectorCoreKernelLaunchWithHandle",
            (void *binary, uint64_t key, uint32_t blocks, word a, word b, void *stream, word config),
            (binary, key, blocks, a, b, stream, config), on_vector_core(kernel_by_key(binary, key)), ARGUMENT_BLOCK(a))

/* ---- By function handle, grouped by where the stream comes ---- */

LAUNCH_HOOK(stream_third,
            "rtsLaunchKernelWithConfig rtsLaunchCpuKernel rtLaunchKernelWithArgsArray"
            ACL(aclrtLaunchKernelWithConfig) ACL(aclrtLaunchKernelWithArgsArray),
            (void *function, uint32_t blocks, void *stream, word a, word b, word c),
            (function, blocks, stream, a, b, c), kernel_by_function(function))

LAUNCH_HOOK(with_device_args, "rtsLaunchKernelWithDevArgs",
            (void *function, uint32_t blocks, void *stream, word a, word b, word c, word d),
            (function, blocks, stream, a, b, c, d), kernel_by_function(function))

LAUNCH_HOOK(with_host_args, "rtsLaunchKernelWithHostArgs" ACL(aclrtLaunchKernelWithHostArgs),
            (void *function, uint32_t blocks, void *stream, word a, word b, word c, word d, word e),
            (function, blocks, stream, a, b, c, d, e), kernel_by_function(function), ARGUMENTS(b, c))

LAUNCH_HOOK(stream_fourth, "rtLaunchKernelByFuncHandle rtLaunchKernelByFuncHandleV2 rtLaunchKernelByFuncHandleV3",
            (void *function, uint32_t blocks, word a, void *stream, word b), (function, blocks, a, stream, b),
            kernel_by_function(function))

LAUNCH_HOOK(stream_fifth, ACL(aclrtLaunchKernel), (void *function, uint32_t blocks, word a, word b, void *stream),
            (function, blocks, a, b, stream), kernel_by_function(function))

LAUNCH_HOOK(stream_sixth, ACL(aclrtLaunchKernelV2),
            (void *function, uint32_t blocks, word a, word b, word c, void *stream),
            (function, blocks, a, b, c, stream), kernel_by_function(function))

SHAPED_LAUNCH_HOOK(simt_with_array, ACL(aclrtLaunchSIMTKernelWithArgsArray),
                   (void *function, dim3 grid, dim3 block, word buffer, void *stream, word a, word b),
                   (function, grid, block, buffer, stream, a, b), kernel_by_function(function), grid, block)

SHAPED_LAUNCH_HOOK(simt_with_host_args, ACL(aclrtLaunchSIMTKernelWithHostArgs),
                   (void *function, dim3 grid, dim3 block, word buffer, void *stream, word a, word b, word c, word d,
                    word e),
                   (function, grid, block, buffer, stream, a, b, c, d, e), kernel_by_function(function), grid, block)

/* ---- On the AI CPU, by name ---- */

LAUNCH_HOOK(cpu_by_op, "rtAicpuKernelLaunchExWithArgs",
            (word type, const char *name, uint32_t blocks, word a, word b, void *stream, word flags),
            (type, name, blocks, a, b, stream, flags), kernel_named(name, OPTAP_ENGINE_AI_CPU))

LAUNCH_HOOK(cpu_by_library, "rtCpuKernelLaunchWithFlag",
            (word library, const char *name, uint32_t blocks, word a, word b, void *stream, word flags),
            (library, name, blocks, a, b, stream, flags), kernel_named(name, OPTAP_ENGINE_AI_CPU))

LAUNCH_HOOK(cpu_by_names, "rtAicpuKernelLaunchWithFlag",
            (const struct launch_names *names, uint32_t blocks, word a, word b, void *stream, word flags),
            (names, blocks, a, b, stream, flags),
            kernel_named(!names ? NULL : names->op && *names->op ? names->op : names->kernel, OPTAP_ENGINE_AI_CPU))

SHAPED_LAUNCH_HOOK(cpu_framework, "rtKernelLaunchFwk", (const char *name, word a, word b, word flags, void *stream),
                   (name, a, b, flags, stream), kernel_named(name, OPTAP_ENGINE_AI_CPU), (dim3){0}, (dim3){0})

SHAPED_LAUNCH_HOOK(cpu_unnamed, "rtKernelLaunchEx", (word a, word b, word flags, void *stream), (a, b, flags, stream),
                   kernel_named(NULL, OPTAP_ENGINE_AI_CPU), (dim3){0}, (dim3){0})

/* ---- Graphs and operators ---- */

OPTAP_HOOK_FAMILY(replay, "rtModelExecute rtsModelExecuteAsync" ACL(aclmdlRIExecuteAsync), 0,
                  (void *graph, void *stream, word flags), (graph, stream, flags)) {
    struct task task = {.kind = GRAPH};
    begin_task(&task, stream);
    if (task.timer) task.work.kernel.name = optap_intern_string("(graph)");
    OPTAP_FORWARD(graph, stream, flags);
    end_task(&task, call);
}

/* torch_npu has made the op already, either around this call or as it queued it. */
static optap_scope *begin_op(const struct optap_call *call) {
    if (!call->recording || optap_works_for_op()) return NULL;
    optap_text name = optap_intern_string(call->name);
    return name && name == optap_current_op_name() ? NULL : optap_begin_op(name, 0, -1);
}

static void end_op(optap_scope **op) { optap_end(*op); }

/* Only an operator's second call, which enqueues and has four parameters. Helpers have names of the same
 * form and any parameters, so one that is not excluded here still gets every register and some of the stack. */
#define ANY_PARAMETERS                                                                                 \
    (word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k, word l, \
     double s, double t, double u, double v, double w, double x, double y, double z)
#define ANY_ARGUMENTS (a, b, c, d, e, f, g, h, i, j, k, l, s, t, u, v, w, x, y, z)

#define OPERATOR_HOOK(symbols, parameters, arguments)                                                   \
    OPTAP_HOOK_FAMILY(operator, symbols, OPTAP_UNREPORTED | OPTAP_TRANSPARENT, parameters, arguments) { \
        optap_scope *op __attribute__((cleanup(end_op))) = begin_op(call);                              \
        OPTAP_FORWARD arguments;                                                                        \
    }

OPERATOR_HOOK("aclnn* !*WorkspaceSize* !*WorkSpaceSize* !*Calculate*Size* !aclnnInit !aclnnFinalize "
              "!aclnnReselectStaticKernel",
              ANY_PARAMETERS, ANY_ARGUMENTS)
