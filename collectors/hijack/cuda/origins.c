/* A fixed-size table from correlation ids to origins. The oldest entry of a bucket gives way, by
 * which time its work has long been reported. */
#include <pthread.h>
#include <string.h>

#include "probe.h"

#define BUCKETS (1u << 15)
#define WAYS 8

/* Apart from the origins, so that a search reads one cache line. */
static struct bucket {
    uint32_t correlations[WAYS];
    uint8_t debts[WAYS];
    uint8_t next_way;
} __attribute__((aligned(64))) buckets[BUCKETS];

static struct optap_origin origins[WAYS][BUCKETS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int64_t possible_debts, owed_kernels;

static void settle(struct bucket *bucket, int way) {
    if (bucket->debts[way]) optap_await(-1);
    possible_debts -= bucket->debts[way] == MAY_OWE;
    owed_kernels -= bucket->debts[way] == OWES_KERNEL;
    bucket->debts[way] = OWES_NOTHING;
}

void remember_origin(uint32_t correlation, const struct optap_origin *origin, enum debt debt) {
    struct bucket *bucket = &buckets[correlation % BUCKETS];
    if (debt) optap_await(1);
    pthread_mutex_lock(&lock);
    int way = bucket->next_way++ % WAYS;
    if (bucket->debts[way] == MAY_OWE) settle(bucket, way);
    owed_kernels += (debt == OWES_KERNEL) - (bucket->debts[way] == OWES_KERNEL);
    bucket->correlations[way] = correlation;
    bucket->debts[way] = (uint8_t)debt;
    possible_debts += debt == MAY_OWE;
    origins[way][correlation % BUCKETS] = *origin;
    pthread_mutex_unlock(&lock);
}

static struct optap_origin look_up(uint32_t correlation, bool settles) {
    struct bucket *bucket = &buckets[correlation % BUCKETS];
    struct optap_origin origin = OPTAP_NO_ORIGIN;
    pthread_mutex_lock(&lock);
    for (int way = 0; way < WAYS && correlation; way++) {
        if (bucket->correlations[way] != correlation) continue;
        origin = origins[way][correlation % BUCKETS];
        if (settles) settle(bucket, way);
    }
    pthread_mutex_unlock(&lock);
    return origin;
}

/* The entry stays, since a graph launch answers with many records. */
struct optap_origin claim_origin(uint32_t correlation) { return look_up(correlation, true); }

struct optap_origin find_origin(uint32_t correlation) { return look_up(correlation, false); }

void forgive_possible_debts(void) {
    pthread_mutex_lock(&lock);
    for (uint32_t i = 0; possible_debts && i < BUCKETS * WAYS; i++)
        if (buckets[i / WAYS].debts[i % WAYS] == MAY_OWE) settle(&buckets[i / WAYS], i % WAYS);
    pthread_mutex_unlock(&lock);
}

bool kernels_are_owed(void) {
    pthread_mutex_lock(&lock);
    bool owed = owed_kernels > 0;
    pthread_mutex_unlock(&lock);
    return owed;
}

void forget_origins(void) {
    pthread_mutex_lock(&lock);
    possible_debts = owed_kernels = 0;
    memset(buckets, 0, sizeof buckets);
    pthread_mutex_unlock(&lock);
}
