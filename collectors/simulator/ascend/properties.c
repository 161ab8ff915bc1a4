/* What the runtime says of itself and its device. */
#include <string.h>

#include "control.h"

/* The release whose source the simulated runtime follows. */
#define VERSION_TEXT "9.1.0"
#define VERSION_NUMBER 90100000

#define MAX_DEVICES 64

static uint32_t core_limits[ACL_RT_DEV_RES_VECTOR_CORE + 1]; /* zero for none */

aclError read_version_text(const char *package, char *version) {
    if (!package || !version || strcmp(package, "runtime") != 0) return ACL_ERROR_INVALID_PARAM;
    strcpy(version, VERSION_TEXT);
    return ACL_SUCCESS;
}

aclError read_version_number(const char *package, int32_t *version) {
    if (!package || !version || strcmp(package, "runtime") != 0) return ACL_ERROR_INVALID_PARAM;
    *version = VERSION_NUMBER;
    return ACL_SUCCESS;
}

aclError list_cann_attributes(const aclCannAttr **attributes, size_t *count) {
    static const aclCannAttr all[] = {ACL_CANN_ATTR_INF_NAN, ACL_CANN_ATTR_BF16, ACL_CANN_ATTR_JIT_COMPILE};
    if (!attributes || !count) return ACL_ERROR_INVALID_PARAM;
    *attributes = all;
    *count = sizeof all / sizeof *all;
    return ACL_SUCCESS;
}

/* On any chip, the simulated operators have infinities and bfloat16, and no compiler. */
aclError read_cann_attribute(aclCannAttr attribute, int32_t *value) {
    if (!value || (unsigned)attribute > ACL_CANN_ATTR_JIT_COMPILE) return ACL_ERROR_INVALID_PARAM;
    *value = attribute != ACL_CANN_ATTR_JIT_COMPILE;
    return ACL_SUCCESS;
}

/* Which other chips share its architecture is not modelled. */
aclError check_compatibility(const char *soc, int32_t *compatible) {
    if (!soc || !compatible) return ACL_ERROR_INVALID_PARAM;
    *compatible = strcmp(soc, model()->name) == 0;
    return ACL_SUCCESS;
}

/* Each id that a program may select reaches the one device. */
static aclError check_id(int32_t device) {
    if (!*model()->name) return ACL_ERROR_RT_NO_DEVICE;
    return device >= 0 && device < MAX_DEVICES ? ACL_SUCCESS : ACL_ERROR_RT_INVALID_DEVICEID;
}

aclError answer_zero(int32_t device, void *answer, size_t bytes) {
    if (!answer) return ACL_ERROR_INVALID_PARAM;
    memset(answer, 0, bytes);
    return check_id(device);
}

aclError read_utilization(int32_t device, aclrtUtilizationInfo *info) {
    if (!info || info->utilizationExtend) return ACL_ERROR_INVALID_PARAM;
    size_t unused, total;
    aclError error = check_id(device) ?: rtMemGetInfo(&unused, &total);
    if (!error) *info = (aclrtUtilizationInfo){-1, -1, -1, (int32_t)(100 * (total - unused) / total), NULL};
    return error;
}

static uint32_t cores_of(aclrtDevResLimitType type) {
    return (uint32_t)(type == ACL_RT_DEV_RES_CUBE_CORE ? model()->cores : model()->vector_cores);
}

aclError read_core_limit(int32_t device, aclrtDevResLimitType type, uint32_t *cores) {
    if (!cores || (unsigned)type > ACL_RT_DEV_RES_VECTOR_CORE) return ACL_ERROR_INVALID_PARAM;
    LOCKED;
    *cores = core_limits[type] ?: cores_of(type);
    return check_id(device);
}

/* As on CANN, a limit is for operators to read and keep to. It holds back no launch. */
aclError set_core_limit(int32_t device, aclrtDevResLimitType type, uint32_t cores) {
    if (check_id(device)) return check_id(device);
    if ((unsigned)type > ACL_RT_DEV_RES_VECTOR_CORE || cores > cores_of(type)) return ACL_ERROR_RT_PARAM_INVALID;
    LOCKED;
    core_limits[type] = cores;
    return ACL_SUCCESS;
}

aclError reset_core_limits(int32_t device) {
    return set_core_limit(device, ACL_RT_DEV_RES_CUBE_CORE, 0) ?: set_core_limit(device, ACL_RT_DEV_RES_VECTOR_CORE, 0);
}
