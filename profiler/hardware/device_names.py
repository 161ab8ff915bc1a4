"""What people call a device: its kind and the program's own number for it, and not the session's `device`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

Device = Mapping[Any, Any]  # a row of the devices frame

_BY_RUNTIME = {"cuda": "GPU", "hip": "GPU", "ascend": "NPU", "opencl": "OpenCL"}
_BY_VENDOR = {"nvidia": "GPU", "amd": "GPU", "intel": "GPU", "huawei": "NPU"}


def device_name(device: Device) -> str:
    """Such as "GPU 0" or "CPU"."""
    if device["runtime"] == "host":
        return "CPU"
    return f"{_BY_RUNTIME.get(device['runtime']) or _BY_VENDOR.get(device['vendor'], 'device')} {device['ordinal']}"


def device_names(devices: Iterable[Device], *, with_rank: bool = True) -> dict[int, str]:
    """By `device`, with the rank if there are several, and whatever else it takes to tell two of one rank apart."""
    rows = {row["device"]: row for row in devices}
    has_ranks = with_rank and len({row["rank_id"] for row in rows.values()}) > 1
    marks = {device: [f"rank {row['rank_id']}"] * has_ranks for device, row in rows.items()}
    keys: dict[int, tuple[Any, ...]] = {device: (device_name(row), row["rank_id"]) for device, row in rows.items()}
    for column, words in (("runtime", "{}"), ("host", "{}"), ("pid", "pid {}"), ("device", "id {}")):
        variants = Counter(key for key, _ in {(keys[device], row[column]) for device, row in rows.items()})
        for device, row in rows.items():
            marks[device] += [words.format(row[column])] * (variants[keys[device]] > 1)
            keys[device] += (row[column],)
    return {device: keys[device][0] + (f" ({', '.join(own)})" if own else "") for device, own in marks.items()}


def product_name(device: Device) -> str:
    return f"{device['vendor']} device" if device["name"] in ("", "unknown") else str(device["name"])
