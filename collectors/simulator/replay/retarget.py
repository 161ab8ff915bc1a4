"""A recorded session as it would be on another device: the host's rows as they were, and the device's simulated."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from optap import records
from optap.analysis.launches import with_launches
from optap.analysis.memory import memory_summary
from optap.collectors.simulator.model.costing import Kernel, durations_of, kernel_batch
from optap.collectors.simulator.model.coverage import ModelCoverage
from optap.collectors.simulator.model.devices import device_batch
from optap.collectors.simulator.model.launchers import spread
from optap.collectors.simulator.programs.shadow import ShadowDevices
from optap.collectors.simulator.replay.recost import cost_tasks
from optap.collectors.simulator.workloads.schedule import engine_of
from optap.errors import OptapError
from optap.frameworks.framework import Role
from optap.frameworks.ops import matcher
from optap.hardware.catalog import DeviceModel, match_device
from optap.plugins import Harvest
from optap.query.columns import read
from optap.query.grouping import matches, pick
from optap.query.query import Query
from optap.query.steps import read_steps, step_of
from optap.records import DEVICES, KERNELS, OPS, TRANSFERS, Batch
from optap.util.arrays import Integers, int_array, text_array
from optap.util.text import format_bytes

_ROWS_AT_ONCE = 1 << 18
_HOST_FRAMES = (OPS, records.RUNTIME_CALLS, records.MEMORY, records.RANGES, records.STEPS, records.WINDOWS)
_PLACE = ("device", "ordinal", "host", "rank_id", "pid")
_KEPT_OF_KERNELS = ("device", "stream", "op", "op_name", "op_stack", "call", "group", "sequence", "rank_id", "pid")


def own_device(query: Query) -> DeviceModel | None:
    devices = query.table(DEVICES).to_pylist()
    return next(filter(None, (match_device(row["name"], row["memory_bytes"]) for row in devices)), None)


def retarget(query: Query, device: DeviceModel) -> Iterator[Harvest]:
    """Raises at once, not at the first harvest, if there is nothing to cost."""
    devices = query.table(DEVICES)
    on_host = np.array([runtime == "host" for runtime in devices["runtime"].to_pylist()], np.bool_)
    hosts = devices["device"].to_numpy()[on_host]
    used = np.concatenate([read(query, frame, "device")["device"] for frame in (KERNELS, TRANSFERS)])
    harvest = Harvest([Batch(DEVICES, devices.filter(on_host))])
    if np.isin(used, hosts).all():
        _add_for_ops(query, device, harvest)
        harvest.batches.append(Batch(DEVICES, devices.filter(~on_host)))
    else:
        others = devices.filter(~on_host)
        harvest.batches.append(device_batch(device, len(others), **{name: others[name] for name in _PLACE}))
        _add_for_tasks(query, device, hosts, harvest)
    if not any(frame is KERNELS and not table["communication"].to_numpy().all() for frame, table in harvest.batches):
        raise OptapError("nothing in the session can be costed: that needs PyTorch ops or Ascend tasks, with shapes")
    info = query.info
    harvest.warnings = [*info.all_warnings, *harvest.warnings]
    harvest.dropped, harvest.invalid, harvest.interrupted = info.dropped, info.invalid, not info.finished
    return _in_batches(query, harvest)


def _in_batches(query: Query, made: Harvest) -> Iterator[Harvest]:
    """Devices first, since other rows refer to them, and warnings last."""
    yield replace(made, batches=[batch for batch in made.batches if batch.frame is DEVICES], warnings=[])
    for frame in _HOST_FRAMES:
        for table in query.scan(frame):
            yield Harvest([Batch(frame, table)])
    for frame, table in (batch for batch in made.batches if batch.frame in (KERNELS, TRANSFERS)):
        for at in range(0, len(table), _ROWS_AT_ONCE):
            yield Harvest([Batch(frame, table[at : at + _ROWS_AT_ONCE])])
    yield Harvest(warnings=made.warnings)


def _add_for_ops(query: Query, device: DeviceModel, harvest: Harvest) -> None:
    """For a session that ran on the CPU. A process with no steps beside one that has them is taken for a loader."""
    steps, ops = read_steps(query), read(query, OPS, "name", "rank_id", "pid", "self_ns")
    loaders = ops.loc[ops["rank_id"].isin(steps["rank_id"]) & ~ops["pid"].isin(steps["pid"]), "pid"]
    shadow, kernels = ShadowDevices(device), query.table(KERNELS)
    if not len(kernels):  # PyTorch's own traces of gloo name no sizes
        calls = ops[matches(ops["name"], matcher(Role.COLLECTIVE_CALL))]
        collectives = calls.groupby("name", observed=True)["self_ns"].sum()
        shadow.coverage.add_unmodelled(collectives.items())
    harvest.batches += [Batch(OPS, query.table(OPS)), Batch(KERNELS, kernels)]
    shadow.add_kernels(harvest, final=True, host_only=set(loaders))


def _add_for_tasks(query: Query, device: DeviceModel, hosts: Integers, harvest: Harvest) -> None:
    tasks, costs = cost_tasks(query, device)
    stays, modelled = tasks["device"].isin(hosts).to_numpy(), pd.notna(costs)
    coverage = ModelCoverage("the recorded device time")
    coverage.modelled = int(tasks["duration_ns"][modelled & ~stays].sum())
    left_out = tasks[~modelled & ~stays].groupby("label", observed=True)["duration_ns"].sum()
    coverage.add_unmodelled(left_out.items())
    chosen = np.flatnonzero(modelled & ~stays)
    kernels, rows, codes = spread(costs[chosen])
    rows = chosen[rows]
    starts = _queue(tasks.take(rows), _launch_times(query, tasks, device)[rows], kernels, codes)

    table = query.table(KERNELS).unify_dictionaries()
    is_kernel, count = rows < len(table), len(table)
    kept = table.select(_KEPT_OF_KERNELS).take(rows[is_kernel])
    columns = {name: kept[name] for name in _KEPT_OF_KERNELS}
    harvest.batches.append(kernel_batch(kernels, codes[is_kernel], start_ns=starts[is_kernel], **columns))
    harvest.batches.append(Batch(KERNELS, table.filter(stays[:count])))

    table = query.table(TRANSFERS).unify_dictionaries()
    harvest.batches.append(Batch(TRANSFERS, table.filter(stays[count:])))
    table = table.take(rows[~is_kernel] - count)
    simulated: dict[str, pa.Array] = {name: table[name] for name in table.column_names} | {
        "start_ns": int_array(starts[~is_kernel]),
        "duration_ns": int_array(durations_of(kernels)[codes[~is_kernel]]),
        "timing": text_array(np.zeros(len(table), np.int32), ["simulated"]),
    }
    harvest.batches.append(TRANSFERS.batch(len(table), **simulated))
    harvest.warnings += coverage.warnings() + _capacity_warnings(query, device, hosts)


def _launch_times(query: Query, tasks: pd.DataFrame, device: DeviceModel) -> Integers:
    """A task with no known launch is ready when its step begins, or else when the recording does."""
    launches, steps = with_launches(query, tasks), read_steps(query)
    began_ns = int(tasks["start_ns"].min())
    ready = pick(steps["start_ns"], step_of(steps, tasks, tasks["start_ns"]), began_ns) if len(steps) else began_ns
    launched = np.minimum(launches["launch_end_ns"], launches["launch_start_ns"] + device.launch_call_ns)
    return np.where(launches["launched"], launched, ready)


def _queue(tasks: pd.DataFrame, ready: Integers, kernels: list[Kernel], codes: Integers) -> Integers:
    """In their recorded order, each starts once it is ready and its stream and its engine are free."""
    engines, starts = [engine_of(kernel) for kernel in kernels], np.zeros(len(tasks), np.int64)
    order = np.argsort(tasks["start_ns"].to_numpy(), kind="stable")
    columns = (order, ready[order], codes[order], *(tasks[name].to_numpy()[order] for name in ("device", "stream")))
    free_ns: defaultdict[tuple[int, int | str], int] = defaultdict(int)
    for row, ready_ns, code, device, stream in zip(*(column.tolist() for column in columns), strict=True):
        starts[row] = start_ns = max(ready_ns, free_ns[device, stream], free_ns[device, engines[code]])
        free_ns[device, stream] = free_ns[device, engines[code]] = start_ns + kernels[code].duration_ns
    return starts


def _capacity_warnings(query: Query, device: DeviceModel, hosts: Integers) -> list[str]:
    pools = memory_summary(query)
    peak = int(pools.loc[~pools["device"].isin(hosts), "peak_bytes"].to_numpy().max(initial=0))
    if peak <= device.memory_gib << 30:
        return []
    sizes = f"it has {device.memory_gib} GiB, and the peak was {format_bytes(peak)}"
    return [f"the {device.name} would run out of memory: {sizes}"]
