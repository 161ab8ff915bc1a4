"""Turns one process's slots into batches of frame rows, with no Python per record."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from optap import records
from optap.collectors.ring import layout
from optap.collectors.ring.details import Details
from optap.collectors.ring.devices import HostDevices, ProcessDevices, on_ascend
from optap.collectors.ring.json_rows import decode_json_rows
from optap.collectors.ring.layout import Kind
from optap.collectors.ring.memory_calls import MemoryCalls
from optap.collectors.ring.mstx import KernelReports
from optap.collectors.ring.random_tasks import random_columns
from optap.collectors.ring.reader import Records, gather
from optap.collectors.ring.step_windows import WINDOW_EDGE, StepWindows
from optap.collectors.ring.steps import SOURCES, STAGES, Loop, is_loop_event
from optap.collectors.ring.texts import Texts
from optap.frameworks.communication import is_communication
from optap.frameworks.serving import LabelledRange, LabelledSteps, step_label
from optap.plugins import Harvest
from optap.records import Batch, Frame
from optap.util.arrays import Flags, bool_array, factorize, int_array, text_array

# Mapped device clocks are not perfect, so only times well outside the session are impossible.
_CLOCK_SLACK_NS = 10**9
_SIMULATED, _DSA = layout.TIMINGS.index("simulated"), layout.ENGINES.index("dsa")
_SIMULATED_LIMIT_NS = 2**60
_AFTER_PYTHON = 2**62  # added to an op's sequence number
_DEFINITIONS = (Kind.TEXT, Kind.DEVICE_SUMMARY, Kind.CAPTURE)  # these come before the records that use them
_IN_ORDER = (*_DEFINITIONS, *(kind for kind in Kind if kind not in (Kind.CONTINUATION, *_DEFINITIONS)))


class Decoder:
    def __init__(self, rank: int, pid: int, host: HostDevices, earliest_ns: int, epoch_offset_ns: int) -> None:
        self.texts = Texts()
        self._devices = ProcessDevices(host, rank, pid)
        self.reports = KernelReports(self.texts, self._devices, epoch_offset_ns)
        self._memory_calls = MemoryCalls(self.texts, epoch_offset_ns)
        self._details = Details(self.texts, self._devices)
        self._loop, self._labelled = Loop(), LabelledSteps()
        self.windows: StepWindows | None = None  # under a budget
        self._process = {"rank_id": rank, "pid": pid}
        self._earliest_ns = max(1, earliest_ns - _CLOCK_SLACK_NS)
        self._epoch_offset_ns = epoch_offset_ns

    def set_rank(self, rank: int) -> None:
        self._process["rank_id"] = rank
        self._devices.set_rank(rank)

    def decode(self, slots: Records, harvest: Harvest, *, finished: bool = True) -> None:
        kinds = np.ascontiguousarray(slots["kind"])
        latest_ns = time.monotonic_ns() + _CLOCK_SLACK_NS
        counts = np.bincount(kinds, minlength=len(Kind) + 1)
        harvest.invalid += int(counts[0] + counts[len(Kind) + 1 :].sum())  # the program wrote over its ring
        for kind in _IN_ORDER:
            if not counts[kind]:
                continue
            firsts = np.flatnonzero(kinds == kind)
            if kind == Kind.TEXT:
                self.texts.define(slots, firsts)
            elif kind == Kind.DEVICE_SUMMARY:
                self._devices.declare(gather(slots, firsts, layout.DEVICE), self.texts)
            elif kind == Kind.CAPTURE:
                self._details.note_captures(gather(slots, firsts, layout.CAPTURE))
            elif kind == Kind.ROW:
                rows = gather(slots, firsts, layout.ROW)
                decode_json_rows(rows, self.texts, self._process, self._epoch_offset_ns, harvest)
            elif kind == Kind.MSTX:
                harvest.batches.append(self.reports.decode(slots, firsts, **self._process))
            elif kind == Kind.MEMORY_CALL:
                rows = gather(slots, firsts, layout.MEMORY_CALL)
                harvest.batches.append(self._memory_calls.decode(rows, **self._process))
            elif kind in (Kind.OP, Kind.RANGE, Kind.CALL, Kind.STEP):
                rows = slots if len(firsts) == len(slots) else _take_slots(slots, firsts)
                rows = _keep(rows, self._possible(rows["scope"], latest_ns), harvest)
                if kind == Kind.STEP:
                    harvest.batches += self._steps(rows["scope"])
                else:
                    harvest.batches.append(self._scopes(kind, rows, finished))
                if kind == Kind.RANGE and finished:
                    harvest.batches += self._labelled_steps(_labelled_ranges(harvest.batches[-1].table))
            else:
                fields, build = _FROM_DEVICES[kind]
                rows = gather(slots, firsts, fields)
                rows = _keep(rows, self._possible(rows, latest_ns), harvest)
                harvest.batches.append(build(self, rows))

    def finish(self, harvest: Harvest) -> None:
        """A process that is killed, or leaves by os._exit, does not say that its last step was complete."""
        harvest.batches += self._inferred_steps(self._loop.finish()) + self._labelled_steps([], final=True)
        if self.windows:
            harvest.batches += self._window_rows(self.windows.finish(time.monotonic_ns()))

    def _possible(self, rows: Records, latest_ns: int) -> Flags:
        fields = rows.dtype.names or ()
        # A simulated device may run far ahead of the host's clock.
        limit = (
            np.where(rows["timing"] == _SIMULATED, _SIMULATED_LIMIT_NS, latest_ns) if "timing" in fields else latest_ns
        )
        starts = np.ascontiguousarray(rows["start_ns"])
        durations = np.ascontiguousarray(rows["duration_ns"]) if "duration_ns" in fields else 0
        possible: Flags = (starts >= self._earliest_ns) & (durations >= 0) & (durations <= limit - starts)
        return possible

    def _timed(self, rows: Records) -> dict[str, Any]:
        return {
            "start_ns": rows["start_ns"] + self._epoch_offset_ns,
            "duration_ns": np.ascontiguousarray(rows["duration_ns"]),  # each look at a field reads every slot
            **self._process,
        }

    def _steps(self, rows: Records) -> list[Batch]:
        is_event, is_edge = is_loop_event(rows), rows["detail"] == WINDOW_EDGE
        batches = self._window_rows(self.windows.follow(rows[is_edge])) if self.windows else []
        batches += self._inferred_steps(self._loop.follow(rows[is_event]))
        if len(rows := rows[~is_event & ~is_edge]):
            source = _choice(rows["detail"], layout.STEP_SOURCES)
            batches.append(self._step_rows(step=rows["value"], source=source, **self._timed(rows)))
        return batches

    def _step_rows(self, **columns: Any) -> Batch:
        if self.windows:
            starts, durations = (np.asarray(columns[name]) for name in ("start_ns", "duration_ns"))
            columns["recorded"] = bool_array(self.windows.contain(starts - self._epoch_offset_ns, durations))
        return records.STEPS.batch(len(columns["step"]), **columns)

    def _window_rows(self, windows: list[tuple[int, int]]) -> list[Batch]:
        rows = np.array(windows, [("start_ns", "i8"), ("duration_ns", "i8")])
        return [records.WINDOWS.batch(len(rows), **self._timed(rows))] if windows else []

    def _inferred_steps(self, steps: Records) -> list[Batch]:
        if not len(steps):
            return []
        columns = {"step": steps["step"], "source": _choice(steps["source"], SOURCES), "tid": _id(steps["tid"])}
        sizes = {name: _amount(steps[name]) for name in ("batch_size", "prompt_tokens", "new_tokens")}
        stage = _choice(steps["stage"], STAGES)
        return [self._step_rows(**columns, **sizes, stage=stage, **self._timed(steps))]

    def _labelled_steps(self, ranges: list[LabelledRange], *, final: bool = False) -> list[Batch]:
        steps = self._labelled.follow(ranges, final=final)
        return [self._step_rows(**steps, **self._process)] if steps["step"] else []

    def _scopes(self, kind: int, slots: Records, finished: bool) -> Batch:
        rows = slots["scope"]
        columns = self._timed(rows)
        columns |= {"name": self.texts.names(rows["name"]), "tid": slots["tid"], "finished": finished}
        if kind == Kind.RANGE:
            return records.RANGES.batch(len(rows), **columns)
        if kind == Kind.CALL:
            status = rows["value"] if finished else None
            return records.RUNTIME_CALLS.batch(
                len(rows), id=rows["id"], op=_id(rows["parent"]), status=status, **columns
            )
        # An op inside another of its name has its sequence number, or the -1 for none, taken from -3.
        sequence = rows["value"].copy()
        repeated, after_python = sequence < -1, sequence > _AFTER_PYTHON // 2
        sequence[repeated] = -3 - sequence[repeated]
        sequence[after_python] -= _AFTER_PYTHON
        return records.OPS.batch(
            len(rows),
            id=rows["id"],
            parent=_id(rows["parent"]),
            self_ns=np.maximum(columns["duration_ns"] - rows["children_ns"], 0),
            autograd_sequence=_amount(sequence),
            repeated=bool_array(repeated),
            after_python=bool_array(after_python),
            **self.texts.inputs(rows["detail"]),
            **columns,
        )

    def _device_work(self, frame: Frame, rows: Records) -> dict[str, Any]:
        origin = rows["origin"]
        op_name, op_stack = self.texts.op_names_and_stacks(origin["stack"])
        return {
            **self._timed(rows),
            "device": self._devices.numbers(rows["device"]),
            "stream": rows["stream"],
            "timing": _choice(rows["timing"], layout.TIMINGS),
            "op": _id(origin["op"]),
            "op_name": op_name,
            "op_stack": op_stack,
            "call": _id(origin["call"]),
            **self._details.columns(frame, rows),
        }

    def _kernels(self, rows: Records) -> Batch:
        names, devices = self.texts.names(rows["name"]), np.ascontiguousarray(rows["device"])
        self._devices.note_launches(devices)
        by_name = np.array([is_communication(name) for name in names.dictionary.to_pylist()], np.bool_)
        communication = (rows["communication"] != 0) | by_name.take(names.indices.to_numpy())
        on_dsa = rows["engine"] == _DSA
        shape = {f"{part}_{axis}": rows[part][:, i] for part in ("grid", "block") for i, axis in enumerate("xyz")}
        if on_dsa.any():
            shape = {name: np.where(on_dsa, 0, sizes) for name, sizes in shape.items()}
        return records.KERNELS.batch(
            len(rows),
            name=names,
            op_type=self.texts.optionals(rows["op_type"]),
            engine=_choice(rows["engine"], layout.ENGINES),
            communication=bool_array(communication),
            block_dim=_id(shape["grid_x"] * on_ascend(devices)),
            **{name: _id(sizes) for name, sizes in shape.items()},
            **self._collectives(rows["origin"], communication),
            **random_columns(rows, on_dsa),
            **self._device_work(records.KERNELS, rows),
        )

    def _collectives(self, origins: Records, communication: Flags) -> dict[str, pa.Array]:
        if not communication.any():
            return {}
        # A collective's op may launch other kernels too, such as a cast.
        collective = communication & (origins["group"] != 0)
        return {
            "group": self.texts.optionals(np.where(collective, origins["group"], 0)),
            "sequence": _amount(np.where(collective, origins["sequence"], -1)),
            "bytes": _amount(np.where(collective, origins["bytes"], -1)),
        }

    def _transfers(self, rows: Records) -> Batch:
        return records.TRANSFERS.batch(
            len(rows),
            direction=_choice(rows["direction"], layout.DIRECTIONS),
            bytes=_amount(rows["bytes"]),
            host_memory=_choice(rows["host_memory"], layout.HOST_MEMORIES),
            **self._device_work(records.TRANSFERS, rows),
        )

    def _syncs(self, rows: Records) -> Batch:
        waiting, awaited = rows["waiting"], rows["awaited"]
        return records.SYNCS.batch(
            len(rows),
            kind=_choice(rows["kind"], layout.SYNC_KINDS),
            device=self._devices.numbers(waiting["device"]),
            context=_id(waiting["context"]),
            stream=_amount(waiting["stream"]),
            awaited_device=self._devices.accelerators(awaited["device"]),
            awaited_context=_id(awaited["context"]),
            awaited_stream=_amount(awaited["stream"]),
            **{name: _id(rows[name]) for name in ("awaited_call", "op", "call")},
            **self._timed(rows),
        )

    def _overheads(self, rows: Records) -> Batch:
        return records.OVERHEADS.batch(
            len(rows),
            name=self.texts.names(rows["name"]),
            cause=_choice(rows["cause"], layout.CAUSES),
            op=_id(rows["op"]),
            call=_id(rows["call"]),
            **self._timed(rows),
        )

    def _memory(self, rows: Records) -> Batch:
        is_sample = rows["event"] == layout.MEMORY_EVENTS.index("sample")
        return records.MEMORY.batch(
            len(rows),
            event=_choice(rows["event"], layout.MEMORY_EVENTS),
            address=int_array(rows["address"], ~is_sample),
            bytes=_amount(rows["bytes"]),
            reserved_bytes=int_array(rows["reserved_bytes"], is_sample & (rows["reserved_bytes"] >= 0)),
            allocator=self.texts.optionals(rows["allocator"]),
            start_ns=rows["start_ns"] + self._epoch_offset_ns,
            duration_ns=0,
            device=self._devices.numbers(rows["device"]),
            op=_id(rows["op"]),
            **self.texts.callers(rows["caller"]),
            **self._process,
        )

    def _holdings(self, rows: Records) -> Batch:
        amounts = {name: _amount(rows["held"][name]) for name in ("small_bytes", "least_bytes", "blocks")}
        return records.MEMORY_HOLDINGS.batch(
            len(rows),
            moment=_choice(rows["moment"], layout.MOMENTS),
            bytes=rows["held"]["bytes"],
            **amounts,
            **self._of_caller(rows),
        )

    def _failures(self, rows: Records) -> Batch:
        return records.FAILED_ALLOCATIONS.batch(
            len(rows),
            **{name: _amount(rows[name]) for name in ("bytes", "allocated_bytes", "reserved_bytes")},
            op=_id(rows["op"]),
            op_stack=self.texts.op_names_and_stacks(rows["stack"])[1],
            **self._of_caller(rows),
        )

    def _of_caller(self, rows: Records) -> dict[str, Any]:
        return {
            "start_ns": rows["start_ns"] + self._epoch_offset_ns,
            "duration_ns": 0,
            "device": self._devices.numbers(rows["device"]),
            **self.texts.callers(rows["caller"]),
            **self._process,
        }


_FROM_DEVICES = {
    Kind.KERNEL: (layout.KERNEL, Decoder._kernels),
    Kind.TRANSFER: (layout.TRANSFER, Decoder._transfers),
    Kind.MEMORY: (layout.MEMORY, Decoder._memory),
    Kind.HOLDING: (layout.HOLDING, Decoder._holdings),
    Kind.FAILURE: (layout.FAILURE, Decoder._failures),
    Kind.SYNC: (layout.SYNC, Decoder._syncs),
    Kind.OVERHEAD: (layout.OVERHEAD, Decoder._overheads),
}


def _labelled_ranges(ranges: pa.Table) -> list[LabelledRange]:
    names = ranges["name"].combine_chunks()
    labels = [*map(step_label, names.dictionary.to_pylist())]
    if not any(labels):
        return []
    rows = zip(
        *(column.to_pylist() for column in (ranges["start_ns"], ranges["duration_ns"], names.indices)), strict=True
    )
    return [LabelledRange(start, duration, label) for start, duration, code in rows if (label := labels[code])]


def _take_slots(slots: Records, indices: npt.NDArray[np.intp]) -> Records:
    # As words: numpy copies structured rows field by field.
    return slots.view(np.uint64).reshape(len(slots), -1).take(indices, axis=0).view(layout.SLOT).ravel()


def _keep(rows: Records, possible: Flags, harvest: Harvest) -> Records:
    if possible.all():
        return rows
    harvest.invalid += len(rows) - int(np.count_nonzero(possible))
    return rows[possible]


def _id(values: npt.NDArray[Any]) -> pa.Array:
    values = np.ascontiguousarray(values)
    return int_array(values, values > 0)


def _amount(values: npt.NDArray[Any]) -> pa.Array:
    values = np.ascontiguousarray(values)
    return int_array(values, values >= 0)


def _choice(codes: npt.NDArray[Any], choices: Sequence[str | None]) -> pa.Array:
    places, distinct = factorize(codes)
    return text_array(places, [choices[code if code < len(choices) else 0] for code in distinct])
