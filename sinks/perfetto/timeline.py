"""A session as Trace Event JSON.

Categories and a few args are spelled as PyTorch spells them, for the tools that read its traces. The other args are
the row's own columns, from which the importer restores the frames.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from optap.analysis.windows import Windows
from optap.frameworks.pytorch import STEP_PREFIX
from optap.query.filters import PROCESS, THREAD
from optap.query.query import Query
from optap.records import (
    DEVICES,
    FRAMES,
    KERNELS,
    MEMORY,
    METRICS,
    OPS,
    RANGES,
    RUNTIME_CALLS,
    SAMPLES,
    STEPS,
    TRANSFERS,
    Frame,
)
from optap.reports.path import path_marks
from optap.schema import OwnTrack
from optap.sinks.perfetto.counters import counters
from optap.sinks.perfetto.spelling import Part, concatenated, joined, members, microseconds, value
from optap.sinks.perfetto.stacks import FlameChart
from optap.sinks.perfetto.tracks import Tracks
from optap.util.arrays import Integers, bounded_slices, text_array

VERSION = 1

_BATCH_ROWS = 1 << 15
_OUTSIDE_ARGS = ("name", "start_ns", "duration_ns", "rank_id")
_TRANSFER_NAMES = {
    "host_to_host": "Memcpy HtoH",
    "host_to_device": "Memcpy HtoD",
    "device_to_host": "Memcpy DtoH",
    "device_to_device": "Memcpy DtoD",
    "peer_to_peer": "Memcpy PtoP",
    "fill": "Memset",
}


def write_timeline(query: Query, file: IO[bytes]) -> None:
    timeline = _TraceWriter(query)
    # A member to a line, because HolisticTraceAnalysis looks for the rank line by line.
    header = "".join(f"{json.dumps(key)}: {json.dumps(member)},\n" for key, member in timeline.header().items())
    file.write(f'{{\n{header}"traceEvents": ['.encode())
    skipped = 1  # every event starts with a comma, which the first must not have
    for events in timeline.events():
        if (text := concatenated(events)).size:
            file.write(memoryview(text)[skipped:])
            skipped = 0
    file.write(b"\n]}\n")


class _TraceWriter:
    def __init__(self, query: Query) -> None:
        self._query, self._origin_ns = query, _origin_ns(query)
        self._devices = query.table(DEVICES).sort_by("device").to_pylist()
        self._tracks = Tracks(self._devices)
        tasks = (rows for frame in (KERNELS, TRANSFERS) for rows in query.scan(frame, ["call", "op"]))
        launchers = [np.unique(_launchers(rows).drop_null().to_numpy()) for rows in tasks]
        self._launchers = np.unique(np.concatenate([[-1], *launchers]))
        self._flow_started = np.zeros(len(self._launchers), np.bool_)
        self._ranks_with_step_ranges: set[int] = set()

    def header(self) -> dict[str, Any]:
        ranks: set[int] = set()
        last_id = 0
        for frame in FRAMES.values():
            ids = [column.name for column in frame.columns if column.refers_to == "id"]
            for rows in self._query.scan(frame, ["rank_id", *ids]):
                found = pc.unique(rows["rank_id"]).to_pylist()
                ranks.update(rank for rank in found if rank >= 0 or frame is not METRICS)  # as of a shell
                last_id = max([last_id, *(pc.max(rows[name]).as_py() or 0 for name in ids)])
        info = self._query.info
        return {
            "optap": {
                "version": VERSION,
                "last_id": last_id,
                "ranks": sorted(ranks),
                "world_size": info.world_size,
                "finished": info.finished,
                "dropped": info.dropped,
                "invalid": info.invalid,
                "warnings": info.all_warnings,
                "devices": self._devices,
            },
            "schemaVersion": 1,
            **({"distributedInfo": {"rank": min(ranks)}} if len(ranks) == 1 else {}),
            "displayTimeUnit": "ns",
            "baseTimeNanoseconds": self._origin_ns,
        }

    def events(self) -> Iterator[pa.Array]:
        tracks = self._tracks
        for _, rows, where in self._placed([RANGES], THREAD, partial(tracks.beside_threads, "ranges")):
            marks_step = pc.starts_with(rows["name"].cast(pa.string()), STEP_PREFIX)
            self._ranks_with_step_ranges.update(pc.unique(rows["rank_id"].filter(marks_step)).to_pylist())
            yield _slices(rows, '"user_annotation"', value(rows["name"]), where)
        if (rows := self._query.with_unrecorded_steps().table(STEPS).unify_dictionaries()).num_rows:
            # Other tools find steps by this name, and must find each once.
            marked = np.isin(rows["rank_id"].to_numpy(), list(self._ranks_with_step_ranges))
            prefixes = pa.array(np.where(marked, '"Step ', f'"{STEP_PREFIX}').tolist(), pa.large_string())
            where = self._where(rows, *tracks.beside_threads("steps", rows.drop_columns("tid")))
            yield _slices(rows, '"step"', joined(prefixes, value(rows["step"]), '"'), where)
        if (rows := Windows(self._query).since(self._origin_ns)).num_rows:
            where = self._where(rows, *tracks.beside_threads("recording; paused in between", rows))
            yield _slices(rows, '"window"', '"Recording"', where)
        if len(marks := path_marks(self._query)):
            rows = pa.table({name: pa.array(marks[name]) for name in ("name", "start_ns", "duration_ns", *PROCESS)})
            where = self._where(rows, *tracks.beside_threads("critical path", rows))
            yield _slices(rows, '"critical_path"', value(rows["name"]), where)
        for frame, rows, where in self._placed([OPS, RUNTIME_CALLS], THREAD, tracks.threads):
            yield from self._host_work(frame, rows, where)
        for frame, rows, where in self._placed([KERNELS, TRANSFERS], ["device", "context", "stream"], tracks.streams):
            yield from self._device_work(frame, rows, where)
        for frame in FRAMES.values():
            if track := frame.track:
                yield from self._own_track(frame, track)
        for _, rows, where in self._placed([MEMORY], PROCESS, partial(tracks.beside_threads, "memory")):
            yield from self._memory(rows, where)
        for table in self._query.scan(METRICS):
            for batch in bounded_slices(table, _BATCH_ROWS):
                yield from self._metrics(batch.unify_dictionaries().combine_chunks())
        yield pa.array([f",\n{json.dumps(event)}" for event in tracks.metadata_events()], pa.large_string())

    def _own_track(self, frame: Frame, track: OwnTrack) -> Iterator[pa.Array]:
        keys, chart = THREAD if "tid" in frame.schema.names else PROCESS, FlameChart(self._tracks, self._origin_ns)
        for _, rows, where in self._placed([frame], keys, partial(self._tracks.beside_threads, track.title)):
            if frame is SAMPLES:
                calls, rows = chart.add(rows)
                yield calls
            label = value(rows[track.label])
            if not pa.types.is_dictionary(rows[track.label].type):
                label = joined(f'"{track.label} ', label, '"')
            yield _slices(rows, f'"{track.category}"', label, where)
        yield chart.finish()

    def _placed(
        self, frames: Sequence[Frame], keys: Sequence[str], place: Callable[[pa.Table], tuple[Integers, Integers]]
    ) -> Iterator[tuple[Frame, pa.Table, pa.Array]]:
        """A few rows at a time, with where they go. That is settled for a whole time slice of these frames at once."""
        for time_slice in self._query.time_slices(frames):
            outlines = [it for frame in frames for it in time_slice.own.scan(frame, [*keys, "start_ns", "duration_ns"])]
            if not any(outlines):
                continue
            places = np.array(place(pa.concat_tables(outlines)))
            for frame in frames:
                for table in time_slice.own.scan(frame, frame.schema.names):
                    for batch in bounded_slices(table, _BATCH_ROWS):
                        rows = batch.unify_dictionaries().combine_chunks()
                        (pids, tids), places = np.split(places, [rows.num_rows], axis=1)
                        yield frame, rows, self._where(rows, pids, tids)

    def _where(self, rows: pa.Table, pids: Integers, tids: Integers) -> pa.Array:
        times = microseconds(rows["start_ns"].to_numpy() - self._origin_ns)
        return joined(',"pid":', value(pids), ',"tid":', value(tids), ',"ts":', times)

    def _host_work(self, frame: Frame, rows: pa.Table, where: pa.Array) -> Iterator[pa.Array]:
        if frame is OPS:
            category, aliases = '"cpu_op"', members([("External id", rows["id"])])
            aliases.append(joined(',"Input Dims":', _json_lists(rows["input_shapes"])).fill_null(""))
        else:
            category, aliases = '"cuda_runtime"', members([("External id", rows["op"]), ("correlation", rows["id"])])
        yield _slices(rows, category, value(rows["name"]), where, *aliases)
        ids = rows["id"].to_numpy()
        places = np.searchsorted(self._launchers, ids, "right") - 1
        launches = self._launchers[places] == ids
        self._flow_started[places[launches]] = True
        yield _flows('"s"', rows["id"], where).filter(launches)

    def _device_work(self, frame: Frame, rows: pa.Table, where: pa.Array) -> Iterator[pa.Array]:
        aliases = members([("External id", rows["op"]), ("correlation", rows["call"])])
        if frame is KERNELS:
            yield _slices(rows, '"kernel"', value(rows["name"]), where, *aliases)
        else:
            nanoseconds = pc.if_else(pc.greater(rows["duration_ns"], 0), rows["duration_ns"], None)
            rates = pc.divide(rows["bytes"].cast(pa.float64(), safe=False), nanoseconds.cast(pa.float64(), safe=False))
            aliases += members([("memory bandwidth (GB/s)", rates)])
            directions = rows["direction"].chunk(0)
            codes = directions.indices.to_numpy()
            names = [_TRANSFER_NAMES.get(direction, "Memcpy") for direction in directions.dictionary.to_pylist()]
            categories = text_array(codes, ["gpu_memset" if name == "Memset" else "gpu_memcpy" for name in names])
            yield _slices(rows, value(categories), value(text_array(codes, names)), where, *aliases)
        launchers = _launchers(rows)
        started = self._flow_started[np.searchsorted(self._launchers, launchers.fill_null(-1).to_numpy())]
        yield _flows('"f","bp":"e"', launchers, where).filter(started)

    def _memory(self, rows: pa.Table, where: pa.Array) -> Iterator[pa.Array]:
        yield joined(',\n{"ph":"i","s":"t","cat":"cpu_instant_event","name":"[memory]"', where, *_args(rows))
        samples = rows.filter(pc.equal(rows["event"].cast(pa.string()), "sample"))
        if samples.num_rows:
            pids = self._tracks.devices(samples)
            name, where = value(samples["allocator"]).fill_null('"memory"'), self._where(samples, pids, pids * 0)
            levels = (
                ',"args":{"allocated":',
                value(samples["bytes"]),
                *members([("reserved", samples["reserved_bytes"])]),
            )
            yield joined(',\n{"ph":"C","name":', name, where, *levels, "}}")

    def _metrics(self, rows: pa.Table) -> Iterator[pa.Array]:
        """Each row whole, and its figures as counters of its GPU or its process."""
        moments = rows.append_column("duration_ns", pa.repeat(0, rows.num_rows))
        pids, tids = self._tracks.beside_threads("metrics", moments)
        where = self._where(rows, pids, tids)
        yield joined(',\n{"ph":"i","s":"t","cat":"metrics","name":"[metrics]"', where, *_args(rows))
        if (of_gpu := rows["device"].is_valid().to_numpy()).any():
            pids[of_gpu] = self._tracks.devices(rows.filter(of_gpu))
        yield from counters(rows, self._where(rows, pids, pids * 0))


def _origin_ns(query: Query) -> int:
    """The first moment of any rank, so that files of a rank each line up."""
    query = query.with_filter(replace(query.row_filter, ranks=None, devices=None))
    tables = (table for frame in FRAMES.values() if frame.is_timed for table in query.scan(frame, ["start_ns"]))
    return min((pc.min(table["start_ns"]).as_py() for table in tables if table.num_rows), default=0)


def _launchers(tasks: pa.Table) -> pa.Array:
    return pc.coalesce(tasks["call"], tasks["op"]).combine_chunks()


def _slices(rows: pa.Table, category: Part, name: Part, where: pa.Array, *aliases: pa.Array) -> pa.Array:
    duration = microseconds(rows["duration_ns"].to_numpy())
    return joined(',\n{"ph":"X","cat":', category, ',"name":', name, where, ',"dur":', duration, *_args(rows, *aliases))


def _args(rows: pa.Table, *aliases: pa.Array) -> list[Part]:
    columns = members((name, rows[name]) for name in rows.column_names if name not in _OUTSIDE_ARGS)
    return [',"args":{"rank_id":', value(rows["rank_id"]), *columns, *aliases, "}}"]


def _flows(phase: str, ids: pa.Array | pa.ChunkedArray, where: pa.Array) -> pa.Array:
    return joined(f',\n{{"ph":{phase},"cat":"ac2g","name":"ac2g","id":', value(ids), where, "}")


def _json_lists(column: pa.ChunkedArray) -> pa.Array:
    """JSON text as it is, or null where it would break the file."""

    def checked(text: str) -> str | None:
        try:
            return json.dumps(json.loads(text), allow_nan=False)
        except (ValueError, RecursionError):
            return None

    texts = column.chunk(0)
    return pa.array(map(checked, texts.dictionary.to_pylist()), pa.large_string()).take(texts.indices)
