"""Fills a buffer through AscendCL, for `optap doctor`: a kernel would need a binary built for the chip.

See diagnosis.py for what it prints.
"""

import ctypes
from pathlib import Path


def main() -> str:
    try:
        acl = ctypes.CDLL("libascendcl.so")
    except OSError as error:
        if str(error).startswith("libascendcl.so: cannot open"):
            return "absent no libascendcl.so: source CANN's set_env.sh, or use `optap run --simulate`"
        return f"failed {error}"
    memory, size = ctypes.c_void_p(), ctypes.c_size_t(1024)
    steps: dict[str, tuple[object, ...]] = {
        "aclInit": (None,),
        "aclrtSetDevice": (0,),
        "aclrtMalloc": (ctypes.byref(memory), size, 0),
        "aclrtMemsetAsync": (memory, size, 0, size, None),
        "aclrtSynchronizeStream": (None,),
        "aclrtFree": (memory,),
        "aclrtResetDevice": (0,),
    }
    for function, arguments in steps.items():
        if status := acl[function](*arguments):
            return f"failed CANN is there, but {function} gave error {status}: check `npu-smi info`"
    acl.aclrtGetSocName.restype = ctypes.c_char_p
    name = (acl.aclrtGetSocName() or b"an unnamed chip").decode(errors="replace")
    if hasattr(acl, "optapSimLastTask"):
        return f"idle {name} (simulated)"
    timer = "msPTI was found" if b"libmspti" in Path("/proc/self/maps").read_bytes() else "no msPTI, so timed by events"
    return f"idle {name}; {timer}"


if __name__ == "__main__":
    print(main())
