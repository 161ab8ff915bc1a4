/* Tables keyed by a handle or by a range of addresses. They hold only what the program holds, so they grow no faster
 * than it does. An empty table is a null pointer. The caller serializes access. */
#pragma once

#include <search.h>
#include <stdint.h>
#include <stdlib.h>

/* Starts each entry of a table. A handle is a span of no bytes. */
struct span {
    uintptr_t start;
    uint64_t bytes;
};

/* Spans that overlap are equal, so that a pointer finds the range around it. */
static inline int compare_spans(const void *left, const void *right) {
    const struct span *a = left, *b = right;
    if (a->start < b->start) return b->start - a->start < a->bytes ? 0 : -1;
    return a->start > b->start && a->start - b->start >= b->bytes;
}

static inline void *span_overlapping(void *const *table, const void *start, uint64_t bytes) {
    void **found = tfind(&(struct span){(uintptr_t)start, bytes}, table, compare_spans);
    return found ? *found : NULL;
}

static inline void *span_at(void *const *table, const void *address) { return span_overlapping(table, address, 0); }

/* Frees the entry, which may be NULL. */
static inline void remove_span(void **table, void *entry) {
    if (entry) tdelete(entry, table, compare_spans);
    free(entry);
}

/* Returns an entry that is zero after its span, or NULL. Removes the stale ones in its way. */
static inline void *add_span(void **table, const void *start, uint64_t bytes, size_t entry_bytes) {
    struct span *entry = calloc(1, entry_bytes);
    if (!entry) return NULL;
    *entry = (struct span){(uintptr_t)start, bytes};
    void **place;
    while ((place = tsearch(entry, table, compare_spans)) && *place != entry) remove_span(table, *place);
    if (place) return entry;
    free(entry);
    return NULL;
}
