/* Reading and changing the dynamic-linking tables of a loaded object. */
#pragma once

#include "loaded.h"

struct symbols {
    Elf64_Sym *begin, *end;
    const char *names;
};

struct symbols optap_symbols_of(const loaded_object *object);

static inline bool exports_function(const Elf64_Sym *symbol) {
    return ELF64_ST_TYPE(symbol->st_info) == STT_FUNC && ELF64_ST_BIND(symbol->st_info) != STB_LOCAL &&
           symbol->st_shndx != SHN_UNDEF && symbol->st_shndx != SHN_ABS;
}

/* Visits each place where the loader puts the address of a named symbol. */
typedef void reference_visitor(const loaded_object *object, uintptr_t *place, const char *name, void *state);
void optap_visit_references(const loaded_object *object, reference_visitor *visit, void *state);

/* Writes a word, in a read-only page too. False, with errno, if the system forbids that. */
bool optap_overwrite(const loaded_object *object, uintptr_t *place, uintptr_t value);
