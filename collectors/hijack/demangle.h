/* Kernel names as their authors wrote them. */
#pragma once

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "optap.h"

typedef char *optap_demangler(const char *symbol, char *buffer, size_t *length, int *status);

/* Call once before the first name, and outside any vendor's callback, since it takes the loader's lock. */
static inline optap_demangler *optap_find_demangler(void) {
    void *library = dlopen("libstdc++.so.6", RTLD_LAZY);
    if (!library) dlerror(); /* or the program would find our error there */
    return library ? (optap_demangler *)dlsym(library, "__cxa_demangle") : NULL;
}

/* Demangles each symbol once. With no demangler, or no C++ name, the symbol stands as it is. */
static inline optap_text optap_intern_demangled(optap_demangler *demangle, const char *symbol) {
    if (!demangle || strncmp(symbol, "_Z", 2)) return optap_intern_string(symbol);
    uint64_t hash = ~optap_hash_bytes(symbol, strlen(symbol));
    optap_text text = optap_find_text(hash);
    if (text) return text;
    char *readable = demangle(symbol, NULL, NULL, &(int){0});
    const char *name = readable ? readable : symbol;
    text = optap_define_text(hash, name, strlen(name));
    free(readable);
    return text;
}
