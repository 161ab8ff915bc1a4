"""What a trace says beside its events, and the devices that follow from it."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from optap.collectors.importers.parsing.trace_events import MAX_TIME_NS
from optap.errors import OptapError
from optap.hardware.identity import Identity, resolve
from optap.transport.status import Count

T = TypeVar("T")

CPU = Identity("cpu", "unknown", "unknown", "cpu", "unknown")
_RUNTIMES = {"nvidia": "cuda", "amd": "hip"}
_VENDOR_SIGNS = {
    "amd": r"^(hip|roctracer|rocprofiler)|AMD|Radeon|Instinct",
    "nvidia": r"^(cuda|cupti|cu[A-Z])|NVIDIA|Tesla|GeForce|Quadro",
    "intel": r"^(ze|ur|pi)[A-Z]|Intel",
}
# Kineto gives a major and a minor version but not the stepping, which tells these chips apart.
_AMD_TARGETS = {
    r"MI2\d\d": "gfx90a",
    r"MI100\b": "gfx908",
    r"MI[56]0\b|Radeon VII": "gfx906",
    r"MI25\b": "gfx900",
    r"(RX 7900|W7[89]00)": "gfx1100",
    r"RX 9070|R9700": "gfx1201",
}
_AMD_VERSIONS = {(9, 4): "gfx942", (9, 5): "gfx950"}


class Properties(msgspec.Struct, rename="camel"):
    id: int | None = None
    name: str | None = None
    total_global_mem: Count | None = None
    compute_major: int | None = None
    compute_minor: int | None = None
    num_sms: Count | None = None
    gcn_arch_name: str | None = None


class Distributed(msgspec.Struct):
    rank: Annotated[int, msgspec.Meta(ge=-1, lt=2**31)] | None = None
    world_size: int | None = None


def member(path: Path, metadata: Mapping[str, msgspec.Raw], key: str, type: Any, default: T) -> T:
    try:
        value = msgspec.json.decode(metadata.get(key, b"null"), type=type | None, strict=False)
    except msgspec.DecodeError as error:
        raise OptapError(f'{path}: "{key}" is wrong: {str(error).lower()}') from None
    return default if value is None else value


def base_ns(path: Path, metadata: Mapping[str, msgspec.Raw]) -> int:
    """A decimal, since a tool that rewrites the trace may spell it as a float."""
    base = member(path, metadata, "baseTimeNanoseconds", Decimal, Decimal(0))
    if not (base.is_finite() and base.copy_abs() <= MAX_TIME_NS):
        raise OptapError(f'{path}: "baseTimeNanoseconds" is out of range')
    return int(base)


class Header:
    def __init__(self, path: Path, metadata: Mapping[str, msgspec.Raw], call_names: Collection[str]) -> None:
        distributed = member(path, metadata, "distributedInfo", Distributed, Distributed())
        self.rank = None if distributed.rank == -1 else distributed.rank
        self.world_size = distributed.world_size
        self.base_ns = base_ns(path, metadata)
        self.host = str(member(path, metadata, "host_name", str | int, ""))
        self._properties: list[Properties] = member(path, metadata, "deviceProperties", list[Properties], [])
        signs = [*metadata, *call_names, *(properties.name or "" for properties in self._properties)]
        self._vendor = next(
            (vendor for vendor, sign in _VENDOR_SIGNS.items() if any(re.search(sign, text) for text in signs)),
            "unknown",
        )

    def ordinals(self, task_devices: set[int], memory_devices: set[int]) -> dict[int, int]:
        """ROCm numbers a task's device among all the machine's agents, CPUs included, and not as the program does."""
        known = memory_devices or {entry.id for entry in self._properties if entry.id is not None}
        if self._vendor == "amd" and len(known) == len(task_devices):
            return dict(zip(sorted(task_devices), sorted(known), strict=True))
        return {device: device for device in task_devices}

    def accelerator(self, ordinal: int) -> tuple[Identity, dict[str, Any]]:
        alike = len({(entry.name, entry.num_sms) for entry in self._properties}) == 1
        found = next(
            (entry for entry in self._properties if entry.id == ordinal), self._properties[0] if alike else Properties()
        )
        target = self._target(found)
        identity = resolve(found.name or target or "unknown", vendor=self._vendor, target=target)
        runtime = _RUNTIMES.get(self._vendor, "other")
        return identity, {"runtime": runtime, "cores": found.num_sms, "memory_bytes": found.total_global_mem}

    def _target(self, found: Properties) -> str | None:
        major, minor = found.compute_major, found.compute_minor
        if self._vendor == "amd":
            by_name = (target for pattern, target in _AMD_TARGETS.items() if re.search(pattern, found.name or ""))
            return found.gcn_arch_name or next(by_name, None) or _AMD_VERSIONS.get((major or 0, minor or 0))
        return f"{major}.{minor or 0}" if self._vendor == "nvidia" and major else None
