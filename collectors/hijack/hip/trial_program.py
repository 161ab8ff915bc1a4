"""Launches one kernel through the HIP library that it is given, for `optap doctor`.

See diagnosis.py for what it prints.
"""

from __future__ import annotations

import ctypes
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

_SOURCE = b'extern "C" __global__ void optap_trial() {}'


class _HipError(Exception):
    pass


def main(library: str) -> str:
    try:
        hip = ctypes.CDLL(library)
    except OSError as error:
        return f"failed {error}"
    count = c_int()
    devices = count.value if hip.hipGetDeviceCount(byref(count)) == 0 else 0
    hip.hipDeviceSynchronize()  # a hooked call, whatever follows
    if not devices:
        return f"idle {library} finds no device; check that /dev/kfd exists and that you may open it"
    try:
        code = compile_kernel(find_compiler(hip))
    except (OSError, _HipError) as error:
        return f"idle it could not be compiled for {library}: {error}"
    module, kernel = c_void_p(), c_void_p()
    try:
        _call(hip, "hipModuleLoadData", byref(module), code)
        _call(hip, "hipModuleGetFunction", byref(kernel), module, b"optap_trial")
        _call(hip, "hipModuleLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)
        _call(hip, "hipDeviceSynchronize")
    except _HipError as error:
        return f"failed {library} is there, but {error}: check rocminfo"
    return f"ran {library}, with {devices} device(s)"


def find_compiler(hip: ctypes.CDLL) -> ctypes.CDLL:
    """hiprtc is part of HIP's own library before ROCm 7. Otherwise only the one beside it is of the same ROCm."""
    if hasattr(hip, "hiprtcCreateProgram"):
        return hip
    mapped = (line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text(errors="replace").splitlines())
    folder = Path(next((path for path in mapped if "/libamdhip64" in path), hip._name)).parent
    for path in sorted(folder.glob("libhiprtc.so*")):
        return ctypes.CDLL(str(path))
    raise OSError(f"no libhiprtc in {folder}")


def compile_kernel(hiprtc: ctypes.CDLL, *options: bytes) -> bytes:
    """For the current device, unless an option names a target."""
    program, size = c_void_p(), c_size_t()
    _call(hiprtc, "hiprtcCreateProgram", byref(program), _SOURCE, b"trial.hip", 0, None, None)
    _call(hiprtc, "hiprtcCompileProgram", program, len(options), (c_char_p * len(options))(*options))
    _call(hiprtc, "hiprtcGetCodeSize", program, byref(size))
    code = ctypes.create_string_buffer(size.value)
    _call(hiprtc, "hiprtcGetCode", program, code)
    return code.raw


def _call(library: ctypes.CDLL, name: str, *arguments: object) -> None:
    if status := library[name](*arguments):
        raise _HipError(f"{name} gave error {status}")


if __name__ == "__main__":
    print(main(sys.argv[1]))
