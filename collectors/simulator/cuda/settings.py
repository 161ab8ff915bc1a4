"""What `optap run` tells each process of the program about the device to simulate."""

from __future__ import annotations

from typing import NamedTuple

SETTINGS_VARIABLE = "OPTAP_SIMULATED_GPU"  # hijack/pytorch/watcher.py spells it too
NPU_SETTINGS_VARIABLE = "OPTAP_SIMULATED_NPU"  # and this


class Settings(NamedTuple):
    name: str
    vendor: str
    target: str
    cores: int
    memory_gib: int
    cache_mib: int
    memory_gb_per_s: float
    devices: int  # that the program is told of, unless its launcher starts more ranks on this host
    computes: bool
    ranks: int | None  # that this one process stands for
    started_ns: int
    scratch: str | None  # for the files that a run with made-up values must not write in place

    @property
    def capability(self) -> tuple[int, int]:
        """ROCm reports gfx942 as 9.4."""
        major, _, minor = self.target.partition(".")
        if self.target.startswith("gfx"):
            major, minor = self.target[3:-2], self.target[-2]
        return (int(major), int(minor)) if major.isdigit() and minor.isdigit() else (8, 0)
