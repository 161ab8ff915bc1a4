/* Defines a function of CANN that is not simulated, and so fails by name. */
#pragma once

#include "include/acl/error_codes/rt_error_codes.h"
#include "include/optap_simulator.h"
#include "optap.h"

/* No arguments are read, so none are declared. */
#define ABSENT(name) \
    OPTAP_EXPORT int name(void) { return optapSimFail(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "it has no %s", #name); }
