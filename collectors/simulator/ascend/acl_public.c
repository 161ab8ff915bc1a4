/* The top layer, which programs link: each public function passes its call to the Impl of the same name. */
#include "include/acl/acl.h"

#define OPTAP_FN(name, parameters, arguments, result) \
    aclError name##Impl parameters;                   \
    aclError name parameters { return name##Impl arguments; }

/* Their results are no errors of their own, so their Impls are written out. */
OPTAP_FN(aclrtPeekAtLastError, (aclrtLastErrLevel level), (level), )
OPTAP_FN(aclrtGetLastError, (aclrtLastErrLevel level), (level), )

#include "include/acl/acl_functions.h"

const char *aclrtGetSocNameImpl(void);
const char *aclrtGetSocName(void) { return aclrtGetSocNameImpl(); }

const char *aclGetRecentErrMsgImpl(void);
const char *aclGetRecentErrMsg(void) { return aclGetRecentErrMsgImpl(); }
