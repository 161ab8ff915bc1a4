"""Stack samples as a flame chart: a call is one slice for as long as it stays on its thread's stack."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

import pyarrow as pa

from optap.query.filters import THREAD
from optap.sinks.perfetto.tracks import Tracks
from optap.util.stacks import Site, frames_of, function_label


@dataclass
class _Thread:
    track: tuple[int, int]
    end_ns: int = 0
    calls: list[tuple[Site, int]] = field(default_factory=list)  # outermost first, each with its start
    stack: str = ""


class FlameChart:
    """Each thread's rows must come in order of time."""

    def __init__(self, tracks: Tracks, origin_ns: int) -> None:
        self._tracks, self._origin_ns = tracks, origin_ns
        self._threads: dict[tuple[int, ...], _Thread] = {}

    def add(self, rows: pa.Table) -> tuple[pa.Array, pa.Table]:
        """The events of the calls that have ended, and the rows with short stacks.

        In those, `stack_shared` counts the characters that are left out, since the thread's last row began with them.
        """
        events: list[str] = []
        shared, rests = [], []
        for row in rows.select([*THREAD, "start_ns", "duration_ns", "python_stack"]).to_pylist():
            place = row["rank_id"], row["pid"], row["tid"]
            if place not in self._threads:
                self._threads[place] = _Thread(self._tracks.beside_thread("Python stack", *place))
            thread, frames = self._threads[place], frames_of(row["python_stack"])
            kept = 0
            while thread.end_ns == row["start_ns"] and _is_same_call(thread, frames, kept):
                kept += 1
            events += self._end_calls(thread, kept)
            thread.calls += [(frame, row["start_ns"]) for frame in frames[kept:]]
            shared.append(_shared_characters(thread.stack, row["python_stack"]))
            rests.append(row["python_stack"][shared[-1] :])
            thread.end_ns, thread.stack = row["start_ns"] + row["duration_ns"], row["python_stack"]
        rows = rows.drop_columns("python_stack").append_column("stack_shared", pa.array(shared, pa.int64()))
        return pa.array(events, pa.large_string()), rows.append_column(
            "python_stack", pa.array(rests).dictionary_encode()
        )

    def finish(self) -> pa.Array:
        return pa.array(
            [it for thread in self._threads.values() for it in self._end_calls(thread, 0)], pa.large_string()
        )

    def _end_calls(self, thread: _Thread, kept: int) -> Iterator[str]:
        """Outermost first, which is how Perfetto nests slices of the same extent."""
        ended, thread.calls = thread.calls[kept:], thread.calls[:kept]
        for frame, start_ns in ended:
            name = json.dumps(function_label(frame.file, frame.function))
            start, length = (
                f"{ns // 1000}.{ns % 1000:03}" for ns in (start_ns - self._origin_ns, thread.end_ns - start_ns)
            )
            pid, tid = thread.track
            yield f',\n{{"ph":"X","cat":"python","name":{name},"pid":{pid},"tid":{tid},"ts":{start},"dur":{length}}}'


def _shared_characters(before: str, now: str) -> int:
    pairs = zip(before.split("]"), now.split("]")[:-1], strict=False)
    return min(len(before), sum(len(frame) + 1 for frame, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _is_same_call(thread: _Thread, frames: list[Site], depth: int) -> bool:
    if depth >= min(len(frames), len(thread.calls)):
        return False
    before, now = thread.calls[depth][0], frames[depth]
    return (before.file, before.function) == (now.file, now.function)
