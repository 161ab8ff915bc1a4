"""The stand-in for NVML, which the real nvidia-ml-py loads."""

from importlib.metadata import distribution
from pathlib import Path

from support import compile_native

HEADERS = ["-isystem", distribution("nvidia-nvml-dev").locate_file("nvidia/cu13/include")]


def build_nvml(folder, *flags):
    source = Path(__file__).with_name("stand_in_nvml.c")
    options = ["-std=gnu2x", "-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1", *HEADERS, *flags]
    return compile_native(folder / "libnvidia-ml.so.1", source, *options)
