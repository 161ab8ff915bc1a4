"""The second pass over a trace: turns its gathered rows into the frames that a live run fills."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from optap import records
from optap.collectors.importers import cupti
from optap.collectors.importers.format import ImportContext
from optap.collectors.importers.kineto.events import FILL, KERNEL, Gathered
from optap.collectors.importers.kineto.header import CPU, Header
from optap.collectors.importers.kineto.inputs import spell_inputs, with_empty_inputs
from optap.collectors.importers.kineto.links import Collectives, Links
from optap.collectors.importers.kineto.ranks import Ranks, extent_of
from optap.collectors.importers.kineto.row_buffer import Rows
from optap.collectors.importers.kineto.sources import Sources
from optap.collectors.importers.kineto.steps import labelled_ranges, optimizer_steps, profiler_steps
from optap.collectors.importers.parsing.nesting import (
    NONE,
    Nesting,
    Numbers,
    compacted,
    op_names_and_stacks,
    pick,
    pick_texts,
)
from optap.frameworks.serving import LabelledSteps
from optap.query.repeats import outermost_alike
from optap.records import Batch
from optap.util.arrays import Integers, bool_array, int_array, text_array

_COPY = re.compile(r"\b([HDAPSM])(?:to|2)([HDAPSM])\b|Copy(Host|Device)To(Host|Device)")
_SIDES = {"H": "host", "M": "host", "D": "device", "A": "device", "P": "peer"}


class Frames:
    def __init__(
        self, path: Path, trace: Gathered, header: Header, rank: int | None, ranks: Ranks, context: ImportContext
    ) -> None:
        self._trace, self._header, self._context = trace, header, context
        self._names = list(trace.names)
        self._pids, self._tids = np.array(list(trace.threads), np.int64).reshape(-1, 2).T
        self._pid = trace.outline.pid
        extent = extent_of(path, trace, header)
        self._base_ns = extent.first_ns - trace.outline.first_ns
        self._steps = profiler_steps(trace)
        self._rank = ranks.admit(extent, rank, header.world_size)
        task_devices, memory_devices = (
            np.unique(buffer.columns("device")[0]) for buffer in (trace.tasks, trace.memory)
        )
        self._memory_devices = set(memory_devices[memory_devices >= 0].tolist())
        self._ordinals = header.ordinals(set(task_devices.tolist()), self._memory_devices)
        others = np.unique(np.concatenate([*trace.syncs.columns("device"), *_peers(trace)]))
        self._ordinals = {device: device for device in others[others >= 0].tolist()} | self._ordinals
        self._first_op = context.reserve_ids(trace.ops.rows)
        self._first_call = context.reserve_ids(trace.calls.rows)
        self._links = Links(trace)

    def batches(self) -> Iterator[Batch]:
        yield from self._devices()
        yield from self._ops()
        for where, rows in self._trace.calls.batches():
            ids, ops = np.arange(where.start, where.stop) + self._first_call, self._links.call_ops[where]
            yield records.RUNTIME_CALLS.batch(len(rows), id=ids, op=_ids(ops, self._first_op), **self._scopes(rows))
        for _, rows in self._trace.ranges.batches():
            yield records.RANGES.batch(len(rows), **self._scopes(rows))
        yield from self._overheads()
        yield from self._tasks()
        yield from self._syncs()
        yield from self._memory()
        yield from self._step_rows()

    def _devices(self) -> Iterator[Batch]:
        for ordinal in [NONE, *sorted({*self._ordinals.values(), *self._memory_devices})]:
            if ordinal in self._rank.devices:
                continue
            self._rank.devices[ordinal] = self._context.new_device()
            identity, facts = (CPU, {"runtime": "host"}) if ordinal == NONE else self._header.accelerator(ordinal)
            yield records.DEVICES.batch(
                1,
                device=self._rank.devices[ordinal],
                ordinal=max(ordinal, 0),
                host=self._header.host or "unknown",
                **identity.columns,
                simulated=False,
                rank_id=self._rank.number,
                pid=self._pid,
                **facts,
            )

    def _timed(self, rows: Rows) -> dict[str, Any]:
        return {
            "start_ns": rows["start"] + self._base_ns,
            "duration_ns": rows["duration"],
            "rank_id": self._rank.number,
        }

    def _scopes(self, rows: Rows) -> dict[str, Any]:
        return {
            **self._timed(rows),
            "name": pick_texts(rows["name"], self._names),
            "finished": np.ascontiguousarray(rows["finished"]),
            "pid": self._pids[rows["thread"]],
            "tid": self._tids[rows["thread"]],
        }

    def _ops(self) -> Iterator[Batch]:
        keys = with_empty_inputs(list(self._trace.inputs))
        sources = Sources(self._trace, self._links.parents) if self._trace.frames.rows and keys else None
        (names,) = self._trace.ops.columns("name")
        for where, rows in self._trace.ops.batches():
            ops = np.arange(where.start, where.stop)
            used, codes = compacted(rows["inputs"])
            shapes, dtypes, values = zip(*(spell_inputs(keys[code]) for code in used), strict=True)
            yield records.OPS.batch(
                len(rows),
                id=ops + self._first_op,
                parent=_ids(self._links.parents[where], self._first_op),
                self_ns=self._links.self_ns[where],
                input_shapes=text_array(codes, shapes),
                input_dtypes=text_array(codes, dtypes),
                input_values=text_array(codes, values),
                autograd_sequence=_amounts(rows["autograd_sequence"]),
                repeated=bool_array(outermost_alike(ops, self._links.parents, names) != ops),
                **(sources.columns(where) if sources else {}),
                **self._scopes(rows),
            )

    def _overheads(self) -> Iterator[Batch]:
        """Each held up the call around it. A load of kernels is also a range on that call's thread."""
        if not self._trace.overheads.rows:
            return
        threads, starts, durations = self._trace.calls.columns("thread", "start", "duration")
        nesting = Nesting(np.zeros_like(threads), starts, durations)
        for _, rows in self._trace.overheads.batches():
            used, codes = compacted(rows["name"])
            names = [self._names[code] for code in used]
            calls = nesting.enclosing(np.zeros(len(rows), np.int32), rows["start"], rows["duration"])
            calls[np.array([name == "Buffer Flush" for name in names])[codes]] = NONE  # on a thread of its own
            yield records.OVERHEADS.batch(
                len(rows),
                name=text_array(codes, names),
                cause=text_array(codes, list(map(cupti.overhead_cause, names))),
                **self._callers(calls, pick(self._links.call_ops, calls)),
                **self._timed(rows),
            )
            loads = np.array([name in cupti.LOADING for name in names])[codes]
            yield records.RANGES.batch(
                int(loads.sum()),
                name=pick_texts(rows["name"][loads], self._names),
                finished=True,
                pid=self._pid,
                tid=np.append(self._tids, self._trace.outline.tid)[pick(threads, calls[loads])],
                **self._timed(rows[loads]),
            )

    def _syncs(self) -> Iterator[Batch]:
        if not self._trace.syncs.rows:
            return
        (call_names,) = self._trace.calls.columns("name")
        queries = np.flatnonzero(list(map(cupti.is_query, self._names)))
        for _, rows in self._trace.syncs.batches():
            rows = rows[~np.isin(pick(call_names, self._links.calls(rows["correlation"])), queries)]
            # Kineto finds an event only in the context that waits for it.
            place = [self._device_numbers(rows["device"]), rows["context"]]
            yield records.SYNCS.batch(
                len(rows),
                **cupti.sync_columns(rows["kind"], [*place, rows["stream"]], [*place, rows["awaited_stream"]]),
                awaited_call=_ids(self._links.calls(rows["awaited_correlation"]), self._first_call),
                **self._callers(*self._links.origins(rows)),
                **self._timed(rows),
            )

    def _tasks(self) -> Iterator[Batch]:
        collectives = Collectives(self._trace, self._links, self._rank.collectives)
        groups = [entry.group for entry in self._trace.collectives]
        sizes = np.array([entry.size for entry in self._trace.collectives], np.int64)
        (op_names,) = self._trace.ops.columns("name")
        for _, tasks in self._trace.tasks.batches():
            kernels, transfers = tasks[tasks["kind"] == KERNEL], tasks[tasks["kind"] != KERNEL]
            ops, columns = self._device_work(kernels, op_names)
            codes, sequences = collectives.of(kernels, ops)
            yield records.KERNELS.batch(
                len(kernels),
                name=pick_texts(kernels["name"], self._names),
                engine="gpu",
                communication=self._links.communication(kernels),
                group=pick_texts(codes, groups),
                sequence=_amounts(sequences),
                bytes=_amounts(pick(sizes, codes)),
                registers=_amounts(kernels["registers"]),
                shared_memory_bytes=_amounts(kernels["shared_memory"]),
                **{
                    f"{part}_{axis}": int_array(kernels[part][:, index], kernels[part][:, index] > 0)
                    for part in ("grid", "block")
                    for index, axis in enumerate("xyz")
                },
                **columns,
            )
            used, codes = compacted(np.where(transfers["kind"] == FILL, NONE, transfers["name"]))
            names = ["Fill" if code == NONE else self._names[code] for code in used]
            yield records.TRANSFERS.batch(
                len(transfers),
                direction=text_array(codes, [_direction(name) for name in names]),
                host_memory=text_array(codes, [_host_memory(name) for name in names]),
                bytes=_amounts(transfers["size"]),
                **{
                    f"{end}_device": int_array(self._device_numbers(transfers[end]), transfers[end] >= 0)
                    for end in ("source", "destination")
                },
                **self._device_work(transfers, op_names)[1],
            )

    def _device_work(self, tasks: Rows, op_names: Numbers) -> tuple[Numbers, dict[str, Any]]:
        calls, ops = self._links.origins(tasks)
        op_name, op_stack = op_names_and_stacks(ops, self._links.parents, op_names, self._names)
        return ops, {
            **self._timed(tasks),
            **self._callers(calls, ops),
            **cupti.graph_columns(tasks["graph"], tasks["graph_node"]),
            "device": self._device_numbers(tasks["device"]),
            "context": cupti.identifiers(tasks["context"]),
            "stream": tasks["stream"],
            "timing": "device",
            "op_name": op_name,
            "op_stack": op_stack,
        }

    def _device_numbers(self, devices: Integers) -> Integers:
        used, codes = np.unique(devices, return_inverse=True)
        numbers = [self._rank.devices[self._ordinals.get(device, NONE)] for device in used.tolist()]
        return np.array(numbers, np.int64)[codes]

    def _callers(self, calls: Numbers, ops: Numbers) -> dict[str, Any]:
        return {
            "op": _ids(ops, self._first_op),
            "call": _ids(calls, self._first_call),
            "pid": np.append(self._pids, self._pid)[pick(self._links.call_threads, calls)],
        }

    def _memory(self) -> Iterator[Batch]:
        """An event is a block and a sample: the blocks alone would miss all that was allocated before the trace."""
        for where, rows in self._trace.memory.batches():
            ops = _ids(self._links.memory_ops[where], self._first_op)
            if (failed := rows["failed"]).any():
                yield self._failures(rows[failed], ops.filter(failed))
                rows, ops = rows[~failed], ops.filter(~failed)
            yield self._memory_rows(
                rows,
                event=text_array(rows["change"] < 0, ["alloc", "free"]),
                address=int_array(rows["address"], rows["address"] != NONE),
                bytes=np.abs(rows["change"]),
                op=ops,
            )
            samples = rows[rows["allocated"] >= 0]
            # The CPU's allocator caches nothing, and reports 0.
            reserved = int_array(samples["reserved"], (samples["reserved"] >= 0) & (samples["device"] >= 0))
            ops = ops.filter(rows["allocated"] >= 0)
            yield self._memory_rows(
                samples, event="sample", bytes=samples["allocated"], reserved_bytes=reserved, op=ops
            )

    def _failures(self, rows: Rows, ops: pa.Array) -> Batch:
        return records.FAILED_ALLOCATIONS.batch(
            len(rows),
            bytes=_amounts(rows["change"]),
            allocated_bytes=_amounts(rows["allocated"]),
            reserved_bytes=_amounts(np.where(rows["device"] >= 0, rows["reserved"], NONE)),
            op=ops,
            **self._moments(rows),
        )

    def _memory_rows(self, rows: Rows, **columns: Any) -> Batch:
        return records.MEMORY.batch(len(rows), allocator="pytorch", **self._moments(rows), **columns)

    def _moments(self, rows: Rows) -> dict[str, Any]:
        used, codes = np.unique(rows["device"], return_inverse=True)
        return {
            "start_ns": rows["start"] + self._base_ns,
            "duration_ns": 0,
            "device": np.array([self._rank.devices[max(device, NONE)] for device in used.tolist()], np.int64)[codes],
            "rank_id": self._rank.number,
            "pid": self._pids[rows["thread"]],
        }

    def _step_rows(self) -> Iterator[Batch]:
        first_number, labelled = self._rank.optimizer_steps, labelled_ranges(self._trace, self._base_ns)
        inferred = optimizer_steps(self._trace, first_number) if labelled or not self._steps else []
        if labelled and not inferred:
            for pid, ranges in labelled.items():
                columns = LabelledSteps(first_number).follow(ranges, final=True)
                self._rank.optimizer_steps = max(self._rank.optimizer_steps, columns["step"][-1] + 1)
                yield records.STEPS.batch(len(columns["step"]), **columns, rank_id=self._rank.number, pid=pid)
            return
        steps = self._steps or inferred
        numbers, starts, durations, pids = np.array(steps, np.int64).reshape(-1, 4).T
        self._rank.optimizer_steps = int(numbers.max(initial=self._rank.optimizer_steps - 1)) + 1
        yield records.STEPS.batch(
            len(steps),
            step=numbers,
            start_ns=starts + self._base_ns,
            duration_ns=durations,
            source="profiler" if self._steps else "optimizer",
            rank_id=self._rank.number,
            pid=pids,
        )


def _peers(trace: Gathered) -> Iterator[Integers]:
    return (np.unique(rows[end]) for _, rows in trace.tasks.batches() for end in ("source", "destination"))


def _ids(rows: Numbers, first_id: int) -> pa.Array:
    return int_array(rows.astype(np.int64) + first_id, rows != NONE)


def _amounts(values: Numbers) -> pa.Array:
    return int_array(values, values >= 0)


def _host_memory(name: str) -> str | None:
    return next((kind for kind in ("pageable", "pinned") if kind.title() in name), None)


def _direction(name: str) -> str:
    if name.startswith(("Memset", "Fill")):
        return "fill"
    found = _COPY.search(name)
    sides = [_SIDES.get(side[0]) for side in found.groups() if side] if found else [None]
    return "unknown" if None in sides else "peer_to_peer" if "peer" in sides else f"{sides[0]}_to_{sides[1]}"
