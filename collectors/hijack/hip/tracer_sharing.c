/* Takes HIP's one tracer callback, and passes everything on to the program's own tool, such as torch.profiler's
 * roctracer. Going through roctracer instead would take its one set of callbacks from that tool. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>

#include "background.h"
#include "loaded.h"
#include "tracer.h"

#define ALSO_THEIRS (1ull << 62) /* of an id of ours: their tool wanted the call's tasks, but gave it no id */

typedef void registrar(tracer_callback *callback);

static pthread_mutex_t sharing_lock = PTHREAD_MUTEX_INITIALIZER;
static registrar *set_callback;
static tracer_callback **hips_callback; /* HIP's own variable; NULL until it is ours */
static tracer_callback *their_callback;

static bool they_want(uint32_t domain, uint32_t operation, void *data) {
    tracer_callback *theirs = __atomic_load_n(&their_callback, __ATOMIC_ACQUIRE);
    return theirs && theirs(domain, operation, data) == 0;
}

static bool begin_call(uint32_t operation, struct tracer_call *call) {
    static uint64_t issued;
    bool is_theirs = they_want(TRACER_DOMAIN_CALLS, operation, call);
    if (!hip_current_work()) return is_theirs;
    if (!is_theirs) {
        bool shared = they_want(TRACER_DOMAIN_TASKS, TRACER_DISPATCH, NULL);
        call->id = __atomic_add_fetch(&issued, 1, __ATOMIC_RELAXED) | OUR_ID | (shared ? ALSO_THEIRS : 0);
        call->on_enter = call->on_exit = NULL;
    }
    hip_tracer_call_began(call->id);
    return true;
}

/* Their tool gets the records that it would have got alone, with the same ids. */
static void report(uint32_t operation, struct tracer_task *task) {
    uint64_t id = task->call_id;
    if (operation <= TRACER_COPY) hip_tracer_read(task);
    if (id & OUR_ID) task->call_id = 0;
    if (!(id & OUR_ID) || id & ALSO_THEIRS) they_want(TRACER_DOMAIN_TASKS, operation, task);
    task->call_id = id; /* HIP uses one record for all the kernels of a graph */
}

static int our_callback(uint32_t domain, uint32_t operation, void *data) {
    bool wanted = true;
    if (domain == TRACER_DOMAIN_CALLS && data) {
        wanted = begin_call(operation, data);
    } else if (domain != TRACER_DOMAIN_TASKS || data == TRACER_PROMISE) {
        wanted = they_want(domain, operation, data);
    } else if (!data) {
        wanted = (operation <= TRACER_COPY && hip_tracer_wants(operation)) || they_want(domain, operation, NULL);
    } else {
        report(operation, data);
    }
    return wanted ? 0 : -1;
}

OPTAP_HOOK_FAMILY(hipRegisterTracerCallback, "hipRegisterTracerCallback", OPTAP_UNREPORTED | OPTAP_EVEN_NESTED,
                  (tracer_callback * callback), (callback)) {
    HOLD(sharing_lock);
    bool is_ours = hips_callback && (void *)original == (void *)set_callback;
    if (is_ours || !hips_callback) __atomic_store_n(&their_callback, callback, __ATOMIC_RELEASE);
    OPTAP_FORWARD(is_ours ? our_callback : callback);
}

struct variables {
    void **words;
    size_t count;
};

/* Those of HIP that start as zero, which a segment has beyond what is in the file. */
static int find_variables(loaded_object *object, size_t size, void *found) {
    if (!segment_at(object, PT_LOAD, (uintptr_t)set_callback)) return 0;
    for (const Elf64_Phdr *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; segment++) {
        if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_W) || segment->p_memsz <= segment->p_filesz) continue;
        uintptr_t base = object->dlpi_addr + segment->p_vaddr, first = (base + segment->p_filesz) & -sizeof(void *);
        size_t count = (base + segment->p_memsz - first) / sizeof(void *);
        *(struct variables *)found = (struct variables){(void **)first, count};
    }
    return 1;
}

/* A tool may have registered before HIP was hooked, and HIP has no call that tells. So its variables are
 * compared from before and after: the one that now has our callback had that tool's. */
static void take_callback(struct variables variables) {
    void **before = malloc(variables.count * sizeof *before);
    if (!before) return;
    memcpy(before, variables.words, variables.count * sizeof *before);
    set_callback(our_callback);
    for (size_t i = 0; i < variables.count && !hips_callback; i++) {
        if (variables.words[i] != (void *)our_callback) continue;
        __atomic_store_n(&their_callback, (tracer_callback *)before[i], __ATOMIC_RELEASE);
        __atomic_store_n(&hips_callback, (tracer_callback **)&variables.words[i], __ATOMIC_RELEASE);
    }
    free(before);
}

static void start(void) {
    int version = 0;
    struct variables variables = {NULL, 0};
    set_callback = (registrar *)optap_find_original("hipRegisterTracerCallback");
    if (!set_callback || OPTAP_CALL_ORIGINAL(hipRuntimeGetVersion, (int *), &version) != 0) return;
    if (version < TRACER_FIRST_VERSION || version >= TRACER_END_VERSION) return;
    optap_keep_loaded((void *)set_callback);
    dl_iterate_phdr(find_variables, &variables);
    HOLD(sharing_lock);
    if (variables.count) take_callback(variables);
}

bool hip_tracer_is_on(void) { return __atomic_load_n(&hips_callback, __ATOMIC_ACQUIRE) != NULL; }

void hip_use_tracer(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    if (!hip_tracer_is_on() || __atomic_load_n(hips_callback, __ATOMIC_RELAXED) == our_callback) return;
    /* A tool has registered through a pointer from before HIP was hooked. */
    HOLD(sharing_lock);
    tracer_callback *theirs = __atomic_exchange_n(hips_callback, our_callback, __ATOMIC_ACQ_REL);
    if (theirs != our_callback) __atomic_store_n(&their_callback, theirs, __ATOMIC_RELEASE);
}
