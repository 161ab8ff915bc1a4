"""Launches one empty kernel through the CUDA driver, for `optap doctor`. See diagnosis.py for what it prints."""

import ctypes

_PTX = b".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry optap_trial() { ret; }"


def main() -> str:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "absent no NVIDIA driver (libcuda.so.1)"
    context, module, kernel = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    name = ctypes.create_string_buffer(256)
    steps: list[tuple[str, tuple[object, ...]]] = [
        ("cuInit", (0,)),
        ("cuDeviceGetName", (name, len(name), 0)),
        ("cuDevicePrimaryCtxRetain", (ctypes.byref(context), 0)),
        ("cuCtxSetCurrent", (context,)),
        ("cuModuleLoadData", (ctypes.byref(module), _PTX)),
        ("cuModuleGetFunction", (ctypes.byref(kernel), module, b"optap_trial")),
        ("cuLaunchKernel", (kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)),
        ("cuCtxSynchronize", ()),
    ]
    for function, arguments in steps:
        if status := driver[function](*arguments):
            return f"failed the driver is there, but {function} gave error {status}: check nvidia-smi"
    return f"ran {name.value.decode(errors='replace')}, through CUPTI"


if __name__ == "__main__":
    print(main())
