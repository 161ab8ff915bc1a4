/* Interned texts: a fixed-size table from a 64-bit hash to the id under which the ring last defined
 * that text. No text is kept here, so memory stays flat however many a program makes up. */
#include <errno.h>
#include <stdlib.h>

#include "recorder.h"

#define WAYS 4

static inline struct text_entry *bucket_of(struct recorder *recorder, uint64_t hash) {
    return &recorder->texts[hash & (TEXT_ENTRIES - WAYS)];
}

static inline uint32_t age_of(struct recorder *recorder, uint64_t id) {
    return id ? LOAD(recorder->next_text) - (uint32_t)id : UINT32_MAX;
}

static inline optap_text match(struct recorder *recorder, struct text_entry *entry, uint64_t hash) {
    uint64_t id = ACQUIRE(entry->id);
    return (LOAD(entry->check) ^ id) == hash && age_of(recorder, id) < OPTAP_TEXT_LIFETIME ? (optap_text)id : 0;
}

static inline void fill(struct text_entry *entry, uint64_t hash, optap_text id) {
    STORE(entry->check, hash ^ id);
    RELEASE(entry->id, id);
}

/* In the whole table each text is on a page of its own, and so misses the TLB. The recent ones share four pages. */
static inline optap_text find(struct recorder *recorder, uint64_t hash) {
    struct text_entry *recent = &recorder->texts[TEXT_ENTRIES + hash % RECENT_TEXTS];
    optap_text id = match(recorder, recent, hash);
    if (LIKELY(id)) return id;
    for (int way = 0; way < WAYS && !id; way++) id = match(recorder, &bucket_of(recorder, hash)[way], hash);
    if (id) fill(recent, hash, id);
    return id;
}

static void remember(struct recorder *recorder, uint64_t hash, optap_text id) {
    struct text_entry *bucket = bucket_of(recorder, hash), *oldest = bucket;
    for (int way = 1; way < WAYS; way++)
        if (age_of(recorder, LOAD(bucket[way].id)) > age_of(recorder, LOAD(oldest->id))) oldest = &bucket[way];
    fill(oldest, hash, id);
}

static optap_text define(struct recorder *recorder, uint64_t hash, const void *bytes, size_t length) {
    if (length > OPTAP_MAX_TEXT_BYTES) length = OPTAP_MAX_TEXT_BYTES;
    size_t size = sizeof(struct optap_text_record) + length;
    int program_errno = errno;
    struct optap_text_record *record = malloc(size);
    optap_text id = 0;
    if (record) {
        while (!id) id = FETCH_ADD(recorder->next_text, slots_for(size));
        *record = (struct optap_text_record){id, (uint32_t)length};
        memcpy(record + 1, bytes, length);
        if (optap_append(recorder, OPTAP_TEXT, DEFINITION, record, size)) {
            remember(recorder, hash, id);
        } else {
            /* Give the ids back if possible: failed attempts should not age the texts that are there. */
            uint32_t expected = id + slots_for(size);
            SWAP_IF(recorder->next_text, &expected, id);
            id = 0;
        }
        free(record);
    }
    errno = program_errno;
    return id;
}

uint64_t optap_hash_bytes(const void *bytes, size_t length) { return hash_bytes(bytes, length); }

optap_text optap_find_text(uint64_t hash) {
    struct recorder *recorder = current_recorder();
    return recorder ? find(recorder, hash) : 0;
}

optap_text optap_define_text(uint64_t hash, const void *bytes, size_t length) {
    struct recorder *recorder = current_recorder();
    return recorder ? define(recorder, hash, bytes, length) : 0;
}

optap_text optap_intern(const void *bytes, size_t length) {
    struct recorder *recorder = current_recorder();
    if (!recorder) return 0;
    uint64_t hash = hash_bytes(bytes, length);
    optap_text id = find(recorder, hash);
    return LIKELY(id) ? id : define(recorder, hash, bytes, length);
}

optap_text optap_intern_string(const char *string) { return string ? optap_intern(string, strlen(string)) : 0; }
