/* NVTX ranges and marks. NVTX is header-only: each copy of it loads the library that
 * NVTX_INJECTION64_PATH names and lets it fill in a table of functions. Needs no CUPTI and no GPU. */
#define _GNU_SOURCE
#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

#include "../ranges.h"

#define MAX_NAME OPTAP_MAX_RANGE_NAME
#define MAX_PUSHED 256

enum { TABLE_CALLBACKS = 1, MODULE_CORE = 1, MODULE_DOMAINS = 5 };
enum { MESSAGE_ASCII = 1, MESSAGE_WIDE, MESSAGE_REGISTERED };

typedef void (*function)(void);

struct callbacks_table {
    size_t size;
    int (*module_table)(int module, function ***slots, unsigned *count);
};

struct attributes {
    uint64_t unused[4];
    int32_t message_type;
    const void *message;
};

/* A domain, like a registered string, is just its name. */
typedef const char *domain;

static __thread struct {
    int depth;
    struct {
        domain owner;
        optap_scope *scope;
    } ranges[MAX_PUSHED];
} *pushed;

static pthread_key_t pushed_key;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *registered;

static const char *to_utf8(const wchar_t *wide, char *text) {
    char *out = text;
    for (; wide && *wide && out < text + MAX_NAME - 5; wide++) {
        uint32_t code = (uint32_t)*wide;
        int extra = (code > 0x7f) + (code > 0x7ff) + (code > 0xffff);
        *out++ = (char)(extra ? (0xff80u >> extra) | code >> 6 * extra : code);
        while (extra--) *out++ = (char)(0x80 | (code >> 6 * extra & 0x3f));
    }
    *out = 0;
    return text;
}

static const char *message_of(const struct attributes *event, char room[static MAX_NAME]) {
    int type = event && event->message ? event->message_type : 0;
    if (type == MESSAGE_WIDE) return to_utf8(event->message, room);
    return type == MESSAGE_ASCII || type == MESSAGE_REGISTERED ? event->message : "(unnamed)";
}

static optap_scope *begin(domain owner, const struct attributes *event) {
    char room[MAX_NAME];
    return optap_begin_range_in(owner, message_of(event, room));
}

static void mark(domain owner, const struct attributes *event) { optap_end(begin(owner, event)); }

static uint64_t start(domain owner, const struct attributes *event) {
    char room[MAX_NAME];
    return optap_start_range(owner, message_of(event, room));
}

static int depth_in(domain owner) {
    int depth = 0;
    for (int i = 0; i < pushed->depth && i < MAX_PUSHED; i++) depth += pushed->ranges[i].owner == owner;
    return depth;
}

static int push(domain owner, const struct attributes *event) {
    if (!pushed && (pushed = calloc(1, sizeof *pushed))) pthread_setspecific(pushed_key, pushed);
    if (!pushed) return -1;
    int level = depth_in(owner), place = pushed->depth++;
    if (place >= MAX_PUSHED) {
        optap_count_dropped(1);
        return level;
    }
    pushed->ranges[place].owner = owner;
    pushed->ranges[place].scope = begin(owner, event);
    return level;
}

/* Each domain has a stack of its own. */
static int pop(domain owner) {
    if (!pushed) return -1;
    if (pushed->depth > MAX_PUSHED) return --pushed->depth;
    for (int i = pushed->depth - 1; i >= 0; i--) {
        if (pushed->ranges[i].owner != owner) continue;
        optap_end(pushed->ranges[i].scope);
        memmove(&pushed->ranges[i], &pushed->ranges[i + 1], (size_t)(--pushed->depth - i) * sizeof pushed->ranges[i]);
        return depth_in(owner);
    }
    return -1;
}

static int compare_texts(const void *a, const void *b) { return strcmp(a, b); }

static const char *keep(const char *text) {
    char *copy = strdup(text ? text : "");
    pthread_mutex_lock(&lock);
    char **kept = copy ? tsearch(copy, &registered, compare_texts) : NULL;
    const char *result = kept ? *kept : NULL;
    pthread_mutex_unlock(&lock);
    if (result != copy) free(copy);
    return result;
}

static const char *keep_wide(const wchar_t *wide) { return keep(to_utf8(wide, (char[MAX_NAME]){0})); }

#define ASCII(text) (&(struct attributes){.message_type = MESSAGE_ASCII, .message = text})
#define WIDE(text) (&(struct attributes){.message_type = MESSAGE_WIDE, .message = text})

/* The three spellings of an action in the default domain. */
#define SPELLINGS(type, action, result)                                                    \
    static type action##_event(const struct attributes *event) { result action(NULL, event); } \
    static type action##_ascii(const char *text) { result action(NULL, ASCII(text)); }         \
    static type action##_wide(const wchar_t *text) { result action(NULL, WIDE(text)); }

SPELLINGS(void, mark, )
SPELLINGS(uint64_t, start, return)
SPELLINGS(int, push, return)

static int pop_default(void) { return pop(NULL); }
static void end_in(domain owner, uint64_t id) { (void)owner, optap_end_range(id); }
static const char *register_ascii(domain owner, const char *text) { return (void)owner, keep(text); }
static const char *register_wide(domain owner, const wchar_t *text) { return (void)owner, keep_wide(text); }

/* By NVTX's callback ids. It turns the slots left alone into no-ops. */
static const function CORE[] = {
    [1] = (function)mark_event, (function)mark_ascii, (function)mark_wide,       (function)start_event,
    (function)start_ascii,      (function)start_wide, (function)optap_end_range, (function)push_event,
    (function)push_ascii,       (function)push_wide,  (function)pop_default};
static const function DOMAINS[] = {
    [1] = (function)mark,            (function)start,         (function)end_in, (function)push,     (function)pop,
    [10] = (function)register_ascii, (function)register_wide, (function)keep,   (function)keep_wide};

static void fill(const struct callbacks_table *table, int module, const function *ours, unsigned our_count) {
    function **slots = NULL;
    unsigned count = 0;
    if (!table->module_table(module, &slots, &count) || !slots) return;
    for (unsigned id = 1; id < our_count && id < count; id++)
        if (ours[id] && slots[id]) *slots[id] = ours[id];
}

static void free_pushed(void *stack) {
    free(stack);
    pushed = NULL;
}

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void release_lock(void) { pthread_mutex_unlock(&lock); }

static void initialize(void) {
    pthread_key_create(&pushed_key, free_pushed);
    pthread_atfork(take_lock, release_lock, release_lock);
}

OPTAP_EXPORT int InitializeInjectionNvtx2(const void *(*export_table)(uint32_t id)) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const struct callbacks_table *table = export_table(TABLE_CALLBACKS);
    if (!table) return 0;
    pthread_once(&once, initialize);
    fill(table, MODULE_CORE, CORE, sizeof CORE / sizeof *CORE);
    fill(table, MODULE_DOMAINS, DOMAINS, sizeof DOMAINS / sizeof *DOMAINS);
    return 1;
}
