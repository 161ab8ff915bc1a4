"""Reads one export: NVTX ranges first, then runtime calls, then the device's work, which refers to both."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from optap.collectors.importers.limits import Codes
from optap.collectors.importers.nsys.database import UNNAMED, Chunk, Export
from optap.collectors.importers.nsys.hardware import Hardware
from optap.collectors.importers.parsing.host_ops import HostOps, Intervals, profiler_steps
from optap.collectors.importers.parsing.runs import ABSENT, Lookup, Run, communicates, optional, possible
from optap.frameworks.framework import Role
from optap.frameworks.ops import has_role, step_number
from optap.records import KERNELS, MEMORY, RANGES, RUNTIME_CALLS, TRANSFERS, Batch
from optap.util.arrays import Integers, text_array

_CUPTI = "CUPTI_ACTIVITY_KIND_"
_WORK = ("start end deviceId", "streamId correlationId globalPid ")
_SIZES = {f"{part}_{axis}": f"{part}{axis.upper()}" for part in ("grid", "block") for axis in "xyz"}
_RANGE_EVENTS = (59, 60, 70, 71)  # push/pop and start/end, from the API and from NVTXT files
_DIRECTIONS = {
    **dict.fromkeys((1, 3, 11), "host_to_device"),
    **dict.fromkeys((2, 4, 12), "device_to_host"),
    **dict.fromkeys((5, 6, 7, 8), "device_to_device"),
    **dict.fromkeys((10, 13), "peer_to_peer"),
    9: "host_to_host",
}
_LOADING = {"FUNCTION_LOADING": "Lazy Function Loading", "MODULE_LOADING": "Runtime Triggered Module Loading"}
_ALLOCATORS = {2: "device", 3: "array", 4: "managed"}
_EPOCH_FROM_NS = 10**18  # times are this large only if nsys export has normalized them

# How torch.autograd.profiler.emit_nvtx names an op.
_TORCH_OP = re.compile(r"(.+?)(?=, (?:seq|op_id) = \d)(?:, seq = (\d{1,18}))?", re.DOTALL)
_SHAPES = re.compile(r", sizes = (\[[][\d, -]*\])")
_API_VERSION = re.compile(r"_v\d{4,}$")


class Reader:
    def __init__(self, export: Export, run: Run) -> None:
        self._export, self._run = export, run
        self._call_ids, self._call_ops = Lookup(), Lookup()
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
        yield from self._loads()
        yield from self._calls()
        yield from self._kernels()
        yield from self._graphs()
        yield from self._transfers()
        yield from self._memory()

    def _ranges_and_ops(self) -> Iterator[Batch]:
        codes: Codes[str] = self._run.context.codes("op names and shapes")
        parts = [np.empty((len(Intervals._fields) + 2, 0), np.int64)]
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
        intervals, texts_by_code = Intervals(*columns), list(codes)
        is_op = ~np.array([has_role(name, Role.ANNOTATION) for name in texts_by_code], np.bool_)[intervals.names]
        yield from profiler_steps(self._run, texts_by_code, intervals.take(~is_op))
        self._ops = HostOps(self._run, texts_by_code, intervals.take(is_op))
        yield from self._ops.batches(sequences[is_op], {"input_shapes": shapes[is_op]})

    def _loads(self) -> Iterator[Batch]:
        """The loading of kernels, as ranges. The rest of the overhead is the profiler's own."""
        kinds = {
            kind: name
            for chunk in self._export.chunks("ENUM_CUPTI_OVERHEAD_TYPE", "", "id name")
            for kind, symbol in zip(chunk.values("id"), chunk.values("name"), strict=True)
            for ending, name in _LOADING.items()
            if str(symbol).endswith(ending)
        }
        for chunk in self._export.chunks(f"{_CUPTI}OVERHEAD", "", "start end overheadType globalTid") if kinds else ():
            types = chunk.integers("overheadType")
            rows = np.flatnonzero(np.isin(types, list(kinds)))
            starts, durations, pids, tids = (column[rows] for column in (*self._times(chunk), *_thread(chunk)))
            names = [kinds[kind] for kind in types[rows].tolist()]
            yield from self._run.rows(RANGES, starts, durations, name=names, finished=True, pid=pids, tid=tids)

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
            for chunk in self._work(table, *spellings, *_SIZES.values()):
                ids = chunk.integers(spellings[0])
                for column in spellings[1:]:
                    ids = np.where(ids == ABSENT, chunk.integers(column), ids)
                sizes = {name: optional(chunk.integers(column)) for name, column in _SIZES.items()}
                yield from self._kernel_rows(chunk, self._export.names(ids), sizes)

    def _graphs(self) -> Iterator[Batch]:
        for chunk in self._work(f"{_CUPTI}GRAPH_TRACE", "graphId"):
            self._run.context.warn(
                f"{self._export.path} times each CUDA graph as a whole, so each launch is one kernel row: "
                "profile with --cuda-graph-trace=node to see inside"
            )
            graphs, rows = np.unique(chunk.integers("graphId", 0), return_inverse=True)
            yield from self._kernel_rows(chunk, text_array(rows, [f"CUDA graph {graph}" for graph in graphs]), {})

    def _kernel_rows(self, chunk: Chunk, names: pa.Array, sizes: dict[str, pa.Array]) -> Iterator[Batch]:
        columns = {"name": names, "engine": "gpu", "communication": communicates(names), **sizes}
        return self._run.rows(KERNELS, *self._times(chunk), **columns, **self._device_work(chunk))

    def _transfers(self) -> Iterator[Batch]:
        for table in (f"{_CUPTI}MEMCPY", f"{_CUPTI}MEMSET"):
            for chunk in self._work(table, "bytes", "copyKind", "srcKind", "dstKind"):
                sides = zip(chunk.values("srcKind"), chunk.values("dstKind"), strict=True)
                directions = [_DIRECTIONS.get(kind, "unknown") for kind in chunk.values("copyKind")]
                yield from self._run.rows(
                    TRANSFERS,
                    *self._times(chunk),
                    direction="fill" if table.endswith("MEMSET") else directions,
                    host_memory=["pageable" if 0 in kinds else "pinned" if 1 in kinds else None for kinds in sides],
                    bytes=optional(chunk.integers("bytes")),
                    **self._device_work(chunk),
                )

    def _memory(self) -> Iterator[Batch]:
        required, others = "start deviceId memKind memoryOperationType", "globalPid correlationId address bytes"
        for chunk in self._export.chunks("CUDA_GPU_MEMORY_USAGE_EVENTS", required, others):
            kinds, pids = chunk.integers("memKind"), _pids(chunk.integers("globalPid", 0))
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

    def _work(self, table: str, *columns: str) -> Iterator[Chunk]:
        return self._export.chunks(table, _WORK[0], _WORK[1] + " ".join(columns))

    def _device_work(self, chunk: Chunk) -> dict[str, Any]:
        pids = _pids(chunk.integers("globalPid", 0))
        launches = _launches(chunk, pids)
        return {
            "device": self._run.devices(pids, chunk.integers("deviceId", 0)),
            "stream": chunk.integers("streamId", 0),
            "call": optional(self._call_ids.get(launches)),
            **self._ops.origin(self._call_ops.get(launches)),
            "timing": "device",
            "pid": pids,
        }

    def _times(self, chunk: Chunk) -> tuple[Integers, Integers]:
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
    return codes[name] if step_number(name) is not None else ABSENT, ABSENT, ABSENT


def _pids(global_ids: Integers) -> Integers:
    """A global id packs the machine, then 24 bits of process, then 24 bits of thread."""
    return global_ids >> 24 & 0xFFFFFF


def _thread(chunk: Chunk) -> tuple[Integers, Integers]:
    global_ids = chunk.integers("globalTid", 0)
    return _pids(global_ids), global_ids & 0xFFFFFF


def _launches(chunk: Chunk, pids: Integers) -> Integers:
    """Each process counts its correlation ids from one."""
    return pids << 32 | chunk.integers("correlationId", 0) & 0xFFFFFFFF
