/* Which activities CUPTI records, and the buffers that it fills with them. */
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

#include "probe.h"

/* CUPTI keeps a buffer until all its work has finished, so small ones keep the data live. */
#define BUFFER_BYTES (256 << 10)
#define MAX_BUFFERS 128

static const struct kind {
    int number;
    const char *rows;
    bool is_device_work;
} KINDS[] = {
    {KIND_CONCURRENT_KERNEL, "kernels", true}, /* never the plain kernel kind, which serializes them */
    {KIND_MEMCPY, "copies", true},
    {KIND_PEER_MEMCPY, "copies between devices", true},
    {KIND_MEMSET, "fills", true},
    {KIND_MEMORY, "allocations", false},
    {KIND_OVERHEAD, "overheads", false},
};

static struct buffer {
    struct buffer *next;
    uint8_t records[BUFFER_BYTES];
} *lent;
static int lent_count;
static pthread_mutex_t lent_lock = PTHREAD_MUTEX_INITIALIZER;

sem_t flush_now;

static bool kernels_refused, shedding;
static clockid_t cuptis_clock;

static uint64_t read_clock(void) {
    struct timespec now;
    clock_gettime(__atomic_load_n(&cuptis_clock, __ATOMIC_RELAXED), &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

/* A clock cannot be unregistered, and the next client may count on CUPTI's own. */
void restore_default_clock(void) { __atomic_store_n(&cuptis_clock, CLOCK_REALTIME, __ATOMIC_RELAXED); }

/* A shared CUPTI keeps to the wall clock. The offset changes only when a reading contradicts it, as once that is set. */
static int64_t clock_offset_ns(void) {
    static int64_t known_ns;
    if (!nvidia.shared) return 0;
    int64_t offset_ns = __atomic_load_n(&known_ns, __ATOMIC_RELAXED);
    for (int reading = 0; reading < 3; reading++) {
        uint64_t theirs;
        int64_t before = optap_now();
        if (nvidia.cuptiGetTimestamp_v2(nvidia.subscriber, &theirs) != RESULT_SUCCESS) break;
        int64_t after = optap_now(), mapped = (int64_t)theirs + offset_ns;
        if (mapped < before || mapped > after) offset_ns = before + (after - before) / 2 - (int64_t)theirs;
    }
    __atomic_store_n(&known_ns, offset_ns, __ATOMIC_RELAXED);
    return offset_ns;
}

static void count_dropped(void *context, uint32_t stream) {
    size_t dropped = 0;
    int result = nvidia.shared ? nvidia.cuptiActivityGetNumDroppedRecords_v2(nvidia.subscriber, context, stream, &dropped)
                               : nvidia.cuptiActivityGetNumDroppedRecords(context, stream, &dropped);
    if (result == RESULT_SUCCESS && dropped) optap_drop_awaited(dropped);
}

static int buffers_out(void) { return __atomic_load_n(&lent_count, __ATOMIC_RELAXED); }

/* When refused a buffer, CUPTI drops records and counts them. Before CUDA 12.9 it can crash instead. */
static bool may_refuse(void) { return nvidia.version >= VERSION_12_9; }

static void on_buffer_request(uint8_t **records, size_t *size, size_t *max_records) {
    int program_errno = errno;
    bool is_over_limit = buffers_out() >= MAX_BUFFERS;
    struct buffer *buffer = is_over_limit && may_refuse() ? NULL : malloc(sizeof *buffer);
    *records = buffer ? buffer->records : NULL;
    *size = buffer ? BUFFER_BYTES : 0;
    *max_records = 0;
    if (buffer) {
        pthread_mutex_lock(&lent_lock);
        buffer->next = lent;
        lent = buffer;
        __atomic_fetch_add(&lent_count, 1, __ATOMIC_RELAXED);
        pthread_mutex_unlock(&lent_lock);
        if (is_over_limit) sem_post(&flush_now);
    }
    errno = program_errno;
}

/* NULL for a buffer that an earlier client lent, which comes to whoever has registered last. */
static struct buffer *take_back(const uint8_t *records) {
    pthread_mutex_lock(&lent_lock);
    struct buffer **link = &lent;
    while (*link && (*link)->records != records) link = &(*link)->next;
    struct buffer *buffer = *link;
    if (buffer) {
        *link = buffer->next;
        __atomic_fetch_sub(&lent_count, 1, __ATOMIC_RELAXED);
    }
    pthread_mutex_unlock(&lent_lock);
    return buffer;
}

static bool next_record(uint8_t *records, size_t used, void **record) {
    return RESULT_SUCCESS == (nvidia.shared ? nvidia.cuptiActivityGetNextRecord_v2(nvidia.subscriber, records, used, record)
                                            : nvidia.cuptiActivityGetNextRecord(records, used, record));
}

static void on_buffer_return(void *context, uint32_t stream, uint8_t *records, size_t size, size_t used) {
    (void)size;
    struct buffer *buffer = take_back(records);
    int64_t offset_ns = clock_offset_ns();
    for (void *record = NULL; buffer && used && next_record(records, used, &record);) record_activity(record, offset_ns);
    count_dropped(context, stream);
    free(buffer);
}

static void on_shared_request(uint8_t **records, size_t *size, size_t *max_records, void *more) {
    (void)more;
    on_buffer_request(records, size, max_records);
}

static void on_shared_return(uint8_t *records, size_t size, size_t used, void *more) {
    (void)more;
    on_buffer_return(NULL, 0, records, size, used);
}

int prepare_activities(void) {
    prepare_records();
    if (nvidia.shared) return nvidia.cuptiActivityRegisterCallbacks_v2(nvidia.subscriber, on_shared_request, on_shared_return);
    /* Before any kind is enabled. CUPTI then maps the GPU's clock onto this one, drift included. */
    __atomic_store_n(&cuptis_clock, CLOCK_MONOTONIC, __ATOMIC_RELAXED);
    int result = nvidia.cuptiActivityRegisterTimestampCallback(read_clock);
    return result ?: nvidia.cuptiActivityRegisterCallbacks(on_buffer_request, on_buffer_return);
}

void enable_activities(void) {
    for (const struct kind *kind = KINDS; kind < KINDS + COUNT(KINDS); kind++) {
        int result = nvidia.shared ? nvidia.cuptiActivityEnable_v2(nvidia.subscriber, kind->number, NULL)
                                   : nvidia.cuptiActivityEnable(kind->number);
        if (kind->number == KIND_CONCURRENT_KERNEL) __atomic_store_n(&kernels_refused, result != 0, __ATOMIC_RELAXED);
        if (result)
            (kind->is_device_work ? optap_warn_unrecorded : optap_warn)("CUDA's %s are not recorded: CUPTI answered %s",
                                                                        kind->rows, describe_result(result));
    }
    __atomic_store_n(&shedding, false, __ATOMIC_SEQ_CST);
}

void disable_activities(void) {
    for (const struct kind *kind = KINDS; kind < KINDS + COUNT(KINDS); kind++) {
        if (nvidia.shared) nvidia.cuptiActivityDisable_v2(nvidia.subscriber, kind->number, NULL);
        else nvidia.cuptiActivityDisable(kind->number);
    }
}

void limit_buffers(void) {
    if (shedding && buffers_out() <= MAX_BUFFERS / 2) enable_activities();
    if (shedding || may_refuse() || buffers_out() <= MAX_BUFFERS) return;
    __atomic_store_n(&shedding, true, __ATOMIC_SEQ_CST);
    disable_activities();
    optap_warn("CUPTI held back %d MB of records for unfinished work, so CUDA's work was dropped until that ended",
               MAX_BUFFERS * BUFFER_BYTES >> 20);
}

enum debt debt_of(bool launches_kernel) {
    if (launches_kernel) return __atomic_load_n(&kernels_refused, __ATOMIC_RELAXED) ? MAY_OWE : OWES_KERNEL;
    /* While activities are off, silence does not show that a copy or a graph had nothing to do. */
    return __atomic_load_n(&shedding, __ATOMIC_SEQ_CST) ? OWES_KERNEL : MAY_OWE;
}

void flush_activities(uint32_t flags) {
    nvidia.cuptiActivityFlushAll(flags);
    count_dropped(NULL, 0);
}
