/* Has the loader open the simulated libraries wherever a program asks for CANN's.
 *
 * It is an audit library, because only that sees a name before RPATH does, and sees absolute paths too.
 * It links no libc, which the loader would have to load a second time. RUNTIME, PUBLIC and OPERATORS are
 * the paths. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define NAME_AS_ASKED 0x01 /* LA_SER_ORIG */

static const struct {
    const char *name, *replacement;
} libraries[] = {
    {"libascendcl.so", PUBLIC},      {"libacl_rt.so", PUBLIC},         {"libruntime.so", RUNTIME},
    {"libacl_rt_impl.so", RUNTIME},  {"libascendcl_impl.so", RUNTIME}, {"libruntime_camodel.so", RUNTIME},
    {"libopapi_*", OPERATORS}, /* torch_npu opens each that an installed CANN has */
};

/* A pattern may end in a star. */
static bool fits(const char *name, const char *pattern) {
    while (*name && *name == *pattern) name++, pattern++;
    return *name == *pattern || *pattern == '*';
}

EXPORT unsigned la_version(unsigned offered) { return offered; }

EXPORT const char *la_objsearch(const char *path, uintptr_t *cookie, unsigned stage) {
    (void)cookie;
    const char *file = path;
    for (const char *letter = path; *letter; letter++)
        if (*letter == '/') file = letter + 1;
    for (size_t i = 0; stage == NAME_AS_ASKED && i < sizeof libraries / sizeof *libraries; i++)
        if (fits(file, libraries[i].name)) return libraries[i].replacement;
    return path;
}
