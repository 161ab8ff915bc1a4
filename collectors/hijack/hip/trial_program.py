"""Uses the HIP library that it is given, for `optap doctor`. See diagnosis.py for what it prints."""

from __future__ import annotations

import ctypes
import sys
from pathlib import Path


def main(library: str) -> str:
    try:
        hip = ctypes.CDLL(library)
    except OSError as error:
        return f"failed {error}"
    count = ctypes.c_int()
    devices = count.value if hip.hipGetDeviceCount(ctypes.byref(count)) == 0 else 0
    hip.hipDeviceSynchronize()
    if not devices:
        return f"ran {library}: no device; check that /dev/kfd exists and that you may open it"
    if b"/librocprofiler-sdk.so" in Path("/proc/self/maps").read_bytes():
        times = "rocprofiler-sdk for device times"
    else:
        times = "enqueue times only; for device times install rocprofiler-sdk (ROCm 6.2 on)"
    return f"ran {library}: {devices} device(s), with {times}"


if __name__ == "__main__":
    print(main(sys.argv[1]))
