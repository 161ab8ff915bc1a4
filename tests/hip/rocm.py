"""Stand-in ROCm installations, and programs that run on them."""

import shutil
import textwrap
from pathlib import Path

from support import ROOT, compile_native, python_script

HERE = Path(__file__).parent
SCALE = "void scale<float>(float*, int)"
UNKNOWN_HIP = {"HIP_VERSION": "71300000"}  # one whose tracer callback optap leaves alone
_FLAGS = ["-shared", "-fPIC", f"-I{ROOT}/collectors/hijack/hip", "-Wno-unused-parameter", "-Wno-attribute-alias"]


class Rocm:
    def __init__(self, folder):
        self.folder = folder
        self.env = {"HIP_LIBRARY": folder / "libamdhip64.so", "PYTHONPATH": HERE, "PYTHONDONTWRITEBYTECODE": 1}

    def program(self, folder, source):
        return python_script(folder, "from client import *\nfrom ctypes import *\n" + textwrap.dedent(source))


def build_hip(folder, *flags):
    sources = [HERE / "stand_in_hip.c", HERE / "stand_in_activity.c"]
    compile_native(folder / "libamdhip64.so", *sources, *_FLAGS, "-Wl,--no-as-needed", *flags, "-lstdc++")


def build_installations(folder):
    """ROCm 5; a later one as a PyTorch wheel has it, with no SDK; and a whole one."""
    old, wheel, whole = (folder / name for name in ("old", "wheel", "whole"))
    old.mkdir()
    wheel.mkdir()
    build_hip(old, "-DROCM_5")
    compile_native(wheel / "librocprofiler-register.so", HERE / "stand_in_register.c", *_FLAGS)
    build_hip(wheel, f"-L{wheel}", "-lrocprofiler-register", "-Wl,-rpath,$ORIGIN")
    compile_native(wheel / "libhiprtc.so", HERE / "stand_in_hiprtc.c", *_FLAGS)
    compile_native(wheel / "libroctracer64.so", HERE / "stand_in_roctracer.c", *_FLAGS, "-ldl")
    shutil.copytree(wheel, whole)
    compile_native(whole / "librocprofiler-sdk.so.1", HERE / "stand_in_sdk.c", *_FLAGS)
    return {path.name: Rocm(path) for path in (old, wheel, whole)}
