"""Reads one export: NVTX ranges first, then runtime calls, then the device's work, which refers to both."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from optap.collectors.importers import cupti
from optap.collectors.importers.limits import Codes
from optap.collectors.importers.nsys.database import UNNAMED, Export, TableRows, process_ids
from optap.collectors.importers.nsys.events import RecordedEvents
from optap.collectors.importers.nsys.hardware import Hardware
from optap.collectors.importers.parsing.host_ops import HostEvents, HostOps, profiler_steps
from optap.collectors.importers.parsing.runs import ABSENT, Lookup, Run, communicates, optional, possible
from optap.frameworks.framework import Role
from optap.frameworks.ops import has_role, step_number
from optap.frameworks.serving import step_label
from optap.records import KERNELS, MEMORY, OVERHEADS, RANGES, RUNTIME_CALLS, SYNCS, TRANSFERS, Batch
from optap.util.arrays import Integers, int_array, text_array

_CUPTI = "CUPTI_ACTIVITY_KIND_"
_WORK = ("start end deviceId", "contextId streamId correlationId globalPid graphId graphNodeId ")
_SIZES = {f"{part}_{axis}": f"{part}{axis.upper()}" for part in ("grid", "block") for axis in "xyz"}
_RESOURCES = ("registersPerThread", "staticSharedMemory", "dynamicSharedMemory")
_ENDS = {"source_device": "srcDeviceId", "destination_device": "dstDeviceId"}
_RANGE_EVENTS = (59, 60, 70, 71)  # push/pop and start/end, from the API and from NVTXT files
_PEER_COPIES = (10, 13)
_DIRECTIONS = {
    **dict.fromkeys((1, 3, 11), "host_to_device"),
    **dict.fromkeys((2, 4, 12), "device_to_host"),
    **dict.fromkeys((5, 6, 7, 8), "device_to_device"),
    **dict.fromkeys(_PEER_COPIES, "peer_to_peer"),
    9: "host_to_host",
}
_LOADING = {"FUNCTION_LOADING": cupti.FUNCTION_LOADING, "MODULE_LOADING": cupti.MODULE_LOADING}
_ALLOCATORS = {2: "device", 3: "array", 4: "managed"}
_EPOCH_FROM_NS = 10**18  # times are this large only if nsys export has normalized them

# How torch.autograd.profiler.emit_nvtx names an op.
_TORCH_OP = re.compile(r"(.+?)(?=, (?:seq|op_id) = \d)(?:, seq = (\d{1,18}))?", re.DOTALL)
_SHAPES = re.compile(r", sizes = (\[[][\d, -]*\])")
_API_VERSION = re.compile(r"_v\d{4,}$")


class NsysReader:
    def __init__(self, export: Export, run: Run) -> None:
        self._export, self._run = export, run
        self._call_ids, self._call_ops, self._queries = Lookup(), Lookup(), Lookup()
        self._context_devices = Lookup()
        self._epoch_ns = 0
        for chunk in export.chunks("TARGET_INFO_SESSION_START_TIME", "", "utcEpochNs"):
            self._epoch_ns = int(chunk.integers("utcEpochNs", 0)[0])
        for chunk in export.chunks("TARGET_INFO_SYSTEM_ENV", "", "name value"):
            settings = dict(zip(chunk.values("name"), chunk.values("value"), strict=True))
            run.host = str(settings.get("Hostname") or run.host)
        run.describe = Hardware(export).describe

    def read(self) -> Iterator[Batch]:
        if not any(table.startswith(_CUPTI) or table == "NVTX_EVENTS" for table in self._export.tables):
            self._run.context.warn(f"{self._export.path} has no CUDA or NVTX events: profile with --trace=cuda,nvtx")
        yield from self._ranges_and_ops()
        yield from self._calls()
        yield from self._overheads()
        yield from self._kernels()
        yield from self._graphs()
        yield from self._transfers()
        yield from self._syncs()
        yield from self._memory()

    def _ranges_and_ops(self) -> Iterator[Batch]:
        codes: Codes[str] = self._run.context.codes("op names and shapes")
        parts = [np.empty((len(HostEvents._fields) + 2, 0), np.int64)]
        for chunk in self._export.chunks("NVTX_EVENTS", "start end", "eventType text textId globalTid"):
            text_ids, kinds, ends = chunk.integers("textId"), chunk.integers("eventType"), chunk.integers("end")
            rows = np.flatnonzero(np.isin(kinds, _RANGE_EVENTS) | ((kinds == ABSENT) & (ends != ABSENT)))
            registered, texts = self._export.strings(text_ids), chunk.values("text")
            own: Codes[str] = self._run.context.codes("names")
            places = own.of([str(texts[row] or registered.get(text_ids[row], UNNAMED)) for row in rows.tolist()])
            names = text_array(places, list(own))
            starts, durations = (times[rows] for times in self._times(chunk))
            finished = ends[rows] != ABSENT
            durations = np.where(finished, durations, 0)
            pids, tids = (part[rows] for part in _thread(chunk))
            yield from self._run.rows(RANGES, starts, durations, name=names, finished=finished, pid=pids, tid=tids)

            ops = np.array([_torch_op(name, codes) for name in own], np.int64).reshape(-1, 3)[places]
            keep = (ops[:, 0] != ABSENT) & finished & possible(starts, durations)
            parts.append(np.stack([ops[:, 0], pids, tids, starts, durations, *ops[:, 1:].T])[:, keep])
        *columns, sequences, shapes = np.concatenate(parts, axis=1)
        del parts
        intervals, texts_by_code = HostEvents(*columns), list(codes)
        is_op = ~np.array([has_role(name, Role.ANNOTATION) for name in texts_by_code], np.bool_)[intervals.names]
        yield from profiler_steps(self._run, texts_by_code, intervals.take(~is_op))
        self._ops = HostOps(self._run, texts_by_code, intervals.take(is_op))
        yield from self._ops.batches(sequences[is_op], {"input_shapes": shapes[is_op]})

    def _overheads(self) -> Iterator[Batch]:
        """The loading of kernels is a range too."""
        loading = {
            kind: name
            for chunk in self._export.chunks("ENUM_CUPTI_OVERHEAD_TYPE", "", "id name")
            for kind, symbol in zip(chunk.values("id"), chunk.values("name"), strict=True)
            for ending, name in _LOADING.items()
            if str(symbol).endswith(ending)
        }
        columns = "start end overheadType globalTid correlationId nameId"
        for chunk in self._export.chunks(f"{_CUPTI}OVERHEAD", "", columns):
            types, stated = chunk.integers("overheadType"), self._export.names(chunk.integers("nameId")).to_pylist()
            names = [loading.get(kind, name) for kind, name in zip(types.tolist(), stated, strict=True)]
            causes = {name: cupti.overhead_cause(name) for name in set(names)}
            (starts, durations), (pids, tids) = self._times(chunk), _thread(chunk)
            described = {"name": names, "cause": [causes[name] for name in names]}
            yield from self._run.rows(OVERHEADS, starts, durations, **described, **self._callers(chunk, pids), pid=pids)
            rows = np.flatnonzero(np.isin(types, list(loading)) & possible(starts, durations))
            names, thread = [names[row] for row in rows.tolist()], {"pid": pids[rows], "tid": tids[rows]}
            yield from self._run.rows(RANGES, starts[rows], durations[rows], name=names, finished=True, **thread)

    def _syncs(self) -> Iterator[Batch]:
        events = RecordedEvents(self._export)
        columns = "start end syncType deviceId contextId streamId eventId correlationId globalPid"
        for chunk in self._export.chunks(f"{_CUPTI}SYNCHRONIZATION", "", columns):
            launches = _launches(chunk, chunk.pids())
            waits = np.isin(chunk.integers("syncType"), cupti.SYNC_TYPES) & (self._queries.get(launches) == ABSENT)
            chunk = chunk.only(waits)
            pids, contexts = chunk.pids(), chunk.integers("contextId")
            devices = self._ordinals(pids, contexts, chunk.integers("deviceId", 0))
            correlations, event_devices, event_contexts, event_streams = events.awaited_by(chunk)
            event_devices = self._ordinals(pids, event_contexts, np.where(event_devices < 0, devices, event_devices))
            own = [self._run.devices(pids, devices), contexts, chunk.integers("streamId")]
            recorded = [self._run.devices(pids, event_devices), event_contexts, event_streams]
            yield from self._run.rows(
                SYNCS,
                *self._times(chunk),
                **cupti.sync_columns(chunk.integers("syncType"), own, recorded),
                awaited_call=optional(self._call_ids.get(pids << 32 | np.maximum(correlations, 0))),
                **self._callers(chunk, pids),
                pid=pids,
            )

    def _ordinals(self, pids: Integers, contexts: Integers, stated: Integers) -> Integers:
        """Nsight Systems may state device 0 for the syncs of any context, so that context's tasks decide."""
        found = self._context_devices.get(pids << 32 | contexts & 0xFFFFFFFF)
        return np.where(found == ABSENT, stated, found)

    def _callers(self, chunk: TableRows, pids: Integers) -> dict[str, pa.Array]:
        launches = _launches(chunk, pids)
        return {"call": optional(self._call_ids.get(launches)), "op": self._ops.ids(self._call_ops.get(launches))}

    def _calls(self) -> Iterator[Batch]:
        for table in (f"{_CUPTI}RUNTIME", f"{_CUPTI}DRIVER"):
            for chunk in self._export.chunks(table, "start end nameId", "globalTid correlationId returnValue"):
                starts, durations = self._times(chunk)
                pids, tids = _thread(chunk)
                ids, ops = self._run.new_ids(len(starts)), self._ops.around(pids, tids, starts, durations)
                linked = possible(starts, durations) & (chunk.integers("correlationId") > 0)
                launches = _launches(chunk, pids)[linked]
                self._call_ids.add(launches, ids[linked])
                self._call_ops.add(launches, ops[linked])
                names = self._export.names(chunk.integers("nameId"))
                bare = [_API_VERSION.sub("", name) for name in names.dictionary.to_pylist()]
                queries = launches[np.array(list(map(cupti.is_query, bare)))[names.indices.to_numpy()][linked]]
                self._queries.add(queries, queries)
                yield from self._run.rows(
                    RUNTIME_CALLS,
                    starts,
                    durations,
                    id=ids,
                    name=text_array(names.indices.to_numpy(), bare),
                    op=self._ops.ids(ops),
                    status=optional(chunk.integers("returnValue")),
                    finished=True,
                    pid=pids,
                    tid=tids,
                )

    def _kernels(self) -> Iterator[Batch]:
        spellings = ("demangledName", "shortName", "mangledName", "name")  # fullest first
        for table in (f"{_CUPTI}KERNEL", f"{_CUPTI}CONCURRENT_KERNEL"):
            for chunk in self._work(table, *spellings, *_SIZES.values(), *_RESOURCES):
                ids = chunk.integers(spellings[0])
                for column in spellings[1:]:
                    ids = np.where(ids == ABSENT, chunk.integers(column), ids)
                sizes = {name: optional(chunk.integers(column)) for name, column in _SIZES.items()}
                registers, static, dynamic = map(chunk.integers, _RESOURCES)
                sizes["registers"] = optional(registers)
                sizes["shared_memory_bytes"] = int_array(static + dynamic, (static >= 0) & (dynamic >= 0))
                yield from self._kernel_rows(chunk, self._export.names(ids), sizes)

    def _graphs(self) -> Iterator[Batch]:
        for chunk in self._work(f"{_CUPTI}GRAPH_TRACE"):
            self._run.context.warn(
                f"{self._export.path} times each CUDA graph as a whole, so each launch is one kernel row: "
                "profile with --cuda-graph-trace=node to see inside"
            )
            graphs, rows = np.unique(chunk.integers("graphId", 0), return_inverse=True)
            yield from self._kernel_rows(chunk, text_array(rows, [f"CUDA graph {graph}" for graph in graphs]), {})

    def _kernel_rows(self, chunk: TableRows, names: pa.Array, sizes: dict[str, pa.Array]) -> Iterator[Batch]:
        columns = {"name": names, "engine": "gpu", "communication": communicates(names), **sizes}
        return self._run.rows(KERNELS, *self._times(chunk), **columns, **self._device_work(chunk))

    def _transfers(self) -> Iterator[Batch]:
        for table in (f"{_CUPTI}MEMCPY", f"{_CUPTI}MEMSET"):
            for chunk in self._work(table, "bytes", "copyKind", "srcKind", "dstKind", *_ENDS.values()):
                sides = zip(chunk.values("srcKind"), chunk.values("dstKind"), strict=True)
                directions = [_DIRECTIONS.get(kind, "unknown") for kind in chunk.values("copyKind")]
                yield from self._run.rows(
                    TRANSFERS,
                    *self._times(chunk),
                    direction="fill" if table.endswith("MEMSET") else directions,
                    host_memory=["pageable" if 0 in kinds else "pinned" if 1 in kinds else None for kinds in sides],
                    bytes=optional(chunk.integers("bytes")),
                    **{name: self._peers(chunk, column) for name, column in _ENDS.items()},
                    **self._device_work(chunk),
                )

    def _peers(self, chunk: TableRows, column: str) -> pa.Array:
        ends = chunk.integers(column).copy()
        is_known = np.isin(chunk.integers("copyKind"), _PEER_COPIES) & (ends >= 0)
        ends[is_known] = self._run.devices(chunk.pids()[is_known], ends[is_known])
        return int_array(ends, is_known)

    def _memory(self) -> Iterator[Batch]:
        required, others = "start deviceId memKind memoryOperationType", "globalPid correlationId address bytes"
        for chunk in self._export.chunks("CUDA_GPU_MEMORY_USAGE_EVENTS", required, others):
            kinds, pids = chunk.integers("memKind"), chunk.pids()
            rows = np.flatnonzero(np.isin(kinds, list(_ALLOCATORS)))
            yield from self._run.rows(
                MEMORY,
                self._since_epoch(chunk.integers("start"))[rows],
                np.zeros(len(rows), np.int64),
                event=text_array(chunk.integers("memoryOperationType")[rows] != 0, ["alloc", "free"]),
                address=optional(chunk.integers("address")[rows]),
                bytes=optional(chunk.integers("bytes")[rows]),
                allocator=[_ALLOCATORS[kind] for kind in kinds[rows]],
                device=self._run.devices(pids[rows], chunk.integers("deviceId", 0)[rows]),
                op=self._ops.ids(self._call_ops.get(_launches(chunk, pids)[rows])),
                pid=pids[rows],
            )

    def _work(self, table: str, *columns: str) -> Iterator[TableRows]:
        return self._export.chunks(table, _WORK[0], _WORK[1] + " ".join(columns))

    def _device_work(self, chunk: TableRows) -> dict[str, Any]:
        pids = chunk.pids()
        launches = _launches(chunk, pids)
        contexts, devices = chunk.integers("contextId"), chunk.integers("deviceId", 0)
        keys, firsts = np.unique((pids << 32 | contexts)[contexts > 0], return_index=True)
        self._context_devices.add(keys, devices[contexts > 0][firsts])
        return {
            "device": self._run.devices(pids, devices),
            "context": cupti.identifiers(contexts),
            **cupti.graph_columns(chunk.integers("graphId"), chunk.integers("graphNodeId")),
            "stream": chunk.integers("streamId", 0),
            "call": optional(self._call_ids.get(launches)),
            **self._ops.origin(self._call_ops.get(launches)),
            "timing": "device",
            "pid": pids,
        }

    def _times(self, chunk: TableRows) -> tuple[Integers, Integers]:
        """A time that is missing, or zero at both ends, was never collected and makes the row impossible."""
        starts, ends = chunk.integers("start"), chunk.integers("end")
        missing = (starts == ABSENT) | (ends == ABSENT) | ((starts == 0) & (ends == 0))
        return self._since_epoch(starts), np.where(missing, -1, ends - starts)

    def _since_epoch(self, times: Integers) -> Integers:
        return np.where(times < _EPOCH_FROM_NS, times + self._epoch_ns, times)


def _torch_op(name: str, codes: Codes[str]) -> tuple[int, int, int]:
    """For the op or step that a range stands for: its name's code, its autograd sequence and its shapes' code."""
    if found := _TORCH_OP.match(name):
        shapes = _SHAPES.search(name)
        return codes[found[1]], int(found[2] or ABSENT), codes[shapes[1]] if shapes else ABSENT
    return codes[name] if step_number(name) is not None or step_label(name) else ABSENT, ABSENT, ABSENT


def _thread(chunk: TableRows) -> tuple[Integers, Integers]:
    global_ids = chunk.integers("globalTid", 0)
    return process_ids(global_ids), global_ids & 0xFFFFFF


def _launches(chunk: TableRows, pids: Integers) -> Integers:
    """Each process counts its correlation ids from one."""
    return pids << 32 | chunk.integers("correlationId", 0) & 0xFFFFFFFF
