/* Learns of each library that the program loads, and brings in the hooks for a runtime. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

#include "../interpose/loaded.h"
#include "channel.h"
#include "watcher.h"

#define MAX_RUNTIMES 8

/* Before glibc 2.34 only a program that links libdl has these, as any with a device runtime does. */
#pragma weak dlopen
#pragma weak dlsym
#pragma weak dlerror

static struct runtime {
    const char *libraries;
    const char *hooks;
    void (*bind)(const char *libraries);
} runtimes[MAX_RUNTIMES];
static int runtime_count;

struct census {
    unsigned long long loads, unloads;
    long objects;
};

/* "libraries=hooks:libraries=hooks". Copied, since the program may change its environment. */
static void read_runtimes(void) {
    static char copy[16384];
    const char *list = setting("OPTAP_HOOKS");
    if (!list || strlen(list) >= sizeof copy) return;
    for (char *rest = strcpy(copy, list); rest && runtime_count < MAX_RUNTIMES;) {
        char *hooks = strsep(&rest, ":"), *libraries = strsep(&hooks, "=");
        if (hooks) runtimes[runtime_count++] = (struct runtime){libraries, hooks, NULL};
    }
}

/* As optap_warn_unrecorded does, which may be what failed to load. */
static void warn_unrecorded(const char *message) {
    const char *address = setting("OPTAP_RINGS");
    if (address) post(address, WAITING_BRIEFLY, "unrecorded", message, -1);
}

static void load_hooks(struct runtime *runtime) {
    void *hooks = dlopen ? dlopen(runtime->hooks, RTLD_NOW | RTLD_LOCAL) : NULL;
    if (hooks) runtime->bind = (void (*)(const char *))dlsym(hooks, "optap_bind_hooks");
    if (runtime->bind) return;
    char message[1024];
    snprintf(message, sizeof message, "calls into %s are not recorded, since their hooks did not load: %s",
             runtime->libraries, dlopen ? dlerror() : "the program has no dlopen");
    warn_unrecorded(message);
}

/* A runtime passes over a tool that it cannot read without a word. */
static bool can_load_probes(void) {
    const char *core = setting("OPTAP_PROBE_CORE");
    if (!core || access(core, R_OK) == 0) return true;
    warn_unrecorded("its work is not recorded, since it cannot read optap's cache: set OPTAP_CACHE to a folder that it can");
    return false;
}

static int count_object(loaded_object *object, size_t size, void *state) {
    (void)size;
    struct census *census = state;
    *census = (struct census){object->dlpi_adds, object->dlpi_subs, census->objects + 1};
    return 0;
}

struct search {
    long older_objects;
    const char *readers; /* the libraries that read optap's variables, or load a probe that does */
    bool needs_settings, arrived[MAX_RUNTIMES];
};

static int recognise_object(loaded_object *object, size_t size, void *state) {
    (void)size;
    struct search *search = state;
    if (search->older_objects-- > 0) return 0;
    recognise_python(object);
    search->needs_settings |= is_library(object, search->readers) || is_library(object, "liboptap-core-*");
    for (int i = 0; i < runtime_count; i++)
        search->needs_settings |= search->arrived[i] |= is_library(object, runtimes[i].libraries);
    return 0;
}

static void hook_new_libraries(void) {
    static struct census last;
    struct census now = {0};
    dl_iterate_phdr(count_object, &now);
    if (now.loads == last.loads) return;
    /* The loader appends, so whatever is new is at the end. */
    struct search search = {.older_objects = now.objects - (long)(now.loads - last.loads),
                            .readers = carried_setting("OPTAP_RUNTIMES") ?: ""};
    dl_iterate_phdr(recognise_object, &search);
    if (search.needs_settings) optap_restore_settings();
    bool can_load = !search.needs_settings || can_load_probes();
    for (int i = 0; i < runtime_count; i++) {
        struct runtime *runtime = &runtimes[i];
        if (can_load && search.arrived[i] && !runtime->bind) load_hooks(runtime);
        if (runtime->bind && (search.arrived[i] || now.unloads != last.unloads)) runtime->bind(runtime->libraries);
    }
    last = now;
}

/* At exit too, so that a runtime that came unannounced is at least known to have been missed. */
__attribute__((constructor, destructor)) static void look(void) {
    static bool looking; /* loading hooks leads back here */
    if (__atomic_exchange_n(&looking, true, __ATOMIC_ACQUIRE)) return;
    int program_errno = errno;
    hide_settings();
    if (!runtime_count) read_runtimes();
    if (environ) hook_new_libraries();
    errno = program_errno;
    __atomic_store_n(&looking, false, __ATOMIC_RELEASE);
}

/* The start-up code that the toolchain gives each shared library calls this, if anything defines it, for
 * gprof's sake. That is after relocation, before the library's constructors, and under dlopen's lock. */
EXPORT void __gmon_start__(void) { look(); }

/* AddressSanitizer refuses to start behind a preloaded library, in case that wraps malloc. */
EXPORT const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }
