"""Gives a program that names no device the launches and waits that it would have made on one."""

from __future__ import annotations

import socket
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from optap.analysis.op_tree import OpTree
from optap.collectors.simulator.model.costing import CostModel, Kernel, kernel_batch
from optap.collectors.simulator.model.coverage import ModelCoverage
from optap.collectors.simulator.model.devices import device_batch
from optap.collectors.simulator.model.launchers import INPUTS, launching_ops, spread
from optap.collectors.simulator.model.work import collective_kind
from optap.collectors.simulator.timeline.clock import with_columns
from optap.collectors.simulator.timeline.host import EMULATION, call_name
from optap.collectors.simulator.timeline.window import Window
from optap.frameworks.framework import Role
from optap.frameworks.ops import matcher
from optap.hardware.catalog import DeviceModel
from optap.query.columns import MISSING, read, to_frame
from optap.query.filters import PROCESS, THREAD
from optap.query.grouping import Groups, matches, pick
from optap.query.intervals import Intervals, bounds
from optap.records import KERNELS, MEMORY, MEMORY_HOLDINGS, RANGES, RUNTIME_CALLS, SYNCS
from optap.util import text
from optap.util.arrays import Flags, Integers, int_array, text_array

# Clear of the numbers that the same producer gives to real devices and calls.
_FIRST_DEVICE, _FIRST_CALL = 1 << 30, 1 << 52
_COMPUTE_STREAM, _COLLECTIVE_STREAM = 0, 1
_KEPT_OF_COLLECTIVES = ("op", "op_name", "op_stack", "group", "sequence")


class ShadowDevices:
    """One for each process. All its ops are taken to be on that device, except those that load data."""

    def __init__(self, model: DeviceModel) -> None:
        self.coverage = ModelCoverage("the ops' time on the CPU")
        self._model = CostModel(model)
        self._devices: dict[tuple[int, int], int] = {}
        self._next_call = _FIRST_CALL

    def add_launches(self, window: Window, ranks: int, host_only: Collection[int] = ()) -> None:
        """`host_only` holds the processes that would stay on the CPU anyway, such as a data loader's workers."""
        tree = OpTree(window, *INPUTS[1:], "start_ns", "duration_ns", "self_ns", "finished", *THREAD)
        ranges = read(window, RANGES, "name", "start_ns", "duration_ns", *THREAD)
        on_device = ~tree.ops["pid"].isin(list(host_only)).to_numpy() & ~_in_ranges(tree.ops, ranges, Role.FETCH)
        self._add_collectives(window, tree, ranks)
        if not on_device.any():
            return
        ops = launching_ops(tree.ops[on_device], self._model)
        modelled = ops["kernels"].notna()
        self.coverage.add_unmodelled(ops[~modelled].groupby("name")["self_ns"].sum().items())
        self.coverage.modelled += int(ops.loc[modelled, "duration_ns"].sum())
        self._add_calls(window, EMULATION, ops[~modelled], *bounds(ops[~modelled]))
        self._add_kernels(window, ops[modelled])

        # On a device an optimizer keeps its counters on the host, and an op reads no number from inside itself.
        reads = on_device & matches(tree.ops["name"], matcher(Role.ITEM_COPY))
        reads &= tree.nearest(tree.ops["id"].isin(ops["id"]).to_numpy()) < 0
        self._add_syncs(window, tree.ops[reads & ~_in_ranges(tree.ops, ranges, Role.OPTIMIZER_STEP)])

    def move_memory(self, window: Window, host_only: Collection[int] = ()) -> None:
        """The tensors go where their ops went."""
        for frame in (MEMORY, MEMORY_HOLDINGS):
            rows = read(window, frame, "device", *PROCESS, *(["allocator"] if frame is MEMORY else []))
            moves = ~rows["pid"].isin(list(host_only)) & (rows.get("allocator", "pytorch") == "pytorch")
            devices = rows["device"].to_numpy().copy()
            devices[moves] = self._devices_of(window, rows[moves])
            window[frame] = with_columns(window[frame], device=devices)

    def _add_kernels(self, window: Window, ops: pd.DataFrame) -> None:
        kernels, rows, codes = spread(ops["kernels"].to_numpy())
        launching, places = np.unique(rows, return_inverse=True)
        calls = self._add_last_calls(window, "LaunchKernel", ops.take(launching))[places]
        ops = ops.take(rows)
        (name_codes, names), (stack_codes, stacks) = (pd.factorize(ops[name]) for name in ("name", "stack"))
        origins = {
            "op": ops["id"].to_numpy(),
            "op_name": text_array(name_codes, names.tolist()),
            "op_stack": text_array(stack_codes, [f"[{stack}]" for stack in stacks]),
        }
        self._add_tasks(window, ops, kernels, codes, stream=_COMPUTE_STREAM, call=calls, **origins)

    def _add_collectives(self, window: Window, tree: OpTree, ranks: int) -> None:
        """The time that gloo's ranks spent waiting for each other was the CPU's, so only the transfer is left."""
        found = read(window, KERNELS, "communication", "engine")
        table = window.take(KERNELS, (found["communication"] & (found["engine"] == "cpu")).to_numpy()).table
        if not len(table):
            return
        table = table.unify_dictionaries().combine_chunks()
        tasks = to_frame(table.select(["name", "op", "op_name", "bytes", "start_ns", "duration_ns", *PROCESS]))
        distinct = Groups(tasks, ["name", "op_name", "bytes"])
        kernels = [
            self._model.of_collective(collective_kind(op_name, name) or "send", max(size, 0), ranks)
            for name, op_name, size in distinct.tuples()
        ]
        found_at = tree.locate(tasks["op"])
        has_op, calls = found_at >= 0, np.full(len(tasks), MISSING)
        calls[has_op] = self._add_last_calls(window, "LaunchKernel", tree.ops.take(found_at[has_op]))
        origins = {name: table[name] for name in _KEPT_OF_COLLECTIVES} | {"call": int_array(calls, has_op)}
        self._add_tasks(window, tasks, kernels, distinct.codes, stream=_COLLECTIVE_STREAM, **origins)
        for pid, own in tasks.groupby("pid"):
            starts, ends = bounds(own)
            since = np.maximum(starts, idle_since(Intervals.of(tree.ops[tree.ops["pid"] == pid]), ends))
            self._add_calls(window, EMULATION, own.assign(id=MISSING, tid=pid), since, ends)

    def _add_syncs(self, window: Window, ops: pd.DataFrame) -> None:
        calls, devices = self._add_last_calls(window, "StreamSynchronize", ops), self._devices_of(window, ops)
        awaited = {"device": devices, "awaited_device": devices, "awaited_stream": _COMPUTE_STREAM}
        place = {name: ops[name].to_numpy() for name in PROCESS} | {"start_ns": bounds(ops)[1] - 1, "duration_ns": 1}
        window.add(SYNCS.batch(len(ops), kind="stream", op=ops["id"].to_numpy(), call=calls, **awaited, **place))

    def _add_last_calls(self, window: Window, verb: str, ops: pd.DataFrame) -> Integers:
        """A call in each op's last moment."""
        ends = bounds(ops)[1]
        return self._add_calls(window, call_name(self._model.device, verb), ops, ends - 1, ends)

    def _add_calls(self, window: Window, name: str, ops: pd.DataFrame, starts: Integers, ends: Integers) -> Integers:
        ids, op_ids = self._next_call + np.arange(len(ops)), ops["id"].to_numpy()
        self._next_call += len(ops)
        place: dict[str, Any] = {column: ops[column].to_numpy() for column in THREAD}
        place |= {"start_ns": starts, "duration_ns": ends - starts, "op": int_array(op_ids, op_ids != MISSING)}
        window.add(RUNTIME_CALLS.batch(len(ops), id=ids, name=name, status=0, finished=True, **place))
        return ids

    def _add_tasks(
        self,
        window: Window,
        rows: pd.DataFrame,
        kernels: list[Kernel],
        codes: Integers,
        **columns: int | Integers | pa.Array,
    ) -> None:
        if len(rows):
            place = {name: rows[name].to_numpy() for name in ("start_ns", *PROCESS)}
            window.add(kernel_batch(kernels, codes, device=self._devices_of(window, rows), **place, **columns))

    def _devices_of(self, window: Window, rows: pd.DataFrame) -> Integers:
        processes = Groups(rows, PROCESS)
        for rank, pid in processes.tuples():
            if (rank, pid) not in self._devices:
                number = self._devices[rank, pid] = _FIRST_DEVICE + len(self._devices)
                place = {"host": text.valid(socket.gethostname()), "rank_id": rank, "pid": pid}
                window.add(device_batch(self._model.device, 1, device=number, ordinal=rank, **place))
        return pick([self._devices[process] for process in processes.tuples()], processes.codes)


def idle_since(busy: Intervals, moments: Integers) -> Integers:
    """For each moment, the end of the last work that had begun by then, or the moment itself if that goes on."""
    return np.minimum(pick(busy.ends, np.searchsorted(busy.starts, moments) - 1, 0), moments)


def _in_ranges(ops: pd.DataFrame, ranges: pd.DataFrame, role: Role) -> Flags:
    found, starts = np.zeros(len(ops), np.bool_), ops["start_ns"].to_numpy()
    for (_, pid, tid), own in ranges[matches(ranges["name"], matcher(role))].groupby(THREAD):
        found |= ((ops["pid"] == pid) & (ops["tid"] == tid)).to_numpy() & Intervals.of(own).contains(starts)
    return found
