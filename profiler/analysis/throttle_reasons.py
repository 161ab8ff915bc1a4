"""When a GPU counts as throttled. Every view goes by this."""

from __future__ import annotations

from optap.transport.health import GpuReading

# The reasons that slow a GPU down, in words. A driver gives others too, which hold in normal running.
REASONS = {
    "thermal": "heat",
    "power_cap": "its power limit",
    "power_brake": "the power supply's brake",
    "hardware_slowdown": "a hardware slowdown",
    "board_limit": "a limit of its board",
    "sync_boost": "another GPU of its sync boost group",
    "clock_setting": "a clock setting",
}
LEAST_FALL = 0.05  # a healthy card under load touches its power limit all the time

_IDLE_PERCENT = 10


def is_idle(gpu: GpuReading) -> bool:
    is_unused = gpu.utilization_percent is not None and gpu.utilization_percent < _IDLE_PERCENT
    return is_unused or "idle" in (gpu.throttle_reasons or "").split(",")


def throttled_by(gpu: GpuReading) -> list[str] | None:
    """None if the driver does not say."""
    if gpu.throttle_reasons is None:
        return None
    if is_idle(gpu) or (gpu.clock_mhz and gpu.max_clock_mhz and gpu.clock_mhz > (1 - LEAST_FALL) * gpu.max_clock_mhz):
        return []
    given = set(gpu.throttle_reasons.split(","))
    if gpu.power_watts is not None and 2 * gpu.power_watts < (gpu.power_limit_watts or 0):
        given.discard("power_cap")  # far below the limit, it is saving power for want of work
    if given & {"thermal", "power_brake"}:
        given.discard("hardware_slowdown")  # which those two explain
    return [reason for reason in REASONS if reason in given]
