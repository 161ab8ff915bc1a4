/* Under a budget: which steps to record. The collector sets the chance, and this chooses as each step begins.
 *
 * Where a step really ends shows only later, to ring/steps.py. So this counts turns: the calls of one optimizer, the
 * tokens of one thread or the batches of one loader. Where several take turns, it records many turns in a row. */
#include <errno.h>
#include <pthread.h>

#include "recorder.h"
#include "step.h"

#define TURNS_IN_A_BLOCK 16
#define FOLLOW_UPS 2
#define LEAST_PATIENCE_NS 1000000000
#define TURNS_TO_LEARN 8

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static struct turns {
    struct recorder *recorder;
    enum optap_turn_source source;
    uint32_t number, in_blocks_until, followed_until;
    uint64_t taker;
    int64_t began_ns, usual_ns, longest_ns, patience_ns;
    bool is_recorded;
} turns;

/* Beyond this, the current turn is unusually slow. */
static int64_t limit_ns(void) {
    int64_t by_usual_ns = (turns.is_recorded ? 4 : 2) * turns.usual_ns, by_longest_ns = turns.longest_ns / 2 * 3;
    return by_usual_ns > by_longest_ns ? by_usual_ns : by_longest_ns;
}

/* The longest turn fades slowly, so that periodic work, such as logging, soon stops being unusual. */
static void learn_length(int64_t took_ns) {
    int64_t usual_ns = turns.usual_ns ? turns.usual_ns : took_ns, longest_ns = turns.longest_ns ? turns.longest_ns : took_ns;
    turns.usual_ns = usual_ns + ((took_ns < 2 * usual_ns ? took_ns : 2 * usual_ns) - usual_ns) / 8;
    turns.longest_ns = took_ns <= longest_ns ? longest_ns - longest_ns / 512 : took_ns < 4 * longest_ns ? took_ns : 4 * longest_ns;
}

/* A hash has no period. And a host with a lower chance than another records some of the same steps, and no others. */
static bool is_chosen(const struct optap_control *control) {
    uint32_t number = turns.number, length = number < turns.in_blocks_until ? TURNS_IN_A_BLOCK : 1;
    bool measures_cost = length > 1 ? number < length : number == 2 || number == 5;
    return measures_cost || number < turns.followed_until ||
           optap_hash_step(optap_hash_step(0, number / length), 0) >> 32 < LOAD(control->chance);
}

/* The first rank of a host to begin a step chooses for all, since the chance may change between them. */
static bool agree(struct optap_control *control, bool chosen) {
    uint32_t *place = &control->choices[turns.number % OPTAP_CHOICES], seen = LOAD(*place), own = turns.number << 1 | chosen;
    if (seen >> 1 != own >> 1 && SWAP_IF(*place, &seen, own)) return chosen;
    return seen >> 1 == own >> 1 ? seen & 1 : chosen;
}

static void count_turn(struct optap_control *control, uint64_t taker, int64_t took_ns) {
    if (turns.number++ && taker != turns.taker) turns.in_blocks_until = turns.number + 4 * TURNS_IN_A_BLOCK;
    turns.taker = taker;
    if (turns.number > TURNS_TO_LEARN && took_ns > limit_ns() && LOAD(control->follows_up))
        turns.followed_until = turns.number + (turns.number < turns.in_blocks_until ? TURNS_IN_A_BLOCK : FOLLOW_UPS);
    if (turns.number > 1) learn_length(took_ns); /* the first has the program's start in it */
    turns.patience_ns = LEAST_PATIENCE_NS + 2 * (took_ns > turns.longest_ns ? took_ns : turns.longest_ns);
    turns.is_recorded = agree(control, is_chosen(control));
}

int64_t optap_take_turn(enum optap_turn_source source, uint64_t taker, bool ends_one) {
    int64_t now_ns = optap_now();
    struct recorder *recorder = optap_has_budget() ? current_recorder() : NULL;
    if (!recorder) return now_ns;
    int program_errno = errno;
    pthread_mutex_lock(&lock);
    if (turns.recorder != recorder || source > turns.source)
        turns = (struct turns){.recorder = recorder, .source = source, .patience_ns = LEAST_PATIENCE_NS,
                               .began_ns = recorder->step_start_ns[OPTAP_STEP_SOURCE_OPTIMIZER]};
    if (source == turns.source) {
        if (ends_one) count_turn(recorder->control, taker, now_ns - turns.began_ns);
        turns.began_ns = now_ns = optap_hold_switch(recorder, turns.is_recorded, now_ns + turns.patience_ns);
        if (turns.number > 1) STORE(recorder->control->overdue_ns, now_ns + limit_ns());
    }
    pthread_mutex_unlock(&lock);
    errno = program_errno;
    return now_ns;
}

bool optap_has_budget(void) {
    struct optap_control *control = live_control();
    return control && control->has_budget;
}

static void free_lock(void) { lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER; }

__attribute__((constructor)) static void handle_fork(void) { pthread_atfork(NULL, NULL, free_lock); }
