"""Asks for the simulated GPU in the environment of a program that is about to start."""

from __future__ import annotations

import json
import os
import time
from collections.abc import MutableMapping

from optap.collectors.simulator.cuda.settings import NPU_SETTINGS_VARIABLE, SETTINGS_VARIABLE, Settings
from optap.hardware.catalog import DeviceModel
from optap.plugins import Options


def ask_for_gpu(environment: MutableMapping[str, str], device: DeviceModel, options: Options, folder: str) -> None:
    """`folder` is removed when the run ends."""
    devices = len([name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]) or 1
    if options.ranks:
        devices = min(options.ranks, device.devices_per_host)
        job = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": options.ranks, "LOCAL_WORLD_SIZE": devices}
        job_address = {"MASTER_ADDR": "localhost", "MASTER_PORT": 29500}  # programs read these; nothing connects
        environment.update({name: str(value) for name, value in {**job, **job_address}.items()})
    settings = Settings(
        *(device.name, device.vendor, device.target, device.cores, device.memory_gib, device.cache_mib),
        memory_gb_per_s=device.memory_gb_per_s,
        devices=devices,
        computes=not options.no_compute,
        ranks=options.ranks,
        started_ns=time.time_ns(),
        scratch=folder if options.no_compute or options.ranks else None,
    )
    if device.vendor != "huawei":
        environment[SETTINGS_VARIABLE] = json.dumps(settings)
    elif settings.scratch:  # otherwise the simulated runtime is all that torch_npu needs
        environment[NPU_SETTINGS_VARIABLE] = json.dumps(settings)
