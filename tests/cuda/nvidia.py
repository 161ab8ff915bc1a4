"""NVIDIA's real headers, and the stand-ins for its libraries."""

import textwrap
from importlib.metadata import distribution
from pathlib import Path

from support import compile_native, python_script

HERE = Path(__file__).parent
HEADERS = ["-isystem", distribution("nvidia-cuda-cupti").locate_file("nvidia/cu13/include")]
SHARED = ["-std=gnu2x", "-shared", "-fPIC", *HEADERS]
RELEASES = {"11.8": (18, "libcupti.so.11.8"), "12.8": (26, "libcupti.so.12"), "13.3": (130301, "libcupti.so.13")}

_PRELUDE = """
import contextlib, ctypes, os, sys, time
driver, kernels = ctypes.CDLL("libcuda.so.1"), {}
def call(name, kernel=None):
    return driver.cuda_call(name.encode(), kernel and kernels.setdefault(kernel, kernel.encode()))
def launch(*names):
    for name in names:
        call("cudaLaunchKernel", name)
@contextlib.contextmanager
def capture():
    call("cudaStreamBeginCapture")
    yield
    call("cudaStreamEndCapture"); call("cudaGraphInstantiateWithFlags")
"""


def build_stand_in(folder, release="13.3"):
    """Returns the variables that make a program use it."""
    compile_native(folder / "libcuda.so.1", *SHARED, HERE / "stand_in_driver.c")
    version, soname = RELEASES[release]
    flags = [f"-DVERSION={version}", f"-Wl,-soname,{soname},-Bsymbolic", f"-L{folder}", "-l:libcuda.so.1"]
    compile_native(folder / soname, *SHARED, HERE / "stand_in_cupti.c", *flags)
    return {"LD_LIBRARY_PATH": folder}


def program(folder, source):
    return python_script(folder, _PRELUDE + textwrap.dedent(source))
