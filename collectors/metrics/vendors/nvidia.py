"""NVIDIA's GPUs, through NVML."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import pynvml as nvml

from optap.transport.health import GpuReading

_REASONS = {  # nvmlClocksEventReasons. Older bindings lack names for the last two
    0x001: "idle",
    0x002: "clock_setting",
    0x004: "power_cap",
    0x008: "hardware_slowdown",
    0x010: "sync_boost",
    0x060: "thermal",  # by the driver or by the hardware
    0x080: "power_brake",
    0x100: "display",
    0x200: "board_limit",
    0x400: "reliability",
}


def open_gpu(uuid: str) -> Callable[[], GpuReading] | None:
    """NVML numbers GPUs in its own order and ignores CUDA_VISIBLE_DEVICES, so only the UUID will do."""
    try:
        nvml.nvmlInit()
    except (nvml.NVMLError_LibraryNotFound, nvml.NVMLError_DriverNotLoaded):
        return None
    try:
        device = card = nvml.nvmlDeviceGetHandleByUUID(uuid)
    except (nvml.NVMLError_NotFound, nvml.NVMLError_InvalidArgument):  # CUDA's UUID does not say that it is MIG's
        device = nvml.nvmlDeviceGetHandleByUUID(uuid.replace("GPU-", "MIG-"))
        card = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device)
    return partial(_read, device, card, _ask(nvml.nvmlDeviceGetMaxClockInfo, card, nvml.NVML_CLOCK_SM))


def _read(device: Any, card: Any, max_clock_mhz: int | None) -> GpuReading:
    """A MIG instance has memory of its own, and shares its card's power and clocks."""
    rates = _ask(nvml.nvmlDeviceGetUtilizationRates, device)
    memory = _ask(nvml.nvmlDeviceGetMemoryInfo, device, nvml.nvmlMemory_v2)  # without what the driver reserves
    # Old drivers have only the second of each pair, and NVIDIA has deprecated it.
    if (celsius := _ask(nvml.nvmlDeviceGetTemperatureV, card, nvml.NVML_TEMPERATURE_GPU)) is None:
        celsius = _ask(nvml.nvmlDeviceGetTemperature, card, nvml.NVML_TEMPERATURE_GPU)
    if (bits := _ask(nvml.nvmlDeviceGetCurrentClocksEventReasons, card)) is None:
        bits = _ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, card)
    return GpuReading(
        utilization_percent=None if rates is None else rates.gpu,
        used_bytes=None if memory is None else memory.used,
        power_watts=_watts(_ask(nvml.nvmlDeviceGetPowerUsage, card)),
        power_limit_watts=_watts(_ask(nvml.nvmlDeviceGetEnforcedPowerLimit, card)),
        clock_mhz=_ask(nvml.nvmlDeviceGetClockInfo, card, nvml.NVML_CLOCK_SM),
        max_clock_mhz=max_clock_mhz,
        memory_clock_mhz=_ask(nvml.nvmlDeviceGetClockInfo, card, nvml.NVML_CLOCK_MEM),
        temperature_celsius=celsius,
        throttle_reasons=None if bits is None else ",".join(name for mask, name in _REASONS.items() if bits & mask),
    )


def _ask(function: Callable[..., Any], *arguments: Any) -> Any:
    """None where the card or the driver lacks it, or the user may not ask."""
    try:
        return function(*arguments)
    except nvml.NVMLError_GpuIsLost:
        raise
    except nvml.NVMLError:
        return None


def _watts(milliwatts: int | None) -> int | None:
    return None if milliwatts is None else round(milliwatts / 1000)
