/* The top layer, which programs link: each public function passes its call to the Impl of the same name. */
#include "include/acl/acl.h"

#define FUNCTION(name, parameters, arguments, result) \
    aclError name##Impl parameters;                   \
    aclError name parameters { return name##Impl arguments; }
#include "acl_functions.h"

/* Their results are no errors of their own, so their Impls are written out. */
FUNCTION(aclrtPeekAtLastError, (aclrtLastErrLevel level), (level), )
FUNCTION(aclrtGetLastError, (aclrtLastErrLevel level), (level), )

const char *aclrtGetSocNameImpl(void);
const char *aclrtGetSocName(void) { return aclrtGetSocNameImpl(); }

const char *aclGetRecentErrMsgImpl(void);
const char *aclGetRecentErrMsg(void) { return aclGetRecentErrMsgImpl(); }
