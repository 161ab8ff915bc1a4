/* A stand-in for as much of libascendcl.so as `optap doctor` uses. With -DWITH_OPERATORS it is libopapi.so. */
#include <runtime/rt.h>
#include <stdlib.h>

#include "stand_in.h"

#ifdef WITH_OPERATORS
void *aclCreateTensor(const int64_t *shape, uint64_t rank, int dtype, const int64_t *strides, int64_t offset,
                      int format, const int64_t *storage, uint64_t storage_rank, void *data) {
    return rank == 1 && storage_rank == 1 && shape[0] == storage[0] && strides[0] == 1 && format == 2 ? data : NULL;
}

int aclnnAbsGetWorkspaceSize(void *from, void *to, uint64_t *bytes, void **executor) {
    return *bytes = 64, *executor = to, from && to ? 0 : 161001;
}

int aclnnAbs(void *workspace, uint64_t bytes, void *executor, void *stream) {
    return workspace && bytes == 64 && executor ? rtKernelLaunch("Abs", 1, NULL, 0, NULL, stream) : 161001;
}
#else
int aclInit(const char *settings) { return MsprofInit(0xFF, NULL, 0); }
const char *aclrtGetSocName(void) { return getenv("STAND_IN_SOC") ?: "Ascend910B1"; }
int aclrtCreateStream(void **stream) { return rtStreamCreate(stream, 0); }
int aclrtMalloc(void **memory, size_t bytes, int policy) { return rtMalloc(memory, bytes, 0, 0); }
int aclrtMemset(void *memory, size_t room, int value, size_t bytes) { return 0; }
int aclrtSynchronizeStream(void *stream) { return rtStreamSynchronize(stream); }
int aclrtResetDevice(int32_t device) { return rtDeviceReset(device); }
#endif
