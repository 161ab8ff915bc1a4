/* Ops, ranges and runtime calls: who is whose parent, and what is open right now. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "recorder.h"

#define IDS_PER_BLOCK 1024
#define TIMED_OPS_REMEMBERED 4096
#define HOME_SLOTS 32 /* each thread starts looking for a free open slot this far from the last */

struct frame {
    struct optap_slot *slot;
    uint64_t id; /* differs from the slot's once the op has ended, perhaps on another thread */
    optap_text name;
    optap_text group;
    int64_t sequence;
    int64_t bytes;
};

struct thread {
    struct recorder *recorder;
    uint32_t tid;
    uint32_t home;
    uint64_t next_id, last_id;
    uint32_t depth, room;
    struct frame *stack;
};

static __thread struct thread this_thread;
static pthread_key_t cleanup_key;
static pthread_once_t cleanup_once = PTHREAD_ONCE_INIT;

static void free_stack(void *state) {
    struct thread *thread = state;
    free(thread->stack);
    thread->stack = NULL;
    thread->depth = thread->room = 0;
}

static void create_cleanup_key(void) { pthread_key_create(&cleanup_key, free_stack); }

static __attribute__((noinline)) bool grow_stack(struct thread *thread) {
    int program_errno = errno;
    uint32_t room = thread->room ? thread->room * 2 : 16;
    struct frame *stack = realloc(thread->stack, room * sizeof *stack);
    if (stack) {
        thread->stack = stack;
        thread->room = room;
        pthread_once(&cleanup_once, create_cleanup_key);
        pthread_setspecific(cleanup_key, thread);
    }
    errno = program_errno;
    return stack != NULL;
}

static inline struct thread *thread_of(struct recorder *recorder) {
    struct thread *thread = &this_thread;
    __asm__("" : "+r"(thread)); /* or the compiler repeats the costly TLS lookup at every use */
    if (!LIKELY(thread->recorder == recorder)) {
        thread->recorder = recorder;
        thread->tid = (uint32_t)syscall(SYS_gettid);
        thread->home = FETCH_ADD(recorder->next_home, HOME_SLOTS);
        thread->next_id = thread->last_id = 0;
        thread->depth = 0;
    }
    return thread;
}

static inline struct frame *innermost(struct thread *thread) {
    for (; thread->depth; thread->depth--) {
        struct frame *top = &thread->stack[thread->depth - 1];
        if (LIKELY(LOAD(top->slot->scope.id) == top->id)) return top;
    }
    return NULL;
}

static inline uint64_t new_id(struct recorder *recorder, struct thread *thread) {
    if (!LIKELY(thread->next_id < thread->last_id)) {
        thread->next_id = FETCH_ADD(recorder->control->next_id, IDS_PER_BLOCK);
        thread->last_id = thread->next_id + IDS_PER_BLOCK;
    }
    return ++thread->next_id;
}

static inline struct optap_slot *claim_open_slot(struct recorder *recorder, struct thread *thread, uint64_t id) {
    for (uint32_t tried = 0; tried < OPTAP_OPEN_SCOPES; tried++) {
        struct optap_slot *slot = &recorder->ring->open[(thread->home + thread->depth + tried) % OPTAP_OPEN_SCOPES];
        uint64_t unclaimed = 0;
        if (LOAD(slot->scope.id) || !SWAP_IF(slot->scope.id, &unclaimed, id)) continue;
        if (tried > HOME_SLOTS) thread->home += tried;
        return slot;
    }
    return NULL;
}

static inline __attribute__((always_inline)) optap_scope *begin(enum optap_kind kind, bool nests, optap_text name,
                                                                uint32_t detail, int64_t value, bool in_pause) {
    struct optap_handover handover;
    bool handed_over = kind == OPTAP_CALL && find_handover(&handover);
    struct recorder *recorder = handed_over || in_pause ? current_recorder() : recording_recorder();
    if (!recorder) return NULL;
    struct thread *thread = thread_of(recorder);
    const struct frame *parent = innermost(thread);
    uint64_t parent_id = parent && (nests || kind == OPTAP_CALL) ? parent->id : 0;
    if (handed_over && !parent) parent_id = handover.origin.op;
    uint64_t id = new_id(recorder, thread);
    bool possible = name && (!nests || thread->depth < thread->room || grow_stack(thread));
    struct optap_slot *slot = possible ? claim_open_slot(recorder, thread, id) : NULL;
    if (!LIKELY(slot)) {
        count_dropped(recorder);
        return NULL;
    }
    if (nests) thread->stack[thread->depth++] = (struct frame){.slot = slot, .id = id, .name = name};
    slot->tid = thread->tid;
    slot->scope.parent = parent_id;
    slot->scope.value = value;
    slot->scope.name = name;
    slot->scope.detail = detail;
    STORE(slot->scope.children_ns, 0);
    slot->scope.start_ns = optap_now();
    RELEASE(slot->kind, (uint8_t)kind);
    return slot;
}

optap_scope *optap_begin_op(optap_text name, optap_text inputs, int64_t autograd_sequence) {
    return begin(OPTAP_OP, true, name, inputs, autograd_sequence, false);
}

optap_scope *optap_begin_async_op(optap_text name, optap_text inputs) {
    return begin(OPTAP_OP, false, name, inputs, -1, false);
}

optap_scope *optap_begin_range(optap_text name) { return begin(OPTAP_RANGE, false, name, 0, -1, false); }

optap_scope *optap_begin_vital_range(optap_text name) { return begin(OPTAP_RANGE, false, name, 0, -1, optap_has_budget()); }

optap_scope *optap_begin_call(optap_text name) { return begin(OPTAP_CALL, false, name, 0, 0, false); }

/* Returns whether the op was the thread's outermost. */
static inline bool leave_op(struct thread *thread, const struct optap_slot *slot, int64_t duration_ns) {
    const struct frame *top = innermost(thread);
    if (!top || top->slot != slot) return false;
    thread->depth--;
    const struct frame *parent = innermost(thread);
    if (!parent) return true;
    if (parent->id == slot->scope.parent)
        STORE(parent->slot->scope.children_ns, LOAD(parent->slot->scope.children_ns) + duration_ns);
    return false;
}

static inline __attribute__((always_inline)) int64_t end_at(optap_scope *slot, int64_t now) {
    struct recorder *recorder = ACQUIRE(optap_active);
    /* A scope begun before a fork or detach belongs to a ring that is no longer ours. */
    if (!recorder || (uintptr_t)slot - (uintptr_t)recorder->ring->open >= sizeof recorder->ring->open) return 0;
    enum optap_kind kind = slot->kind;
    int64_t duration_ns = now - slot->scope.start_ns;
    bool outermost = kind == OPTAP_OP && leave_op(thread_of(recorder), slot, duration_ns);

    uint64_t position;
    bool has_room = reserve(recorder, 1, ORDINARY, &position);
    /* Closed before the record is whole, so that SIGKILL in between cannot show it twice. */
    STORE(slot->kind, 0);
    if (LIKELY(has_room)) {
        struct optap_scope_record *record = &slot_at(recorder, position)->scope;
        record->id = LOAD(slot->scope.id);
        record->parent = slot->scope.parent;
        record->start_ns = slot->scope.start_ns;
        record->duration_ns = duration_ns;
        record->children_ns = LOAD(slot->scope.children_ns);
        record->value = slot->scope.value;
        record->name = slot->scope.name;
        record->detail = slot->scope.detail;
        commit(recorder, position, kind, slot->tid);
        __builtin_prefetch(slot_at(recorder, position + 4), 1);
    } else {
        count_dropped(recorder);
    }
    RELEASE(slot->scope.id, 0);
    return outermost ? now : 0;
}

int64_t optap_end(optap_scope *scope) { return scope ? end_at(scope, optap_now()) : 0; }

int64_t optap_start_of(const optap_scope *scope) { return scope ? scope->scope.start_ns : optap_now(); }

void optap_end_call_at(optap_scope *call, int64_t status, int64_t end_ns) {
    if (!call) return;
    call->scope.value = status;
    end_at(call, end_ns);
}

void optap_end_call(optap_scope *call, int64_t status) {
    if (call) optap_end_call_at(call, status, optap_now());
}

void optap_set_inputs(optap_scope *op, optap_text inputs) {
    if (op) op->scope.detail = inputs;
}

/* Threads may lose each other's times, which leaves a mean all the same. */
void optap_note_callbacks(int64_t took_ns) {
    struct recorder *recorder = current_recorder();
    if (!recorder) return;
    struct optap_ring *ring = recorder->ring;
    int64_t count = LOAD(ring->timed_ops), mean_fs = LOAD(ring->callbacks_fs);
    count = count < TIMED_OPS_REMEMBERED ? count + 1 : TIMED_OPS_REMEMBERED;
    STORE(ring->callbacks_fs, mean_fs + (took_ns * 1000000 - mean_fs) / count);
    STORE(ring->timed_ops, (uint32_t)count);
}

void optap_mark_after_python(optap_scope *op) { op->scope.value += (int64_t)1 << 62; }

optap_text optap_current_inputs(void) {
    struct recorder *recorder = current_recorder();
    const struct frame *op = recorder ? innermost(thread_of(recorder)) : NULL;
    return op ? op->slot->scope.detail : 0;
}

void optap_mark_collective(optap_text group, int64_t sequence, int64_t bytes) {
    struct recorder *recorder = current_recorder();
    struct frame *op = recorder ? innermost(thread_of(recorder)) : NULL;
    if (!op) return;
    op->group = group;
    op->sequence = sequence;
    op->bytes = bytes;
}

optap_text optap_current_op_name(void) {
    struct recorder *recorder = current_recorder();
    const struct frame *op = recorder ? innermost(thread_of(recorder)) : NULL;
    return op ? op->name : 0;
}

struct optap_origin optap_current_origin(const optap_scope *call) {
    struct optap_origin origin = {.call = call ? LOAD(call->scope.id) : 0, .sequence = -1, .bytes = -1};
    struct recorder *recorder = current_recorder();
    struct thread *thread = recorder ? thread_of(recorder) : NULL;
    const struct frame *op = thread ? innermost(thread) : NULL;
    if (!op) {
        struct optap_handover handover;
        if (!find_handover(&handover)) return origin;
        handover.origin.call = origin.call;
        return handover.origin;
    }
    optap_text names[thread->depth];
    for (uint32_t i = 0; i < thread->depth; i++) {
        const struct frame *frame = &thread->stack[i];
        names[i] = frame->name;
        if (!frame->group) continue;
        origin.group = frame->group;
        origin.sequence = frame->sequence;
        origin.bytes = frame->bytes;
    }
    origin.op = op->id;
    origin.stack = optap_intern(names, sizeof names);
    return origin;
}
