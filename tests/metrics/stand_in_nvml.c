/* Stands in for libnvidia-ml.so.1, built on NVIDIA's nvml.h and answering as that says.
 *
 * It has the two GPUs of cuda/stand_in_driver.c after one that CUDA does not show, so that no index matches.
 * The words in the file $NVML_STATE say what is the matter with them. */
#include <nvml.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static struct nvmlDevice_st {
    const char *uuid;
    unsigned utilization;
} devices[] = {{"GPU-cccccccc-cccc-cccc-cccc-cccccccccccc", 11}, {"GPU-abababab-abab-abab-abab-abababababab", 97},
               {"GPU-aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa", 55}, {"MIG-dddddddd-dddd-dddd-dddd-dddddddddddd", 0}};
#define INSTANCE (&devices[3])
static bool initialized;

static bool is(const char *word) {
    char state[256] = "";
    FILE *file = fopen(getenv("NVML_STATE"), "r");
    if (file && !fgets(state, sizeof state, file)) *state = 0;
    if (file) fclose(file);
    return strstr(state, word);
}

static nvmlReturn_t check(nvmlDevice_t device, bool of_instance_too) {
    while (is("hung")) usleep(20000);
    if (!initialized) return NVML_ERROR_UNINITIALIZED;
    if (!device || (device == INSTANCE && !of_instance_too)) return NVML_ERROR_INVALID_ARGUMENT;
    return is("lost") ? NVML_ERROR_GPU_IS_LOST : NVML_SUCCESS;
}

#define ANSWER(supported, assignment) (check(device, false) ?: (supported) ? (assignment, NVML_SUCCESS) : NVML_ERROR_NOT_SUPPORTED)

nvmlReturn_t nvmlInitWithFlags(unsigned) {
    if (is("no driver")) return NVML_ERROR_DRIVER_NOT_LOADED;
    return initialized = true, NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device) {
    for (*device = devices; *device <= INSTANCE; ++*device)
        if (!strcmp(uuid, (*device)->uuid)) return initialized ? NVML_SUCCESS : NVML_ERROR_UNINITIALIZED;
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvmlDevice_t instance, nvmlDevice_t *device) {
    return instance == INSTANCE ? (*device = devices, NVML_SUCCESS) : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *rates) {
    return ANSWER(true, (*rates = (nvmlUtilization_t){.gpu = is("idle") ? 0 : device->utilization, .memory = 3}));
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    if (memory->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    if (is("plain card")) return NVML_ERROR_NOT_SUPPORTED;
    memory->total = 80ull << 30, memory->reserved = 1 << 29, memory->used = (device == INSTANCE ? 5ull : 40ull) << 30;
    return check(device, true);
}

nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t device, unsigned *milliwatts) {
    return ANSWER(!is("plain card"), *milliwatts = is("idle") ? 70000 : 612600);
}

nvmlReturn_t nvmlDeviceGetEnforcedPowerLimit(nvmlDevice_t device, unsigned *milliwatts) {
    return ANSWER(!is("plain card"), *milliwatts = 700000);
}

nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned *mhz) {
    return ANSWER(true, *mhz = type == NVML_CLOCK_MEM ? 2619 : is("idle") ? 345 : is("hot") ? 1188 : 1980);
}

nvmlReturn_t nvmlDeviceGetMaxClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned *mhz) {
    return ANSWER(true, *mhz = type == NVML_CLOCK_MEM ? 2619 : 1980);
}

static unsigned long long reasons(void) {
    if (is("every reason")) return nvmlClocksEventReasonAll;
    if (is("hot")) return nvmlClocksThrottleReasonHwSlowdown | nvmlClocksThrottleReasonHwThermalSlowdown;
    return is("idle") ? nvmlClocksEventReasonGpuIdle : nvmlClocksEventReasonNone;
}

#ifdef OLD_DRIVER
nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t sensor, unsigned *celsius) {
    return ANSWER(sensor == NVML_TEMPERATURE_GPU, *celsius = is("hot") ? 91 : 60);
}

nvmlReturn_t nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t device, unsigned long long *bits) {
    return ANSWER(true, *bits = reasons());
}
#else
nvmlReturn_t nvmlDeviceGetTemperatureV(nvmlDevice_t device, nvmlTemperature_t *asked) {
    if (asked->version != nvmlTemperature_v1) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    return ANSWER(asked->sensorType == NVML_TEMPERATURE_GPU, asked->temperature = is("hot") ? 91 : 60);
}

nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t device, unsigned long long *bits) {
    return ANSWER(!is("plain card"), *bits = reasons());
}
#endif
