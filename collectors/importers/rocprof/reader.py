"""Reads the tables that rocprof wrote for one process."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from optap.collectors.importers.parsing.cells import Rows
from optap.collectors.importers.parsing.runs import (
    ABSENT,
    UNKNOWN,
    DeviceFacts,
    Lookup,
    Run,
    communicates,
    optional,
    possible,
    unset_times,
)
from optap.collectors.importers.parsing.tables import Table
from optap.records import KERNELS, RANGES, RUNTIME_CALLS, TRANSFERS, Batch
from optap.util.arrays import Integers

# A node's number, bare or as "Agent 2"; with --agent-index type-relative, a number among its own kind.
_AGENT = re.compile(r"(agent|gpu|cpu)?\s*(\d{1,9})(?:[.,]0)?", re.IGNORECASE)
_STARTS, _ENDS = ("starttimestamp", "beginns"), ("endtimestamp", "endns")
_DIRECTION = re.compile("(host|device)_to_(host|device)")


class RocprofReader:
    def __init__(self, run: Run, pid: int) -> None:
        self._run, self._pid = run, pid
        self._calls = Lookup()
        self._gpus: dict[int, DeviceFacts] = {}  # by agent number
        run.describe = lambda _pid, agent: self._gpus.get(agent, DeviceFacts(agent))

    def read(self, tables: Sequence[Table]) -> Iterator[Batch]:
        # Each kind refers to the ones before it.
        readers = {"agents": self._agents, "calls": self._api, "kernels": self._kernels, "copies": self._copies}
        for kind, read_rows in readers.items():
            for table in tables:
                for rows in table.chunks(self._run.context) if table.kind == kind else ():
                    self._drop_cut_row(rows)
                    yield from read_rows(rows) if len(rows) else ()

    def _drop_cut_row(self, rows: Rows) -> None:
        """Where the end time is the last cell, a cut leaves it with fewer digits than the start."""
        if rows.may_be_cut and rows.keys[-1] in _ENDS:
            start, end = (rows.cells(rows.first_of(*keys))[-1].strip() for keys in (_STARTS, _ENDS))
            if len(end) < len(start) and (end.isdecimal() or not end):
                self._run.context.note_cut(rows.path, rows.lines[-1])
                rows.drop_last()

    def _agents(self, rows: Rows) -> Sequence[Batch]:
        numbers = rows.integers(rows.first_of("logicalnodeid", "nodeid"), ABSENT).tolist()
        kinds, targets, products = (rows.texts(key) for key in ("agenttype", "name", "productname"))
        cores, memory = rows.optional_integers("cucount"), rows.optional_integers("localmemsize")
        for row in np.argsort(numbers):
            if (kinds[row] or "").upper() == "GPU":
                target = targets[row] or UNKNOWN
                self._gpus[numbers[row]] = DeviceFacts(
                    len(self._gpus), products[row] or target, target, None, cores[row], memory[row] or None
                )
        return ()

    def _api(self, rows: Rows) -> Iterator[Batch]:
        starts, durations = self._times(rows)
        pids = self._pids(rows)
        self._pid = int(pids[0])  # kernels and copies name no process
        is_marker = np.array([(domain or "").upper().startswith("MARKER_CORE") for domain in rows.texts("domain")])
        columns = {"name": rows.names("function"), "pid": pids, "tid": rows.integers("threadid", 0)}

        calls = np.flatnonzero(~is_marker)
        ids, correlations = self._run.new_ids(len(calls)), rows.integers("correlationid", 0)[calls]
        linked = possible(starts, durations)[calls] & (correlations > 0)
        self._calls.add(correlations[linked], ids[linked])
        ranges = np.flatnonzero(is_marker & (durations != 0))  # an instant is a mark, not a range
        for frame, chosen, own in ((RUNTIME_CALLS, calls, {"id": ids}), (RANGES, ranges, {})):
            taken = {name: values.take(chosen) for name, values in columns.items()}
            yield from self._run.rows(frame, starts[chosen], durations[chosen], finished=True, **own, **taken)

    def _kernels(self, rows: Rows) -> Iterator[Batch]:
        names = rows.names("kernelname")
        yield from self._run.rows(
            KERNELS,
            *self._times(rows),
            name=names,
            engine="gpu",
            communication=communicates(names),
            **_launch_sizes(rows),
            **self._device_work(rows, self._agent_numbers(rows, rows.first_of("agentid", "gpuid"))),
        )

    def _copies(self, rows: Rows) -> Iterator[Batch]:
        sources, targets = (self._agent_numbers(rows, key) for key in ("sourceagentid", "destinationagentid"))
        directions = np.array([found or "unknown" for found in rows.parse("direction", _direction)], object)
        agents = np.where(directions == "host_to_device", targets, sources)
        directions[(directions == "device_to_device") & (sources != targets)] = "peer_to_peer"
        yield from self._run.rows(
            TRANSFERS,
            *self._times(rows),
            direction=directions.tolist(),
            bytes=rows.optional_integers(rows.first_of("bytes", "size")),
            **self._device_work(rows, agents),
        )

    def _device_work(self, rows: Rows, agents: Integers) -> dict[str, Any]:
        pids = self._pids(rows)
        return {
            "device": self._run.devices(pids, agents),
            "stream": rows.integers(rows.first_of("streamid", "queueid"), 0),
            "call": optional(self._calls.get(rows.integers("correlationid", 0))),
            "timing": "device",
            "pid": pids,
        }

    def _pids(self, rows: Rows) -> Integers:
        return rows.integers(rows.first_of("processid", "pid"), self._pid)

    def _agent_numbers(self, rows: Rows, key: str) -> Integers:
        def number(cell: str) -> int:
            if not (found := _AGENT.fullmatch(cell)):
                raise ValueError("is not an agent's number")
            among_gpus = (found[1] or "").upper() == "GPU" and int(found[2]) < len(self._gpus)
            return list(self._gpus)[int(found[2])] if among_gpus else int(found[2])

        numbers = rows.parse(key, number)
        if None in numbers:
            rows.refuse(key, numbers.index(None), "is not an agent's number")
        return np.array(numbers, np.int64)

    def _times(self, rows: Rows) -> tuple[Integers, Integers]:
        starts, ends = (rows.moments(rows.first_of(*keys), "ns") for keys in (_STARTS, _ENDS))
        # Zero is a time that was never collected.
        return starts, np.where((ends == 0) | unset_times(starts, np.zeros_like(starts), ends), -1, ends - starts)


def _direction(cell: str) -> str | None:
    found = _DIRECTION.search(cell.lower())
    return found[0] if found else None


def _launch_sizes(rows: Rows) -> dict[str, pa.Array]:
    """rocprof counts a grid in work-items, and the frames count it in blocks. Before v3 there is one total."""
    sizes = {}
    for axis in "xyz":
        grid_key, block_key = f"gridsize{axis}", f"workgroupsize{axis}"
        if axis == "x":
            grid_key = rows.first_of(grid_key, "gridsize", "grd")
            block_key = rows.first_of(block_key, "workgroupsize", "wgr")
        items, block = rows.integers(grid_key, 0), rows.integers(block_key, 0)
        sizes[f"grid_{axis}"] = optional(np.where((items > 0) & (block > 0), -(-items // block.clip(1)), ABSENT))
        sizes[f"block_{axis}"] = optional(np.where(block > 0, block, ABSENT))
    return sizes
