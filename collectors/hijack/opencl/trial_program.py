"""Launches one kernel on the first OpenCL device, for `optap doctor`. See diagnosis.py for what it prints."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p

_MAX_PLATFORMS = 64
_DEVICE_TYPE_ALL = c_uint64(0xFFFFFFFF)
_DEVICE_NAME = 0x102B


class _OpenClError(Exception):
    pass


def main() -> str:
    try:
        opencl = ctypes.CDLL("libOpenCL.so.1")
    except OSError:
        return "absent libOpenCL.so.1 was not found; a program that brings its own loader is tapped all the same"
    if not (device := _first_device(opencl)):
        return "absent the OpenCL loader finds no device: install your vendor's driver, or PoCL"
    name = ctypes.create_string_buffer(1024)
    try:
        _call(opencl, "clGetDeviceInfo", device, _DEVICE_NAME, c_size_t(len(name)), name, None)
        _launch(opencl, device)
    except _OpenClError as error:
        return f"failed {error}; check the driver with clinfo"
    return f"ran a launch on {name.value.decode('ascii', 'ignore')}"


def _first_device(opencl: ctypes.CDLL) -> c_void_p:
    platforms, count, device = (c_void_p * _MAX_PLATFORMS)(), c_uint32(), c_void_p()
    opencl.clGetPlatformIDs(len(platforms), platforms, byref(count))
    for platform in platforms[: count.value]:
        if opencl.clGetDeviceIDs(c_void_p(platform), _DEVICE_TYPE_ALL, 1, byref(device), None) == 0:
            return device
    return c_void_p()


def _launch(opencl: ctypes.CDLL, device: c_void_p) -> None:
    context = _create(opencl, "clCreateContext", None, 1, byref(device), None, None)
    queue = _create(opencl, "clCreateCommandQueue", context, device, c_uint64(0))
    source = c_char_p(b"kernel void trial(void) {}")
    program = _create(opencl, "clCreateProgramWithSource", context, 1, byref(source), None)
    _call(opencl, "clBuildProgram", program, 0, None, None, None, None)
    kernel = _create(opencl, "clCreateKernel", program, b"trial")
    _call(opencl, "clEnqueueNDRangeKernel", queue, kernel, 1, None, byref(c_size_t(1)), None, 0, None, None)
    _call(opencl, "clFinish", queue)


def _call(opencl: ctypes.CDLL, name: str, *arguments: object) -> None:
    _check(name, opencl[name](*arguments))


def _create(opencl: ctypes.CDLL, name: str, *arguments: object) -> c_void_p:
    function, status = opencl[name], c_int32()
    function.restype = c_void_p
    created = c_void_p(function(*arguments, byref(status)))
    _check(name, status.value)
    return created


def _check(name: str, status: int) -> None:
    if status:
        raise _OpenClError(f"{name} failed with status {status}")


if __name__ == "__main__":
    print(main())
