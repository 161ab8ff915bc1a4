/* Puts hooks in place. The runtime's own symbol table is pointed at the thunks, so every later lookup
 * finds them, however it is made. What the loader had already resolved is then corrected. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>

#include "binding.h"
#include "tables.h"

extern const struct optap_hook *__start_optap_hooks[] __attribute__((visibility("hidden")));
extern const struct optap_hook *__stop_optap_hooks[] __attribute__((visibility("hidden")));

static uint32_t binding_count;
static const char *library_patterns;
static unsigned libraries_version;

/* One pass over the loaded objects. The watcher makes one at a time. */
static struct {
    bool in_place[MAX_BINDINGS];
    bool has_vacancies;
    bool found_runtime; /* and not only a helper of it, or an unrelated library of the same name */
    uintptr_t lowest, highest; /* of the originals bound in this pass */
} pass;

static uintptr_t address_of(const loaded_object *object, const Elf64_Sym *symbol) {
    return object->dlpi_addr + symbol->st_value;
}

static struct binding *binding_at(uintptr_t address) {
    uintptr_t offset = address - (uintptr_t)optap_thunks;
    return offset < sizeof optap_thunks ? &optap_bindings[offset / THUNK_BYTES] : NULL;
}

static uintptr_t thunk_of(const struct binding *binding) { return (uintptr_t)optap_thunks[binding - optap_bindings]; }

static const struct optap_hook *hook_for(const char *name) {
    for (const struct optap_hook **hook = __start_optap_hooks; hook < __stop_optap_hooks; hook++)
        if (matches((*hook)->symbols, name)) return *hook;
    return NULL;
}

/* A library that is loaded again gets its old thunks back, so reloading cannot use them up. */
static struct binding *claim_binding(const struct optap_hook *hook, const char *name, const char *library) {
    for (uint32_t i = 0; pass.has_vacancies && i < binding_count; i++) {
        struct binding *old = &optap_bindings[i];
        if (!old->original && strcmp(old->name, name) == 0 && strcmp(old->library, library) == 0) return old;
    }
    if (binding_count == MAX_BINDINGS) return NULL;
    struct binding *binding = &optap_bindings[binding_count];
    bool same_library = binding_count && strcmp(binding[-1].library, library) == 0;
    *binding = (struct binding){hook, NULL, strdup(name), same_library ? binding[-1].library : strdup(library)};
    if (!binding->name || !binding->library) return NULL;
    __atomic_store_n(&binding_count, binding_count + 1, __ATOMIC_RELEASE);
    return binding;
}

static void overwrite(const loaded_object *object, uintptr_t *place, uintptr_t value) {
    if (!optap_overwrite(object, place, value))
        optap_warn_unrecorded("some calls are not recorded, since the system forbids changing the link tables of %s: %m",
                              *object->dlpi_name ? object->dlpi_name : "the program");
}

/* Returns whether the library has been hooked before. */
static bool mark_bindings(const loaded_object *object) {
    struct symbols symbols = optap_symbols_of(object);
    bool hooked = false;
    for (const Elf64_Sym *symbol = symbols.begin; symbol < symbols.end; symbol++) {
        struct binding *binding = exports_function(symbol) ? binding_at(address_of(object, symbol)) : NULL;
        if (binding) hooked = pass.in_place[binding - optap_bindings] = true;
    }
    return hooked;
}

static int mark_library(loaded_object *object, size_t size, void *state) {
    if (is_library(object, library_patterns)) mark_bindings(object);
    return 0;
}

static int bind_library(loaded_object *object, size_t size, void *state) {
    if (!is_library(object, library_patterns) || mark_bindings(object)) return 0;
    struct symbols symbols = optap_symbols_of(object);
    for (Elf64_Sym *symbol = symbols.begin; symbol < symbols.end; symbol++) {
        const char *name = symbols.names + symbol->st_name;
        const struct optap_hook *hook = exports_function(symbol) ? hook_for(name) : NULL;
        if (!hook) continue;
        struct binding *binding = claim_binding(hook, name, object->dlpi_name);
        if (!binding) {
            optap_warn("some functions of %s are not recorded: at most %d can be hooked", object->dlpi_name,
                       MAX_BINDINGS);
            break;
        }
        uintptr_t original = address_of(object, symbol);
        __atomic_store_n(&binding->original, (void *)original, __ATOMIC_RELEASE);
        overwrite(object, &symbol->st_value, thunk_of(binding) - object->dlpi_addr);
        pass.found_runtime |= !(hook->flags & OPTAP_UNREPORTED);
        if (original < pass.lowest) pass.lowest = original;
        if (original > pass.highest) pass.highest = original;
    }
    return 0;
}

static void correct_reference(const loaded_object *object, uintptr_t *place, const char *name, void *state) {
    uintptr_t target = *place;
    for (uint32_t i = 0; target >= pass.lowest && target <= pass.highest && i < binding_count; i++) {
        const struct binding *binding = &optap_bindings[i];
        /* The name too, since several functions may share an address. */
        if ((uintptr_t)binding->original == target && strcmp(binding->name, name) == 0) {
            overwrite(object, place, thunk_of(binding));
            return;
        }
    }
}

static int correct_references(loaded_object *object, size_t size, void *state) {
    optap_visit_references(object, correct_reference, NULL);
    return 0;
}

/* The watcher calls this whenever one of `libraries` has arrived, or any library has left. */
OPTAP_EXPORT void optap_bind_hooks(const char *libraries) {
    __atomic_store_n(&library_patterns, libraries, __ATOMIC_RELEASE);
    memset(&pass, 0, sizeof pass);
    pass.lowest = UINTPTR_MAX;
    dl_iterate_phdr(mark_library, NULL);
    for (uint32_t i = 0; i < binding_count; i++) {
        if (pass.in_place[i]) continue;
        __atomic_store_n(&optap_bindings[i].original, NULL, __ATOMIC_RELEASE);
        pass.has_vacancies = true;
    }
    dl_iterate_phdr(bind_library, NULL);
    __atomic_fetch_add(&libraries_version, 1, __ATOMIC_RELEASE);
    if (pass.highest) dl_iterate_phdr(correct_references, NULL);
    if (pass.found_runtime) optap_note_loaded(optap_hooked_runtime.runtime);
}

struct lookup {
    const char *name;
    void *function;
};

/* Not dlsym: getting a handle would run the library's constructors early, and a miss would set dlerror. */
static int look_up(loaded_object *object, size_t size, void *state) {
    struct lookup *lookup = state;
    if (!is_library(object, library_patterns)) return 0;
    struct symbols symbols = optap_symbols_of(object);
    for (const Elf64_Sym *symbol = symbols.begin; symbol < symbols.end; symbol++) {
        if (!exports_function(symbol) || strcmp(symbols.names + symbol->st_name, lookup->name) != 0) continue;
        const struct binding *binding = binding_at(address_of(object, symbol));
        lookup->function = binding ? binding->original : (void *)address_of(object, symbol);
        return 1;
    }
    return 0;
}

void *optap_find_original(const char *name) {
    struct lookup lookup = {name, NULL};
    if (__atomic_load_n(&library_patterns, __ATOMIC_ACQUIRE)) dl_iterate_phdr(look_up, &lookup);
    return lookup.function;
}

void *optap_recall_original(struct optap_remembered *remembered, const char *name) {
    unsigned version = __atomic_load_n(&libraries_version, __ATOMIC_ACQUIRE);
    if (__atomic_load_n(&remembered->version, __ATOMIC_ACQUIRE) != version) {
        __atomic_store_n(&remembered->function, optap_find_original(name), __ATOMIC_RELAXED);
        __atomic_store_n(&remembered->version, version, __ATOMIC_RELEASE);
    }
    return __atomic_load_n(&remembered->function, __ATOMIC_RELAXED);
}

void *optap_hooked_address(void *function) {
    uint32_t count = __atomic_load_n(&binding_count, __ATOMIC_ACQUIRE);
    for (uint32_t i = 0; function && i < count; i++)
        if (optap_bindings[i].original == function) return (void *)thunk_of(&optap_bindings[i]);
    return function;
}
