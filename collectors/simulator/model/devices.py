"""The devices frame's rows for simulated devices."""

from __future__ import annotations

from typing import Any

from optap.hardware.catalog import DeviceModel
from optap.records import DEVICES, Batch


def device_batch(model: DeviceModel, rows: int, **columns: Any) -> Batch:
    facts = {"simulated": True, "runtime": "simulator", "cores": model.cores, "memory_bytes": model.memory_gib << 30}
    return DEVICES.batch(rows, **model.identity.columns, **facts, **columns)
