"""A recorded session as it would be on another device: tasks get their costs there, and the host waits for them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

import numpy as np
import pandas as pd

from optap import records
from optap.analysis.memory import memory_summary
from optap.collectors.simulator.model.costing import durations_of, kernel_batch
from optap.collectors.simulator.model.coverage import ModelCoverage
from optap.collectors.simulator.model.devices import device_batch
from optap.collectors.simulator.model.launchers import spread
from optap.collectors.simulator.programs.launched import KEPT_OF_KERNELS
from optap.collectors.simulator.programs.shadow import ShadowDevices
from optap.collectors.simulator.replay.recost import cost_tasks
from optap.collectors.simulator.timeline.clock import with_columns
from optap.collectors.simulator.timeline.timeline import Timeline
from optap.collectors.simulator.timeline.window import Window
from optap.errors import OptapError
from optap.frameworks.framework import Role
from optap.frameworks.ops import matcher
from optap.hardware.catalog import DeviceModel, match_device
from optap.plugins import Harvest
from optap.query.columns import read, read_tasks
from optap.query.filters import LATEST, PROCESS
from optap.query.grouping import matches, pick
from optap.query.query import Query
from optap.query.steps import read_steps, step_of
from optap.records import DEVICES, KERNELS, OPS, RUNTIME_CALLS, TRANSFERS, Batch
from optap.util.arrays import Integers, text_array
from optap.util.text import format_bytes

_ROWS_AT_ONCE = 1 << 18
_SCHEDULED = (
    OPS,
    RUNTIME_CALLS,
    records.SYNCS,
    records.RANGES,
    records.OFF_CPU,
    records.MEMORY,
    records.MEMORY_HOLDINGS,
)
# The others are about the recorded device, or are evidence for the sanitizer.
_LEFT_OUT = (DEVICES, KERNELS, TRANSFERS, records.OVERHEADS, records.METRICS, records.MEMORY_CALLS, records.MSTX)
_OTHER_FRAMES = [frame for frame in records.FRAMES.values() if frame not in (*_SCHEDULED, *_LEFT_OUT)]
_PLACE = ("device", "ordinal", "host", "stands_for", "rank_id", "pid")


def own_device(query: Query) -> DeviceModel | None:
    devices = query.table(DEVICES).to_pylist()
    return next(filter(None, (match_device(row["name"], row["memory_bytes"]) for row in devices)), None)


def retarget(query: Query, device: DeviceModel, *, models_host: bool = False) -> Iterator[Harvest]:
    """Raises at once, not at the first harvest, if there is nothing to cost.

    `models_host` replaces the times of ops that used the recorded device, as those that ran on the CPU always are.
    """
    devices = query.table(DEVICES)
    on_host = np.array([runtime == "host" for runtime in devices["runtime"].to_pylist()], np.bool_)
    hosts = devices["device"].to_numpy()[on_host]
    used = np.concatenate([read(query, frame, "device")["device"] for frame in (KERNELS, TRANSFERS)])
    window = Window(Batch(frame, query.table(frame)) for frame in _SCHEDULED)
    window[DEVICES] = devices.filter(on_host)
    on_cpu = bool(np.isin(used, hosts).all())
    # Released versions gave a program on the CPU its kernels, and left its host's times as they were.
    is_projected = not len(window[RUNTIME_CALLS]) and "simulator" in devices["runtime"].to_pylist()
    if on_cpu or is_projected:
        warnings = _add_for_ops(query, device, window)
        window.add(Batch(DEVICES, devices.filter(~on_host & on_cpu)))
    else:
        others = devices.filter(~on_host)
        window.add(device_batch(device, len(others), **{name: others[name] for name in _PLACE}))
        warnings = _add_for_tasks(query, device, hosts, window)
    if window[KERNELS]["communication"].to_numpy().all():
        raise OptapError("nothing in the session can be costed: that needs PyTorch ops or Ascend tasks, with shapes")
    timeline = Timeline(device, is_emulated=on_cpu or is_projected or models_host)
    timeline.take_preemption(window)
    timeline.add(window, LATEST, _ready_times(query, window))
    return _harvests(query, timeline, window, warnings)


def _harvests(query: Query, timeline: Timeline, window: Window, warnings: list[str]) -> Iterator[Harvest]:
    """Devices first, since other rows refer to them, and warnings last."""
    info, devices = query.info, window.take(DEVICES)
    yield Harvest([devices], dropped=info.dropped, invalid=info.invalid, interrupted=not info.finished)
    stored = (Window([Batch(frame, table)]) for frame in _OTHER_FRAMES for table in query.scan(frame))
    retimed = (timeline.retime(rows, final=True) for rows in chain([window], stored))
    for frame, table in chain(timeline.advance(final=True), chain.from_iterable(retimed)):
        for at in range(0, len(table), _ROWS_AT_ONCE):
            yield Harvest([Batch(frame, table[at : at + _ROWS_AT_ONCE])])
    yield Harvest(warnings=[*info.all_warnings, *warnings], world_size=info.world_size)


def _add_for_ops(query: Query, device: DeviceModel, window: Window) -> list[str]:
    """For a session that ran on the CPU. A process with no steps beside one that has them is taken for a loader."""
    steps, ops = read_steps(query), read(query, OPS, "name", "rank_id", "pid", "self_ns")
    loaders = ops.loc[ops["rank_id"].isin(steps["rank_id"]) & ~ops["pid"].isin(steps["pid"]), "pid"]
    shadow, kernels = ShadowDevices(device), query.table(KERNELS)
    if not len(kernels):  # PyTorch's own traces of gloo name no sizes
        calls = ops[matches(ops["name"], matcher(Role.COLLECTIVE_CALL))]
        collectives = calls.groupby("name", observed=True)["self_ns"].sum()
        shadow.coverage.add_unmodelled(collectives.items())
    kernels = kernels.filter(kernels["communication"])
    window[KERNELS] = with_columns(kernels, engine=text_array(np.zeros(len(kernels), np.int32), ["cpu"]))
    shadow.add_launches(window, int(ops["rank_id"].to_numpy().max(initial=0)) + 1, set(loaders))
    shadow.move_memory(window, set(loaders))
    return shadow.coverage.warnings()


def _add_for_tasks(query: Query, device: DeviceModel, hosts: Integers, window: Window) -> list[str]:
    tasks, costs = cost_tasks(query, device)
    stays, modelled = tasks["device"].isin(hosts).to_numpy(), pd.notna(costs)
    coverage = ModelCoverage("the recorded device time")
    coverage.modelled = int(tasks["duration_ns"][modelled & ~stays].sum())
    left_out = tasks[~modelled & ~stays].groupby("label", observed=True)["duration_ns"].sum()
    coverage.add_unmodelled(left_out.items())
    chosen = np.flatnonzero(modelled & ~stays)
    kernels, rows, codes = spread(costs[chosen])
    rows = chosen[rows]

    table = query.table(KERNELS).unify_dictionaries()
    is_kernel, count = rows < len(table), len(table)
    kept = table.select(KEPT_OF_KERNELS).take(rows[is_kernel])
    window.add(kernel_batch(kernels, codes[is_kernel], **{name: kept[name] for name in KEPT_OF_KERNELS}))
    window.add(Batch(KERNELS, table.filter(stays[:count])))

    table = query.table(TRANSFERS).unify_dictionaries()
    moved = table.take(rows[~is_kernel] - count)
    timing = text_array(np.zeros(len(moved), np.int32), ["simulated"])
    window.add(
        Batch(TRANSFERS, with_columns(moved, duration_ns=durations_of(kernels)[codes[~is_kernel]], timing=timing))
    )
    window.add(Batch(TRANSFERS, table.filter(stays[count:])))
    return coverage.warnings() + _capacity_warnings(query, device, hosts)


def _ready_times(query: Query, window: Window) -> Integers:
    """A task with no known launch is ready when its step begins, or else when the recording does."""
    tasks, steps = read_tasks(window, "start_ns", "timing", *PROCESS), read_steps(query)
    tasks = tasks[tasks["timing"] == "simulated"]
    return pick(steps["start_ns"], step_of(steps, tasks, tasks["start_ns"]), int(tasks["start_ns"].min()))


def _capacity_warnings(query: Query, device: DeviceModel, hosts: Integers) -> list[str]:
    pools = memory_summary(query)
    peak = int(pools.loc[~pools["device"].isin(hosts), "peak_bytes"].to_numpy().max(initial=0))
    if peak <= device.memory_gib << 30:
        return []
    sizes = f"it has {device.memory_gib} GiB, and the peak was {format_bytes(peak)}"
    return [f"the {device.name} would run out of memory: {sizes}"]
