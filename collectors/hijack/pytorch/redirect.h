#ifndef OPTAP_REDIRECT_H
#define OPTAP_REDIRECT_H

#include "optap.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Sends the loaded libraries' calls of `symbol` to `target`, except those of the library that has the function
 * `spared`. Returns how many references now lead there. */
OPTAP_EXPORT int optap_redirect(const char *symbol, void *target, void *spared);

#ifdef __cplusplus
}
#endif

#endif
