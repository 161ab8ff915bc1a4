/* What carries out the functions of acl_base.h and acl_control.h. */
#pragma once

#include "include/acl/acl.h"
#include "state.h"

/* ---- properties.c ---- */

aclError read_version_text(const char *package, char *version);
aclError read_version_number(const char *package, int32_t *version);
aclError list_cann_attributes(const aclCannAttr **attributes, size_t *count);
aclError read_cann_attribute(aclCannAttr attribute, int32_t *value);
aclError check_compatibility(const char *soc, int32_t *compatible);
aclError read_utilization(int32_t device, aclrtUtilizationInfo *info);
aclError read_core_limit(int32_t device, aclrtDevResLimitType type, uint32_t *cores);
aclError set_core_limit(int32_t device, aclrtDevResLimitType type, uint32_t cores);
aclError reset_core_limits(int32_t device);

/* For a status, fault or feature of which the device has none. */
aclError answer_zero(int32_t device, void *answer, size_t bytes);

/* ---- stream_control.c ---- */

aclError read_default_stream(aclrtStream *stream);
aclError read_priority_range(int32_t *least, int32_t *greatest);
aclError read_stream_priority(aclrtStream stream, uint32_t *priority);
aclError read_stream_flags(aclrtStream stream, uint32_t *flags);
aclError abort_stream(aclrtStream stream);
aclError listen_to_streams(const char *name, aclrtStreamStateCallback callback, void *data);
aclError write_value(void *address, uint64_t value, aclrtStream stream);
aclError wait_for_value(void *address, uint64_t value, uint32_t comparison, aclrtStream stream);

/* ---- dsa_unit.c ---- */

aclError launch_described_draw(const aclrtRandomNumTaskInfo *task, aclrtStream stream);
