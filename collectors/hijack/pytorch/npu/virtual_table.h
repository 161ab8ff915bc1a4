#ifndef OPTAP_VIRTUAL_TABLE_H
#define OPTAP_VIRTUAL_TABLE_H

#include "optap.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Has `hook` called in place of virtual method number `place` of a class in a loaded library, and first stores the
 * original. `type_name` is as typeid gives it. Returns false if there is no such class, or it cannot be changed. */
OPTAP_EXPORT bool optap_replace_virtual(const char *library, const char *type_name, size_t place, void *hook,
                                        void **original);

#ifdef __cplusplus
}
#endif

#endif
