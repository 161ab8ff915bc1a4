"""Where the stack samples found each thread: time by function, by line, by thread and by chain of calls."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from optap.query.columns import read
from optap.query.filters import PROCESS, THREAD, rows_by_place
from optap.query.grouping import Groups, largest_first, matches
from optap.query.intervals import Intervals, bounds
from optap.query.partitions import TimeSlice
from optap.query.query import Query
from optap.query.totals import categorical
from optap.records import SAMPLES
from optap.util.arrays import Integers
from optap.util.stacks import Site, frames_of, function_label, line_label, own_frames, short_file

Times = Counter[tuple[Any, ...]]

_STATES = ("running", "gil", "blocked")
_WEIGHT = 32  # a stack's text is long
_MOST_CHAINS = 100_000
_WAITS_FOR_THREADS = ("/threading.py", "/selectors.py")  # joins, queues and futures; and asyncio


class _Stack(NamedTuple):
    """All of a thread's time in one stack and state."""

    thread: tuple[int, ...]
    frames: list[Site]
    own: list[Site]
    state: str
    blocked_in: str | None
    time_ns: int
    idle_ns: int  # which is not in `time_ns`

    @property
    def line(self) -> Site:
        return (self.own or self.frames)[-1]


def function_summary(query: Query) -> pd.DataFrame:
    summary = _summary(_add_up(query, _by_function), ["file", "function"], {"blocked_in": "blocked_in"})
    return largest_first(summary, summary["self_ns"])


def python_line_summary(query: Query) -> pd.DataFrame:
    summary = _summary(_add_up(query, _by_line), Site._fields, {"blocked_in": "blocked_in", "in": "library_function"})
    return largest_first(summary, summary["self_ns"])


def thread_summary(query: Query) -> pd.DataFrame:
    commonest = {"entry": "entry", "blocked_in": "blocked_in", "at": "top_line"}
    summary = _summary(_add_up(query, _by_thread), THREAD, commonest)
    summary.insert(len(THREAD) + 1, "idle_ns", summary.pop("total_ns") - summary["self_ns"])
    return largest_first(summary, summary["self_ns"]).rename(columns={"self_ns": "active_ns"})


def call_chains(query: Query) -> Times:
    """The time in each chain of functions, outermost first, and state."""
    return _add_up(query, _by_chain, lambda first, second: _fewer_chains(first + second))


_Entries = Iterator[tuple[tuple[Any, ...], int]]


def _by_function(stack: _Stack) -> _Entries:
    functions = [(frame.file, frame.function) for frame in stack.frames]
    yield from _own_time(functions[-1], stack)
    yield from (((function, "total", None), stack.time_ns) for function in set(functions))


def _by_line(stack: _Stack) -> _Entries:
    yield from _own_time(stack.line, stack)
    yield from (((line, "total", None), stack.time_ns) for line in {*stack.own, stack.line})
    inner = stack.frames[-1]
    yield (stack.line, "in", None if inner == stack.line else function_label(inner.file, inner.function)), stack.time_ns


def _by_thread(stack: _Stack) -> _Entries:
    yield from _own_time(stack.thread, stack)
    yield (stack.thread, "total", None), stack.time_ns + stack.idle_ns
    yield (stack.thread, "at", line_label(*stack.line) or stack.line.function), stack.time_ns
    starters = ("threading.py", "multiprocessing/process.py")
    entry = (stack.own or [it for it in stack.frames if short_file(it.file) not in starters] or stack.frames)[0]
    yield (stack.thread, "entry", function_label(entry.file, entry.function)), stack.time_ns + stack.idle_ns


def _by_chain(stack: _Stack) -> _Entries:
    yield (stack.state, *((frame.file, frame.function) for frame in stack.frames)), stack.time_ns


def _own_time(key: Hashable, stack: _Stack) -> _Entries:
    yield (key, stack.state, None), stack.time_ns
    if stack.blocked_in:
        yield (key, "blocked_in", stack.blocked_in), stack.time_ns


def _fewer_chains(times: Times) -> Times:
    """The time of the rarest chains goes to their callers."""
    while len(times) > _MOST_CHAINS and max(map(len, times)) > 2:
        ranked, times = times.most_common(), Counter()
        for place, (chain, time_ns) in enumerate(ranked):
            times[chain if place < _MOST_CHAINS // 2 else chain[: (len(chain) + 1) // 2]] += time_ns
    return times


def _summary(times: Times, keys: Sequence[str], commonest: dict[str, str]) -> pd.DataFrame:
    """`times` is by key, measure and text. For the measures in `commonest`, a column has the text with most time."""
    texts: dict[tuple[Any, str], str | None] = {}
    for (key, measure, text), _ in sorted(times.items(), key=lambda item: (item[1], item[0][2] or "")):
        texts[key, measure] = text
    found = sorted(key for key, measure in texts if measure == "total")

    def column(name: str, values: list[Any]) -> Any:
        return categorical(values) if name in ("file", "function") else np.array(values, np.int64)

    def time_ns(measure: str) -> Integers:
        return np.array([times[key, measure, None] for key in found], np.int64)

    states = {f"{state}_ns": time_ns(state) for state in _STATES}
    return pd.DataFrame(
        {name: column(name, [key[place] for key in found]) for place, name in enumerate(keys)}
        | {"self_ns": sum(states.values()), "total_ns": time_ns("total"), **states}
        | {name: categorical([texts.get((key, measure)) for key in found]) for measure, name in commonest.items()}
    )


def _add_up(
    query: Query, entries: Callable[[_Stack], _Entries], merge: Callable[[Times, Times], Times] = operator.add
) -> Times:
    return query.engine.fold(partial(_times_in, entries), query.time_slices([SAMPLES], weight=_WEIGHT), merge)


def _times_in(entries: Callable[[_Stack], _Entries], time_slice: TimeSlice) -> Times:
    times: dict[tuple[Any, ...], int] = defaultdict(int)
    for stack in _stacks(time_slice):
        for key, time_ns in entries(stack):
            times[key] += time_ns
    return +Counter(times)


def _stacks(time_slice: TimeSlice) -> Iterable[_Stack]:
    """Threads that only stand by would drown the rest, so their waits are idle time.

    A wait counts if it is in the program's own code, and either on the main thread or while that waits for threads.
    """
    keys = ["python_stack", "file", "state", "blocked_in", *THREAD]
    rows = read(time_slice, SAMPLES, "start_ns", "duration_ns", "library_file", *keys)
    starts, ends = (np.clip(edges, time_slice.begin, time_slice.end) for edges in bounds(rows))
    is_main = (rows["tid"] == rows["pid"]).to_numpy()
    awaits_threads = is_main & matches(rows["library_file"], lambda file: file.endswith(_WAITS_FOR_THREADS))
    holds_up_ns = ends - starts
    for _, own in rows_by_place(rows, PROCESS):
        waits, helpers = own[awaits_threads[own]], own[~is_main[own]]
        if len(helpers) < len(own):  # or else the main thread has ended, or runs no Python
            holds_up_ns[helpers] = Intervals.union(starts[waits], ends[waits]).within(starts[helpers], ends[helpers])
    groups = Groups(rows, keys)
    sums = zip(groups.tuples(), groups.sum(ends - starts).tolist(), groups.sum(holds_up_ns).tolist(), strict=True)
    for (stack, file, state, blocked_in, *thread), all_ns, wait_ns in sums:
        frames = frames_of(stack)
        own_lines = own_frames(frames, file)
        time_ns = all_ns if state != "blocked" else wait_ns if own_lines else 0
        yield _Stack(tuple(thread), frames, own_lines, state, blocked_in, time_ns, all_ns - time_ns)
