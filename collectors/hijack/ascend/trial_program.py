"""Launches a kernel that needs no device compiler, for `optap doctor`: one of CANN's operators, or a DSA task.

See diagnosis.py for what it prints.
"""

import ctypes
import struct
from ctypes import byref, c_int64, c_uint64, c_void_p

_FLOAT32, _FORMAT_ND, _UNIFORM = 0, 2, 1
_NUMBERS = 256


class _AclError(Exception):
    pass


def call(library: ctypes.CDLL, function: str, *arguments: object) -> None:
    if status := library[function](*arguments):
        raise _AclError(f"{function} gave error {status}")


def allocate(acl: ctypes.CDLL, size: int) -> c_void_p:
    memory = c_void_p()
    call(acl, "aclrtMalloc", byref(memory), c_uint64(size), 0)
    call(acl, "aclrtMemset", memory, c_uint64(size), 0, c_uint64(size))
    return memory


def launch_operator(acl: ctypes.CDLL, stream: c_void_p) -> None:
    operators = ctypes.CDLL("libopapi.so")
    operators.aclCreateTensor.restype = c_void_p
    shape, strides, rank = byref(c_int64(_NUMBERS)), byref(c_int64(1)), c_uint64(1)
    layout = (shape, rank, _FLOAT32, strides, c_int64(0), _FORMAT_ND, shape, rank)
    tensors = [c_void_p(operators.aclCreateTensor(*layout, allocate(acl, 4 * _NUMBERS))) for _ in range(2)]
    size, executor = c_uint64(), c_void_p()
    call(operators, "aclnnAbsGetWorkspaceSize", *tensors, byref(size), byref(executor))
    call(operators, "aclnnAbs", allocate(acl, size.value) if size.value else None, size, executor, stream)


def launch_random_task(acl: ctypes.CDLL, stream: c_void_p) -> None:
    def operand(code: str, value: float) -> bytes:
        return struct.pack("<x8sB6x", struct.pack(code, value), struct.calcsize(code))

    output, counter = allocate(acl, 4 * _NUMBERS).value, allocate(acl, 16).value
    limits, seed, count = operand("<f", 0) + operand("<f", 1), operand("<Q", 0), operand("<Q", _NUMBERS)
    task = struct.pack("<II32s3Q16s16s8x", _FLOAT32, _UNIFORM, limits, 0, output, counter, seed, count)
    call(acl, "aclrtRandomNumAsync", ctypes.create_string_buffer(task), stream, None)


def launch_something(acl: ctypes.CDLL, stream: c_void_p) -> str:
    acl.aclrtGetSocName.restype = ctypes.c_char_p
    name = (acl.aclrtGetSocName() or b"an unnamed chip").decode(errors="replace")
    name += " (simulated)" if hasattr(acl, "optapSimLastTask") else ""
    reasons: list[str] = []
    for launch, what in ((launch_operator, "aclnnAbs"), (launch_random_task, "a DSA task, which msPTI never times")):
        try:
            launch(acl, stream)
        except (OSError, AttributeError, _AclError) as error:
            reasons.append(str(error))
        else:
            return f"ran {name}, tried with {what}"
    return f"idle {name} has neither CANN's operators nor a DSA to try ({'; '.join(reasons)})"


def main() -> str:
    try:
        acl = ctypes.CDLL("libascendcl.so")
    except OSError as error:
        if str(error).startswith("libascendcl.so: cannot open"):
            return "absent no libascendcl.so: source CANN's set_env.sh, or use `optap run --simulate`"
        return f"failed {error}"
    stream = c_void_p()
    try:
        call(acl, "aclInit", None)
        call(acl, "aclrtSetDevice", 0)
        call(acl, "aclrtCreateStream", byref(stream))
        verdict = launch_something(acl, stream)
        call(acl, "aclrtSynchronizeStream", stream)
        call(acl, "aclrtResetDevice", 0)
    except _AclError as error:
        return f"failed CANN is there, but {error}: check `npu-smi info`"
    return verdict


if __name__ == "__main__":
    print(main())
