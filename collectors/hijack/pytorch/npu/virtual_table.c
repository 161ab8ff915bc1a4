/* Finds the table of a C++ class that its library does not export, by the type information that the table points to. */
#define _GNU_SOURCE
#include "virtual_table.h"

#include <string.h>

#include "../../interpose/tables.h"

/* As the C++ ABI lays them out. */
struct type_info {
    const void *own_table;
    const char *name;
};

struct table {
    ptrdiff_t offset_to_top;
    const struct type_info *type;
    uintptr_t methods[];
};

struct search {
    const char *library, *type_name;
    loaded_object object;
    struct table *found;
};

static bool is_table_of(const loaded_object *object, const struct table *table, const char *type_name) {
    uintptr_t type = (uintptr_t)table->type;
    if (table->offset_to_top || type % sizeof type || !segment_at(object, PT_GNU_RELRO, type) ||
        !segment_at(object, PT_GNU_RELRO, type + sizeof *table->type - 1))
        return false;
    const Elf64_Phdr *home = segment_at(object, PT_LOAD, (uintptr_t)table->type->name);
    const Elf64_Phdr *code = segment_at(object, PT_LOAD, table->methods[0]);
    return home && home->p_flags & PF_R && code && code->p_flags & PF_X && strcmp(table->type->name, type_name) == 0;
}

/* Both lie among the data that the loader seals once it has relocated them. */
static int search_library(loaded_object *object, size_t size, void *state) {
    (void)size;
    struct search *search = state;
    if (!is_library(object, search->library)) return 0;
    search->object = *object;
    for (const Elf64_Phdr *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; segment++) {
        uintptr_t *words = (uintptr_t *)(object->dlpi_addr + segment->p_vaddr);
        for (size_t i = 0; segment->p_type == PT_GNU_RELRO && i + 2 < segment->p_memsz / sizeof *words; i++) {
            if (!is_table_of(object, (struct table *)&words[i], search->type_name)) continue;
            search->found = (struct table *)&words[i];
            return 1;
        }
    }
    return 0;
}

bool optap_replace_virtual(const char *library, const char *type_name, size_t place, void *hook, void **original) {
    struct search search = {.library = library, .type_name = type_name};
    if (!dl_iterate_phdr(search_library, &search)) return false;
    *original = (void *)search.found->methods[place];
    return optap_overwrite(&search.object, &search.found->methods[place], (uintptr_t)hook);
}
