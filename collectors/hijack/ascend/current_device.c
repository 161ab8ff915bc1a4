/* The device that a thread works on, and its summary. */
#include "probe.h"

__thread bool has_selected;

/* An id that no machine has goes down as it is, for the runtime to refuse. */
int32_t id_for_runtime(int32_t device) {
    return device >= 0 && device < MAX_DEVICES && runtime_is_simulated() ? 0 : device;
}

optap_device publish_device(int32_t ordinal) {
    optap_device device = OPTAP_DEVICE(OPTAP_RUNTIME_ASCEND, ordinal);
    if (optap_device_declared(device) || !optap_attached()) return device;
    struct soc soc = read_soc();
    const char *name = *soc.name ? soc.name : "unknown";
    optap_declare_device(&(struct optap_device_info){
        .device = device,
        .vendor = "huawei",
        .name = name,
        .target = name,
        .cores = (int32_t)read_attribute(id_for_runtime(ordinal), ATTRIBUTE_AI_CORES),
        .memory_bytes = read_attribute(id_for_runtime(ordinal), ATTRIBUTE_MEMORY_BYTES),
        .simulated = runtime_is_simulated(),
    });
    return device;
}

/* A thread may have a device that no hook saw it select: a default one, or one from before the hooks came. */
optap_device this_device(void) {
    int32_t ordinal = optap_current_device();
    if (!has_selected && read_device(&ordinal) != 0) ordinal = optap_current_device();
    return publish_device(ordinal);
}
