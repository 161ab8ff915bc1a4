/* Not dlsym, which allocates, changes dlerror, and is missing from programs that link no libdl. */
#define _GNU_SOURCE
#include <string.h>

#include "../interpose/tables.h"
#include "watcher.h"

#define OLDER_VERSION 0x8000

#define AS_NAME(name) #name,
static const char *const names[] = {WRAPPED_FUNCTIONS(AS_NAME)};
static void *functions[WRAPPED_COUNT];
static bool searched, preloaded;

static int search_object(loaded_object *object, size_t size, void *state) {
    (void)size;
    bool *searching = state;
    if (segment_at(object, PT_LOAD, (uintptr_t)functions)) {
        *searching = !*searching;
        return 0;
    }
    if (!*searching) return 0;
    struct symbols symbols = optap_symbols_of(object);
    const Elf64_Half *versions = dynamic_table(object, DT_VERSYM);
    for (const Elf64_Sym *symbol = symbols.begin; symbol < symbols.end; symbol++) {
        const char *name = symbols.names + symbol->st_name;
        if (!exports_function(symbol) || (name[0] == '_' && name[1] != 'e')) continue; /* most of them */
        if (versions && versions[symbol - symbols.begin] & OLDER_VERSION) continue;
        for (int i = 0; i < WRAPPED_COUNT; i++)
            if (*name == *names[i] && !functions[i] && strcmp(name, names[i]) == 0)
                functions[i] = (void *)(object->dlpi_addr + symbol->st_value);
    }
    return is_library(object, "libc.so*");
}

static void search(void) {
    if (__atomic_load_n(&searched, __ATOMIC_ACQUIRE)) return;
    dl_iterate_phdr(search_object, &(bool){false});
    preloaded = functions[NEXT_execvpe] != NULL;
    if (!preloaded) dl_iterate_phdr(search_object, &(bool){true});
    __atomic_store_n(&searched, true, __ATOMIC_RELEASE);
}

void *next_function(enum wrapped function) {
    search();
    return functions[function];
}

bool is_preloaded(void) {
    search();
    return preloaded;
}
