/* One call of a hooked function: nesting, its row, and the program's errno. */
#include <errno.h>

#include "../work.h"
#include "binding.h"

struct binding optap_bindings[MAX_BINDINGS]; /* bind.c fills them in */

static __thread struct {
    const struct binding *entering;
    uint32_t depth;
    int32_t device;
} thread;

void *optap_choose_entry(uint32_t number) {
    int program_errno = errno; /* a thread's first use of `thread` allocates */
    const struct binding *binding = &optap_bindings[number];
    __asm__ volatile("" ::: "memory");
    thread.entering = binding;
    errno = program_errno;
    return binding->hook->entry;
}

void optap_enter_hook(struct optap_call *call) {
    const struct binding *binding = thread.entering;
    unsigned flags = binding->hook->flags;
    bool nested = thread.depth > 0, recording = optap_recording();
    *call = (struct optap_call){
        .name = binding->name,
        .library = binding->library,
        .nested = nested,
        .recording = recording,
        .memory = {optap_hooked_runtime.runtime, .name = binding->name},
        .original = __atomic_load_n(&binding->original, __ATOMIC_ACQUIRE),
        .program_errno = errno,
        .has_body = !nested || flags & OPTAP_EVEN_NESTED,
        .wants_row = recording && !nested && !(flags & OPTAP_UNREPORTED),
        .encloses = !(flags & OPTAP_TRANSPARENT),
    };
    thread.depth += call->encloses;
}

static void begin_row(struct optap_call *call) {
    if (call->wants_row) call->scope = optap_begin_call(optap_intern_constant(call->name));
    call->wants_row = false;
}

struct optap_origin optap_call_origin(struct optap_call *call) {
    begin_row(call);
    return optap_current_origin(call->scope);
}

void optap_before_original(struct optap_call *call) {
    bool begins_now = call->wants_row;
    begin_row(call);
    if (call->has_body && call->recording) call->start_ns = begins_now ? optap_start_of(call->scope) : optap_now();
    errno = call->program_errno;
}

int optap_after_original(struct optap_call *call, intptr_t result) {
    call->program_errno = errno;
    if (call->has_body && call->recording) call->end_ns = optap_now();
    call->result = result;
    call->forwarded = true;
    optap_note_return(&call->memory, (int)result);
    return (int)result;
}

/* Also runs when an exception or a thread's cancellation passes through the hook. */
void optap_leave_hook(struct optap_call *call) {
    if (call->forwarded) optap_end_call_at(call->scope, (int)call->result, call->end_ns);
    else optap_end_call(call->scope, -1);
    thread.depth -= call->encloses;
    if (call->forwarded) errno = call->program_errno;
}

void optap_begin_own_calls(void) { thread.depth++; }
void optap_end_own_calls(void) { thread.depth--; }

int32_t optap_current_device(void) { return thread.device; }
void optap_set_current_device(int32_t ordinal) { thread.device = ordinal; }
