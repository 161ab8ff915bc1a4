/* A table of fixed size for what may be asked for after its handle is gone. In a full bucket, the entry that has gone
 * unused longest gives way. Safe on any thread. */
#pragma once

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "optap.h"

#define RECENT_WAYS 8

struct recent {
    size_t buckets, entry_bytes; /* an entry starts with its key, a uint64_t that is not zero */
    char *entries;               /* made at first use */
    pthread_mutex_t lock;
};

#define RECENT_TABLE(buckets, type) {buckets, sizeof(type), NULL, PTHREAD_MUTEX_INITIALIZER}

/* Moves the key's entry to the front of its bucket and returns it. With no such entry it returns NULL or, if `adds`,
 * the last one in the same way. */
static inline void *bring_forward(struct recent *table, uint64_t key, bool adds) {
    size_t bytes = table->entry_bytes, way = 0;
    if (!table->entries && !(adds && (table->entries = calloc(table->buckets * RECENT_WAYS, bytes)))) return NULL;
    /* Keys that count up stay together, so that a small graph touches few pages. */
    char *bucket = table->entries + (optap_hash_step(0, key >> 8) + key) % table->buckets * RECENT_WAYS * bytes;
    while (way < RECENT_WAYS - 1 && memcmp(bucket + way * bytes, &key, sizeof key) != 0) way++;
    if (!adds && memcmp(bucket + way * bytes, &key, sizeof key) != 0) return NULL;
    char entry[bytes];
    memcpy(entry, bucket + way * bytes, bytes);
    memmove(bucket + bytes, bucket, way * bytes);
    return memcpy(bucket, entry, bytes);
}

static inline void remember_recent(struct recent *table, const void *entry) {
    pthread_mutex_lock(&table->lock);
    void *place = bring_forward(table, *(const uint64_t *)entry, true);
    if (place) memcpy(place, entry, table->entry_bytes);
    pthread_mutex_unlock(&table->lock);
}

/* Fills in the entry that has this one's key, or leaves it as it is. */
static inline void recall_recent(struct recent *table, void *entry) {
    uint64_t key = *(const uint64_t *)entry;
    if (!key) return;
    pthread_mutex_lock(&table->lock);
    const void *place = bring_forward(table, key, false);
    if (place) memcpy(entry, place, table->entry_bytes);
    pthread_mutex_unlock(&table->lock);
}

static inline void forget_recent(struct recent *table) {
    pthread_mutex_lock(&table->lock);
    free(table->entries);
    table->entries = NULL;
    pthread_mutex_unlock(&table->lock);
}
