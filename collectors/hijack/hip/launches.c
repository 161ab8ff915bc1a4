/* Every way of launching a kernel. */
#include "hip.h"

#define BY_STUB .stub = stub, .stream = stream, .grid = grid, .block = block
#define BY_FUNCTION .function = function, .stream = stream, .grid = {x, y, z}, .block = {block_x, block_y, block_z}
#define FUNCTION_PARAMETERS \
    void *function, uint32_t x, uint32_t y, uint32_t z, uint32_t block_x, uint32_t block_y, uint32_t block_z
#define FUNCTION_ARGUMENTS function, x, y, z, block_x, block_y, block_z

HIP_WORK_HOOK(hipLaunchKernel,
              (const void *stub, hip_dim3 grid, hip_dim3 block, void **values, size_t shared, void *stream),
              (stub, grid, block, values, shared, stream), BY_STUB)

HIP_WORK_HOOK(hipLaunchCooperativeKernel,
              (const void *stub, hip_dim3 grid, hip_dim3 block, void **values, uint32_t shared, void *stream),
              (stub, grid, block, values, shared, stream), BY_STUB)

HIP_WORK_HOOK(hipExtLaunchKernel,
              (const void *stub, hip_dim3 grid, hip_dim3 block, void **values, size_t shared, void *stream, void *start,
               void *stop, int flags),
              (stub, grid, block, values, shared, stream, start, stop, flags), BY_STUB)

HIP_WORK_HOOK(hipModuleLaunchKernel, (FUNCTION_PARAMETERS, uint32_t shared, void *stream, void **values, void **extra),
              (FUNCTION_ARGUMENTS, shared, stream, values, extra), BY_FUNCTION)

HIP_WORK_HOOK(hipModuleLaunchCooperativeKernel, (FUNCTION_PARAMETERS, uint32_t shared, void *stream, void **values),
              (FUNCTION_ARGUMENTS, shared, stream, values), BY_FUNCTION)

HIP_WORK_HOOK(hipGraphLaunch, (void *graph, void *stream), (graph, stream), .stream = stream)

/* HIP answers a null configuration with an error, so it must get that far. */
#define CONFIGURED                                                                                  \
    .stream = config ? config->stream : NULL, .grid = config ? config->grid : (hip_dim3){0, 0, 0}, \
    .block = config ? config->block : (hip_dim3){0, 0, 0}

HIP_WORK_HOOK(hipLaunchKernelExC, (const struct hip_launch_config *config, const void *stub, void **values),
              (config, stub, values), .stub = stub, CONFIGURED)

HIP_WORK_HOOK(hipDrvLaunchKernelEx,
              (const struct hip_driver_launch_config *config, void *function, void **values, void **extra),
              (config, function, values, extra), .function = function, CONFIGURED)

/* The oldest form takes two calls. */
static __thread struct hip_work configured;

OPTAP_HOOK_FAMILY(hipConfigureCall, "hipConfigureCall", OPTAP_UNREPORTED,
                  (hip_dim3 grid, hip_dim3 block, size_t shared, void *stream), (grid, block, shared, stream)) {
    configured = (struct hip_work){.stream = stream, .grid = grid, .block = block};
}

HIP_WORK_HOOK(hipLaunchByPtr, (const void *stub), (stub), .stub = stub, .stream = configured.stream,
              .grid = configured.grid, .block = configured.block)

/* These count work-items where the others count blocks, and libraries often call them by their C++ names. */
#define WORK_ITEM_HOOK(plain, mangled, parameters, arguments)               \
    OPTAP_HOOK_FAMILY(plain, #plain " " mangled, 0, parameters, arguments) { \
        struct hip_work work = {BY_FUNCTION};                               \
        work.grid = hip_blocks_for(work.grid, work.block);                  \
        call->name = #plain;                                                \
        hip_begin_work(call, &work);                                        \
        OPTAP_FORWARD arguments;                                            \
        hip_end_work(call, &work);                                          \
    }

WORK_ITEM_HOOK(hipExtModuleLaunchKernel,
               "_Z24hipExtModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_j",
               (FUNCTION_PARAMETERS, size_t shared, void *stream, void **values, void **extra, void *start, void *stop,
                uint32_t flags),
               (FUNCTION_ARGUMENTS, shared, stream, values, extra, start, stop, flags))

WORK_ITEM_HOOK(hipHccModuleLaunchKernel,
               "_Z24hipHccModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_",
               (FUNCTION_PARAMETERS, size_t shared, void *stream, void **values, void **extra, void *start, void *stop),
               (FUNCTION_ARGUMENTS, shared, stream, values, extra, start, stop))

/* One kernel on each of several devices. `code` is the field that names it. */
#define LAUNCH_AT(code, i)                                                                                        \
    &(struct hip_work){.code = list[i].code, .stream = list[i].stream, .grid = list[i].grid, .block = list[i].block, \
                       .is_one_of_several = count > 1}
#define MULTI_DEVICE_HOOK(id, symbols, type, code)                                                        \
    OPTAP_HOOK_FAMILY(id, symbols, 0, (const type *list, int count, unsigned flags), (list, count, flags)) { \
        if (!list || count <= 0) return;                                                                  \
        hip_begin_work(call, LAUNCH_AT(code, 0));                                                         \
        int launched = OPTAP_FORWARD(list, count, flags) == 0 ? count : 1;                                \
        for (int i = 0; i < launched; i++) hip_end_work(call, LAUNCH_AT(code, i));                        \
    }

MULTI_DEVICE_HOOK(launch_stubs, "hipExtLaunchMultiKernelMultiDevice hipLaunchCooperativeKernelMultiDevice",
                  struct hip_launch, stub)
MULTI_DEVICE_HOOK(launch_functions, "hipModuleLaunchCooperativeKernelMultiDevice", struct hip_function_launch, function)
