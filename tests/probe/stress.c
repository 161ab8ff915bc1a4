/* Many writers and one reader on a small ring. Built with ThreadSanitizer, together with the core. */
#include <pthread.h>
#include <stdio.h>

#include "recorder.h"

#define WRITERS 4
#define ROUNDS 20000

static int writers_left = WRITERS;
static optap_scope *handed_over;

static void *write_records(void *unused) {
    char name[200];
    for (int i = 0; i < ROUNDS; i++) {
        snprintf(name, sizeof name, "%*d", i % 150, i % 500);
        optap_scope *outer = optap_begin_op(optap_intern_string(name), 0, -1);
        optap_declare_device(&(struct optap_device_info){.device = OPTAP_DEVICE(OPTAP_RUNTIME_OTHER, i % 4)});
        optap_record_kernel(
            &(struct optap_kernel_record){.origin = optap_current_origin(NULL), .name = optap_intern_string("kernel")});
        optap_end(optap_begin_op(optap_intern_string("inner"), 0, -1));
        optap_end(outer);
        optap_scope *range = optap_begin_range(optap_intern_string("ends on another thread"));
        optap_end(__atomic_exchange_n(&handed_over, range, __ATOMIC_ACQ_REL));
    }
    __atomic_fetch_sub(&writers_left, 1, __ATOMIC_RELEASE);
    return unused;
}

static uint64_t take_records(struct optap_ring *ring) {
    struct optap_slot slots[64];
    uint64_t records = 0, torn = 0;
    for (size_t taken; (taken = optap_take(ring, slots, 64, false, &torn));)
        for (size_t i = 0; i < taken; i++) records += slots[i].kind >= OPTAP_OP;
    return records;
}

int main(void) {
    struct recorder *recorder = current_recorder();
    pthread_t writers[WRITERS];
    for (int i = 0; i < WRITERS; i++) pthread_create(&writers[i], NULL, write_records, NULL);
    uint64_t taken = 0;
    while (ACQUIRE(writers_left)) taken += take_records(recorder->ring);
    for (int i = 0; i < WRITERS; i++) pthread_join(writers[i], NULL);
    optap_end(handed_over);
    taken += take_records(recorder->ring);
    printf("%d %lu %lu\n", WRITERS * ROUNDS * 4, taken, recorder->control->dropped);
    return 0;
}
