/* Host-side mstx ranges. Its functions are inline, so it asks a tool to fill in their tables instead. */
#include <string.h>

#include "../ranges.h"
#include "probe.h"

#define MAX_DOMAINS 1024

enum { MODULE_CORE = 1, MODULE_DOMAINS };

static char *domains[MAX_DOMAINS]; /* a domain's handle is the address of its entry */

static const char *name_of(char **domain) {
    return (uintptr_t)domain - (uintptr_t)domains < sizeof domains ? *domain : NULL;
}

static uint64_t start_in_domain(char **domain, const char *message, void *stream) {
    return optap_mstx_muted() ? 0 : optap_start_range(name_of(domain), message ?: "");
}

static void mark_in_domain(char **domain, const char *message, void *stream) {
    if (!optap_mstx_muted()) optap_end(optap_begin_range_in(name_of(domain), message ?: ""));
}

static void mark(const char *message, void *stream) { mark_in_domain(NULL, message, stream); }
static uint64_t start_range(const char *message, void *stream) { return start_in_domain(NULL, message, stream); }
static void end_in_domain(char **domain, uint64_t id) { optap_end_range(id); }

/* Domains are never destroyed, so a name keeps its handle. Past the limit, ranges lose their prefix. */
static char **create_domain(const char *name) {
    static char *nameless;
    HOLD(tables_lock);
    for (char **domain = domains; name && domain < domains + MAX_DOMAINS; domain++) {
        if (!*domain && !(*domain = strdup(name))) break;
        if (strcmp(*domain, name) == 0) return domain;
    }
    return &nameless;
}

typedef int table_getter(int module, void ****table, unsigned *size);

static void fill_table(table_getter *get_table, int module, void *const *functions, unsigned count) {
    void ***table;
    unsigned size;
    if (get_table(module, &table, &size) != 0) return;
    for (unsigned slot = 1; slot < count && slot < size; slot++)
        if (functions[slot] && table[slot]) *table[slot] = functions[slot];
}

/* Each library that uses mstx has its own tables, and calls this once. */
OPTAP_EXPORT int InitInjectionMstx(table_getter *get_table) {
    void *const core[] = {NULL, mark, start_range, optap_end_range};
    void *const in_domains[] = {NULL, create_domain, NULL, mark_in_domain, start_in_domain, end_in_domain};
    fill_table(get_table, MODULE_CORE, core, sizeof core / sizeof *core);
    fill_table(get_table, MODULE_DOMAINS, in_domains, sizeof in_domains / sizeof *in_domains);
    return 0;
}
