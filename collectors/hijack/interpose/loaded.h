/* Recognising a loaded library. Shared by the watcher, which links nothing, and the hook libraries. */
#pragma once

#include <link.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct dl_phdr_info loaded_object;

/* The pattern ends at a space. */
static inline bool matches_pattern(const char *pattern, const char *name) {
    for (; *pattern && *pattern != ' '; pattern++, name++) {
        if (*pattern == '*') return matches_pattern(pattern + 1, name) || (*name && matches_pattern(pattern, name + 1));
        if (*pattern != *name) return false;
    }
    return !*name;
}

/* The last pattern that matches decides, and one that starts with `!` excludes. */
static inline bool matches(const char *patterns, const char *name) {
    bool matched = false;
    while (*patterns) {
        bool excludes = *patterns == '!';
        if (matched == excludes && matches_pattern(patterns + excludes, name)) matched = !excludes;
        while (*patterns && *patterns++ != ' ') continue;
    }
    return matched;
}

static inline const Elf64_Dyn *dynamic_entry(const loaded_object *object, Elf64_Sxword tag) {
    for (int i = 0; i < object->dlpi_phnum; i++) {
        if (object->dlpi_phdr[i].p_type != PT_DYNAMIC) continue;
        const Elf64_Dyn *entry = (const Elf64_Dyn *)(object->dlpi_addr + object->dlpi_phdr[i].p_vaddr);
        for (; entry->d_tag != DT_NULL; entry++)
            if (entry->d_tag == tag) return entry;
    }
    return NULL;
}

static inline const Elf64_Phdr *segment_at(const loaded_object *object, Elf64_Word type, uintptr_t address) {
    for (int i = 0; i < object->dlpi_phnum; i++) {
        const Elf64_Phdr *segment = &object->dlpi_phdr[i];
        if (segment->p_type == type && address - (object->dlpi_addr + segment->p_vaddr) < segment->p_memsz)
            return segment;
    }
    return NULL;
}

/* The loader makes these addresses absolute only where the dynamic section is writable. */
static inline void *dynamic_table(const loaded_object *object, Elf64_Sxword tag) {
    const Elf64_Dyn *entry = dynamic_entry(object, tag);
    if (!entry) return NULL;
    uintptr_t address = entry->d_un.d_ptr;
    return (void *)(segment_at(object, PT_LOAD, address) ? address : object->dlpi_addr + address);
}

/* By file name or by soname, since a library may be opened through a link of any name. */
static inline bool is_library(const loaded_object *object, const char *patterns) {
    const char *file = object->dlpi_name ? object->dlpi_name : "";
    for (const char *letter = file; *letter; letter++)
        if (*letter == '/') file = letter + 1;
    if (matches(patterns, file)) return true;
    const Elf64_Dyn *soname = dynamic_entry(object, DT_SONAME);
    return soname && matches(patterns, (const char *)dynamic_table(object, DT_STRTAB) + soname->d_un.d_val);
}
