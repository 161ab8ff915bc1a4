"""Gives a program that runs on the CPU the kernels that a device would have run for it, a harvest at a time."""

from __future__ import annotations

import socket
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from optap.collectors.simulator.model.costing import CostModel, Kernel, durations_of, kernel_batch
from optap.collectors.simulator.model.coverage import ModelCoverage
from optap.collectors.simulator.model.devices import device_batch
from optap.collectors.simulator.model.launchers import OP_COLUMNS, Launchers, spread
from optap.collectors.simulator.model.work import collective_kind
from optap.hardware.catalog import DeviceModel
from optap.plugins import Harvest
from optap.query.columns import MISSING, to_frame
from optap.query.filters import PROCESS
from optap.query.grouping import Groups
from optap.records import DEVICES, KERNELS, OPS, Batch, Frame
from optap.util import text
from optap.util.arrays import Integers, text_array

_FIRST_DEVICE = 1 << 30  # clear of the numbers that the same producer gives to real devices
_COMPUTE_STREAM, _COLLECTIVE_STREAM = 0, 1
_KEPT_OF_COLLECTIVES = ("op", "op_name", "op_stack", "group", "sequence")


@dataclass
class _ShadowDevice:
    number: int
    free_ns: list[int]  # when each stream has run all that it was given


class ShadowDevices:
    """One for each process. The host's times stay as they were, and a kernel starts with its op, or else queues."""

    def __init__(self, model: DeviceModel) -> None:
        self._model = CostModel(model)
        self._launchers = Launchers(self._model)
        self.coverage = ModelCoverage("the ops' time on the CPU")
        self._devices: dict[tuple[int, int], _ShadowDevice] = {}
        self._with_runtimes: set[int] = set()  # processes whose kernels are recorded already
        self._ranks: set[int] = set()
        self._collectives: list[pa.Table] = []
        self._has_ended = False

    def add_kernels(self, harvest: Harvest, *, final: bool, host_only: Container[int] = ()) -> None:
        """`host_only` holds the processes that would stay on the CPU anyway, such as a data loader's workers."""
        if not (harvest.batches or self._collectives or final):
            return
        for device in _table(harvest, DEVICES).to_pylist():
            if device["runtime"] != "host":
                self._with_runtimes.add(device["pid"])
        ops = to_frame(_table(harvest, OPS).select(OP_COLUMNS))
        self._ranks.update(ops["rank_id"].unique().tolist())
        left_alone = [pid for pid in ops["pid"].unique().tolist() if pid in host_only or pid in self._with_runtimes]
        if len(ops) or final:
            self._add_launches(harvest, self._launchers.take(ops[~ops["pid"].isin(left_alone)], final=final))
        # Collectives wait a harvest: the other members' first ops may have come just after their rings were read.
        due, self._collectives = self._collectives, _take_host_collectives(harvest)
        if final:
            due, self._collectives = due + self._collectives, []
        if due:
            self._add_collectives(harvest, pa.concat_tables(due))
        if final and not self._has_ended:
            self._has_ended = True
            harvest.warnings += self.coverage.warnings()

    def _add_launches(self, harvest: Harvest, ops: pd.DataFrame) -> None:
        modelled = ops["kernels"].notna()
        self.coverage.add_unmodelled(ops[~modelled].groupby("name")["self_ns"].sum().items())
        ops = ops[modelled]
        self.coverage.modelled += int(ops["duration_ns"].sum())
        kernels, rows, codes = spread(ops["kernels"].to_numpy())
        ops = ops.take(rows)
        (name_codes, names), (stack_codes, stacks) = (pd.factorize(ops[name]) for name in ("name", "stack"))
        origins = {
            "op": ops["id"].to_numpy(),
            "op_name": text_array(name_codes, names.tolist()),
            "op_stack": text_array(stack_codes, [f"[{stack}]" for stack in stacks]),
        }
        self._queue(harvest, ops, kernels, codes, _COMPUTE_STREAM, origins)

    def _add_collectives(self, harvest: Harvest, table: pa.Table) -> None:
        """The time that gloo's ranks spent waiting for each other was the CPU's, so only the transfer is left."""
        table = table.unify_dictionaries().combine_chunks().sort_by("start_ns")
        calls = to_frame(table.select(["name", "op_name", "bytes", "start_ns", "rank_id", "pid"]))
        distinct = Groups(calls, ["name", "op_name", "bytes"])
        ranks = max(self._ranks | {int(calls["rank_id"].max())}) + 1
        kernels = []
        for name, op_name, size in distinct.keys.astype(object).itertuples(index=False):
            kind = collective_kind(op_name if isinstance(op_name, str) else None, name) or "send"
            kernels.append(self._model.of_collective(kind, 0 if size == MISSING else size, ranks))
        origins = {name: table[name] for name in _KEPT_OF_COLLECTIVES}
        self._queue(harvest, calls, kernels, distinct.codes, _COLLECTIVE_STREAM, origins)

    def _queue(
        self,
        harvest: Harvest,
        launches: pd.DataFrame,
        kernels: list[Kernel],
        codes: Integers,
        stream: int,
        origins: dict[str, Any],
    ) -> None:
        if launches.empty:
            return
        durations = durations_of(kernels)[codes]
        starts, numbers = launches["start_ns"].to_numpy().copy(), np.zeros(len(codes), np.int64)
        processes = Groups(launches, PROCESS)
        for code, (rank, pid) in enumerate(processes.keys.to_numpy().tolist()):
            own, device = processes.codes == code, self._device(harvest, rank, pid)
            # Each starts at the latest of: an earlier launch, plus all the work since.
            before = np.cumsum(durations[own]) - durations[own]
            starts[own] = before + np.maximum.accumulate(np.maximum(starts[own] - before, device.free_ns[stream]))
            numbers[own], device.free_ns[stream] = device.number, int(starts[own][-1] + durations[own][-1])
        process = {name: launches[name].to_numpy() for name in ("rank_id", "pid")}
        harvest.batches.append(
            kernel_batch(kernels, codes, start_ns=starts, device=numbers, stream=stream, **process, **origins)
        )

    def _device(self, harvest: Harvest, rank: int, pid: int) -> _ShadowDevice:
        if (rank, pid) not in self._devices:
            number = _FIRST_DEVICE + len(self._devices)
            self._devices[rank, pid] = _ShadowDevice(number, [0, 0])
            place = {"host": text.valid(socket.gethostname()), "rank_id": rank, "pid": pid}
            harvest.batches.append(device_batch(self._model.device, 1, device=number, ordinal=rank, **place))
        return self._devices[rank, pid]


def _take_host_collectives(harvest: Harvest) -> list[pa.Table]:
    found = []
    for at, (frame, table) in enumerate(harvest.batches):
        if frame is KERNELS:
            on_host = pc.and_(table["communication"], pc.equal(table["engine"].cast(pa.string()), "cpu"))
            found.append(table.filter(on_host))
            harvest.batches[at] = Batch(frame, table.filter(pc.invert(on_host)))
    return [table for table in found if len(table)]


def _table(harvest: Harvest, frame: Frame) -> pa.Table:
    return pa.concat_tables([frame.schema.empty_table(), *(table for of, table in harvest.batches if of is frame)])
