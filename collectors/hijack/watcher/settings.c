/* Launch scripts test, replace and clear variables, so none of them can be relied on, and the loader's own may not
 * even be seen. One more, written by carrying.py, lists them all. Each process keeps a copy of it for its children. */
#define _GNU_SOURCE
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "watcher.h"

#define CARRIED "OPTAP_CARRIED="
#define HIDDEN "OPTAP_HIDDEN=" /* the same, for a child whose parent meant it to have no such variable */
#define SEPARATOR "\x1f"
#define MAX_SETTINGS 64
#define MAX_VARIABLES 65536 /* they must fit on the stack */

enum how {
    FOR_LOADER,          /* an item of a list that is read before the program starts */
    FIRST_IN_LIST = 'F', /* an item of a list that a runtime reads */
    BY_DEFAULT = 'D',
};

static struct setting {
    enum how how;
    char *entry; /* NAME=VALUE */
    const char *value;
} settings[MAX_SETTINGS], *settings_end = settings;

static char *hidden_carrier;

#define EACH_SETTING(each) for (const struct setting *each = settings; each < settings_end; each++)

/* Not getenv: a program may have its own, as bash does, which is not ready this early. */
static char **find(char *const environment[], const char *name) {
    size_t length = strcspn(name, "=");
    for (char *const *entry = environment; entry && *entry; entry++)
        if (strncmp(*entry, name, length) == 0 && (*entry)[length] == '=') return (char **)entry;
    return NULL;
}

static char *value_of(const char *entry) { return strchr(entry, '=') + 1; }

static const char *carrier_in(char *const environment[]) {
    char **entry = find(environment, CARRIED) ?: find(environment, HIDDEN);
    return entry ? value_of(*entry) : NULL;
}

static char *last_item(char *list, const char *item) {
    char *found = NULL;
    size_t length = strlen(item);
    for (char *place = list; (place = strstr(place, item)); place++)
        if ((place == list || place[-1] == ':') && (!place[length] || place[length] == ':')) found = place;
    return found;
}

static size_t count(char *const environment[]) {
    size_t variables = 0;
    while (environment && environment[variables]) variables++;
    return variables;
}

/* ---- An edited copy of an environment ---- */

struct copy {
    char **entries;
    char *text; /* where the next new entry goes */
};

/* Some programs take what follows the environment's end for the auxiliary vector, and two nulls end that. */
static size_t room_for_entries(char *const environment[]) { return count(environment) + MAX_SETTINGS + 4; }

static size_t room_for_copy(char *const environment[]) {
    size_t bytes = 0;
    EACH_SETTING(each) {
        char **present = each->how == BY_DEFAULT ? NULL : find(environment, each->entry);
        if (present) bytes += strlen(*present) + strlen(each->value) + 2;
    }
    return room_for_entries(environment) + bytes / sizeof(char *) + 1;
}

static struct copy copy_into(char **room, char *const environment[]) {
    size_t entries = room_for_entries(environment);
    memset(room, 0, entries * sizeof *room);
    if (environment) memcpy(room, environment, count(environment) * sizeof *room);
    return (struct copy){room, (char *)(room + entries)};
}

static void *allocate(size_t bytes) {
    void *room = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return room == MAP_FAILED ? NULL : room;
}

/* The old array stays as it is, for threads that are reading it and for Go, which passes it on to its children. */
static void edit_own_environment(void (*edit)(struct copy *)) {
    char **room = allocate(room_for_copy(environ) * sizeof *room);
    if (!room) return;
    struct copy copy = copy_into(room, environ);
    edit(&copy);
    __atomic_store_n(&environ, room, __ATOMIC_RELEASE);
}

static void append(struct copy *copy, char *entry) { copy->entries[count(copy->entries)] = entry; }

static void drop(char **entry) {
    for (; entry && *entry; entry++) entry[0] = entry[1];
}

static void add(struct copy *copy, const struct setting *added) {
    char **present = find(copy->entries, added->entry), *end = copy->text;
    if (!present) return append(copy, added->entry);
    char *list = value_of(*present);
    if (added->how == FOR_LOADER) { /* last, since some preloaded libraries insist on being first */
        end = stpcpy(stpcpy(stpcpy(end, *present), ":"), added->value);
    } else if (added->how == FIRST_IN_LIST && !last_item(list, added->value)) {
        end = stpcpy(stpcpy(stpcpy(end, added->entry), *list ? ":" : ""), list);
    } else {
        return;
    }
    *present = copy->text;
    copy->text = end + 1;
}

/* An item alone stands for a variable that was unset, and one after a lone colon for one that was empty. */
static void take_out(struct copy *copy, const struct setting *added) {
    char **present = find(copy->entries, added->entry);
    if (!present) return;
    if (strcmp(*present, added->entry) == 0) return drop(present);
    char *list = value_of(strcpy(copy->text, *present)), *item = last_item(list, added->value);
    if (!item) return;
    char *gap = item > list ? item - 1 : item, *rest = gap + strlen(added->value) + 1;
    memmove(gap, rest, strlen(rest) + 1);
    *present = copy->text;
    copy->text += strlen(copy->text) + 1;
}

/* ---- What is done with one ---- */

static void hide(struct copy *copy) {
    drop(find(copy->entries, HIDDEN));
    EACH_SETTING(each) if (each->how == FOR_LOADER) take_out(copy, each);
}

static void restore(struct copy *copy) {
    EACH_SETTING(each) if (each->how != FOR_LOADER) add(copy, each);
}

/* The loader's lists go by number, so that a script which greps its environment for one finds nothing. */
static const char *const loader_lists[] = {"LD_PRELOAD", "LD_AUDIT", "ASAN_OPTIONS"};

static bool read_settings(const char *carrier) {
    char *kept = allocate(sizeof HIDDEN + 2 * strlen(carrier) + MAX_SETTINGS * sizeof "ASAN_OPTIONS");
    if (!kept) return false;
    char *entry = stpcpy(stpcpy(kept, HIDDEN), carrier) + 1;
    for (; *carrier && settings_end < settings + MAX_SETTINGS; carrier += strspn(carrier, SEPARATOR)) {
        size_t length = strcspn(carrier, SEPARATOR), list = (size_t)(*carrier - '0');
        bool for_loader = list < sizeof loader_lists / sizeof *loader_lists;
        if (length > 1 && memchr(carrier + 1, '=', length - 1)) {
            char *end = mempcpy(stpcpy(entry, for_loader ? loader_lists[list] : ""), carrier + 1, length - 1);
            *settings_end++ = (struct setting){for_loader ? FOR_LOADER : (enum how)*carrier, entry, value_of(entry)};
            entry = end + 1;
        }
        carrier += length;
    }
    hidden_carrier = kept;
    return true;
}

void hide_settings(void) {
    static bool done;
    if (done || !environ) return; /* libc has not started */
    done = true;
    const char *carrier = carrier_in(environ);
    if (!is_preloaded() || !carrier || !*carrier || !read_settings(carrier)) return;
    /* Slurm's tasks are children of a daemon, to which srun sends its own environment. */
    if (strcmp(program_invocation_short_name, "srun") != 0) edit_own_environment(hide);
}

static bool is_missing(const struct setting *wanted) {
    char **present = find(environ, wanted->entry);
    return !present || (wanted->how == FIRST_IN_LIST && !last_item(value_of(*present), wanted->value));
}

/* Returns the list of them, for Python, which has its own copy of the environment. */
const char *optap_restore_settings(void) {
    EACH_SETTING(each) if (each->how != FOR_LOADER && is_missing(each)) edit_own_environment(restore);
    return hidden_carrier ? value_of(hidden_carrier) : "";
}

const char *carried_setting(const char *name) {
    EACH_SETTING(each) if (find((char *[]){each->entry, NULL}, name)) return each->value;
    return NULL;
}

const char *setting(const char *name) {
    char **entry = find(environ, name);
    return entry ? value_of(*entry) : carried_setting(name);
}

size_t room_for_child(char *const environment[]) {
    hide_settings();
    const char *carrier = carrier_in(environment);
    /* Another list is an inner optap's, and an empty one is that of optap's own compiler. */
    if (!hidden_carrier || (carrier && strcmp(carrier, value_of(hidden_carrier)) != 0)) return 0;
    if (find(environment, "LD_TRACE_LOADED_OBJECTS")) return 0; /* ldd would list the watcher */
    /* After a change of user or of root folder, the loader would complain on the program's stderr. */
    EACH_SETTING(each) if (each->how == FOR_LOADER && *each->value == '/' && access(each->value, R_OK | X_OK)) return 0;
    return count(environment) > MAX_VARIABLES ? 0 : room_for_copy(environment);
}

char **for_child(char *const environment[], char **room) {
    struct copy copy = copy_into(room, environment);
    EACH_SETTING(each) if (each->how == FOR_LOADER) add(&copy, each);
    if (!carrier_in(environment)) append(&copy, hidden_carrier);
    return room;
}
