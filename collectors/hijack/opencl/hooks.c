/* The hooks that functions.h describes, and those that keep the layer's events out of the program's sight. */
#include <string.h>

#include "layer.h"

static inline bool passed_on(const void *output) { return output && current_call && current_call->output == output; }

static inline void begin_command(struct command *command, const struct call *call) {
    command->event = NULL;
    command->generation = optap_generation();
    /* Not the whole at once, which compilers clear by a slow string instruction. */
    memset((char *)&command->work.kernel + sizeof command->work.origin, 0,
           sizeof command->work.kernel - sizeof command->work.origin);
    command->work.origin = optap_current_origin(call->scope);
    command->called_ns = optap_start_of(call->scope);
}

static void end_command(struct command *command, cl_command_queue queue, const cl_event *event) {
    bool own_event = event == &command->event;
    if (!find_stream(queue, &command->stream) || !*event) {
        optap_count_dropped(1);
    } else if (!command->stream.profiled) {
        declare_device(command->stream.device);
        record_work(&command->work, &command->stream, OPTAP_TIMING_ENQUEUE, command->called_ns,
                    command->returned_ns - command->called_ns);
    } else if (own_event || next.clRetainEvent(*event) == CL_SUCCESS) {
        command->event = *event;
        declare_device(command->stream.device);
        await_command(command);
        return;
    } else {
        optap_count_dropped(1);
    }
    if (command->event) next.clReleaseEvent(command->event);
}

static inline void note_dependencies(const struct command *command, cl_command_queue queue, cl_uint count,
                                     const cl_event *waits, const cl_event *event) {
    const cl_event *made = event == &command->event ? NULL : event;
    struct waiter waiter = {command->work.origin.op, command->work.origin.call, command->called_ns};
    if (count || made) note_events(waiter, queue, count, waits, made);
}

#define IF_DONE(note, ...) if (result == CL_SUCCESS) note(waiter, __VA_ARGS__)
#define HOOK_BODIES
#define FUNCTION(...)

#define CALL_HOOK(type, name, parameters, before, output, status, after) \
    type hook_##name(PARAMETERS(parameters)) {                           \
        if (passed_on(output)) return next.name(ARGUMENTS(parameters));  \
        before;                                                          \
        BEGIN_CALL(name, output);                                        \
        __attribute__((unused)) struct waiter waiter = waiter_of(&call); \
        type result = next.name(ARGUMENTS(parameters));                  \
        end_call(&call, status);                                         \
        KEEPING_ERRNO(after);                                            \
        return result;                                                   \
    }

/* Device times need an event, so the layer asks for one where the program did not. */
#define COMMAND_HOOK(type, name, parameters, before, status, blocks, describe)               \
    type hook_##name(PARAMETERS(parameters)) {                                               \
        if (!optap_recording() || passed_on(event)) return next.name(ARGUMENTS(parameters)); \
        before;                                                                              \
        struct command command;                                                              \
        struct optap_work *work = &command.work;                                             \
        if (!event) event = &command.event;                                                  \
        struct call call;                                                                    \
        begin_call(&call, #name, true, event);                                               \
        begin_command(&command, &call);                                                      \
        type result = next.name(ARGUMENTS(parameters));                                      \
        end_call_at(&call, status, command.returned_ns = optap_now());                       \
        KEEPING_ERRNO({                                                                      \
            if (status == CL_SUCCESS) {                                                      \
                describe;                                                                    \
                end_command(&command, queue, event);                                         \
                note_dependencies(&command, queue, wait_count, waits, event);                \
            }                                                                                \
            if (blocks) sweep_after_wait();                                                  \
        });                                                                                  \
        return result;                                                                       \
    }

#define CALL(slot, name, parameters, after, ...) CALL_HOOK(cl_int, name, parameters, , NULL, result, after)
#define CREATE(slot, type, name, parameters, after, ...) \
    CALL_HOOK(type, name, parameters, WITH_STATUS, error, *error, after)
#define COMMAND(slot, name, parameters, blocks, describe, ...) \
    COMMAND_HOOK(cl_int, name, parameters, , result, blocks, describe)
#define MAP(slot, name, parameters, describe, ...) \
    COMMAND_HOOK(void *, name, parameters, WITH_STATUS, *error, blocking, describe)
#include "functions.h"

cl_int hook_clGetEventInfo(cl_event event, cl_uint question, size_t room, void *answer, size_t *answer_size) {
    if (question == CL_EVENT_REFERENCE_COUNT) return count_event_references(event, room, answer, answer_size);
    cl_int status = next.clGetEventInfo(event, question, room, answer, answer_size);
    /* Polling is how some programs wait. */
    if (status == CL_SUCCESS && answer && question == CL_EVENT_COMMAND_EXECUTION_STATUS &&
        *(cl_int *)answer <= CL_COMPLETE)
        KEEPING_ERRNO(sweep_if_free());
    return status;
}

cl_int hook_clGetEventProfilingInfo(cl_event event, cl_uint question, size_t room, void *answer, size_t *answer_size) {
    cl_command_queue queue;
    bool hidden;
    KEEPING_ERRNO(hidden = ASK(clGetEventInfo, event, CL_EVENT_COMMAND_QUEUE, queue) && has_hidden_profiling(queue));
    if (hidden) return CL_PROFILING_INFO_NOT_AVAILABLE;
    return next.clGetEventProfilingInfo(event, question, room, answer, answer_size);
}

/* In some drivers an event holds a reference to its context. */
cl_int hook_clGetContextInfo(cl_context context, cl_uint question, size_t room, void *answer, size_t *answer_size) {
    if (question == CL_CONTEXT_REFERENCE_COUNT) KEEPING_ERRNO(sweep_after_wait());
    return next.clGetContextInfo(context, question, room, answer, answer_size);
}

/* A driver hands out its extension functions directly, so calls to them pass no layer. */
void *hook_clGetExtensionFunctionAddressForPlatform(cl_platform_id platform, const char *name) {
    void *function = next.clGetExtensionFunctionAddressForPlatform(platform, name);
    if (function && name && (!strcmp(name, "clEnqueueCommandBufferKHR") || !strcmp(name, "clEnqueueMemcpyINTEL")))
        optap_warn("the program looked up %s: work sent through this OpenCL extension is not recorded", name);
    return function;
}
