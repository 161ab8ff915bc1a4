"""Rules for what the host's own records name: Python, garbage collection, the GIL, and sleep, I/O or a lock."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from optap.advice.findings import Finding, label, listed, sentences, took
from optap.advice.timeline import ProcessTimeline, hottest, source_of
from optap.analysis.activity import LONG_GAP_NS
from optap.query.grouping import Groups
from optap.query.intervals import Intervals, bounds
from optap.records import GARBAGE_COLLECTIONS
from optap.util.stacks import line_label, short_file
from optap.util.text import plural

CAUSES = ("python", "gc", "gil", "blocked")

_SITE = ["file", "line", "function"]
_LEAST_SHARE = 0.05
_LEAST_PYTHON_ON_CPU = 0.1  # any model spends some time between its ops
_LEAST_WITHOUT_STEPS_NS = 100_000_000  # nothing shows that it comes again
_FULL = 2
_YOUNGER_BEFORE_FULL = 10  # the third of gc.get_threshold()
_HISTORY_NS = 600_000_000_000


class Diagnosis(NamedTuple):
    message: str
    remedy: str
    evidence: str = ""


_OVERLAP = "do it less often, or on another thread while the step goes on"
_WAITS = {
    "sleep": Diagnosis("The program sleeps", "Remove the sleep. If it polls, wait for the event itself instead."),
    "lock": Diagnosis(
        "The program waits on a lock, a queue or another thread",
        "Hold the lock only around the shared data, and not around slow work. If it waits for a result, start that "
        "work earlier, or give it more workers.",
    ),
    "file": Diagnosis(
        "The program waits for file I/O", f"Use a faster disk, read ahead, and leave out fsync; or {_OVERLAP}."
    ),
    "socket": Diagnosis(
        "The program waits for the network", f"Batch the requests and keep the answers; or {_OVERLAP}."
    ),
    "poll": Diagnosis("The program waits for a socket or a pipe", f"Make the other end faster; or {_OVERLAP}."),
    "pipe": Diagnosis("The program waits on a pipe", f"Make the other end faster; or {_OVERLAP}."),
    "child": Diagnosis("The program waits for a child process", f"Start it once and keep it running; or {_OVERLAP}."),
}
_ANY_WAIT = Diagnosis("The program is blocked", f"Remove the wait; or {_OVERLAP}.")


def host_causes(timeline: ProcessTimeline) -> Iterator[Finding]:
    """A finding for each function, as in the verdict, and one for all garbage collection."""
    pieces = timeline.pieces_in(timeline.whole - timeline.claimed, *CAUSES)
    cause = pieces["cause"]
    keys = pieces[["file", "function"]].apply(lambda column: column.mask(cause == "gc"))
    keys = keys.assign(cause=cause, detail=pieces["detail"].where(cause == "blocked"))
    topics = Groups(keys, list(keys))
    for topic in np.flatnonzero(topics.sum(pieces["duration_ns"]) >= _LEAST_SHARE * timeline.length_ns):
        own = pieces[topics.codes == topic]
        top, saved = hottest(own), Intervals.of(own)
        # What has no line of the program's is the interpreter's own start or end.
        if timeline.steps.empty and (saved.total_ns < _LEAST_WITHOUT_STEPS_NS or not isinstance(top["file"], str)):
            continue
        found = diagnose(timeline, own)
        is_common = top["cause"] == "python" and timeline.on_cpu
        yield Finding(
            "host_stall",
            found.message,
            sentences(
                f"It {'kept the device idle for' if timeline.on_device else 'took'} {took(saved.total_ns)}"
                f"{_in_steps(timeline, own)}{where(own)}.",
                found.evidence,
            ),
            sentences(found.remedy, _after_syncs(timeline, saved)),
            saved,
            " ".join(map(str, topics.tuples()[topic])),
            source_of(top),
            _LEAST_PYTHON_ON_CPU if is_common else _LEAST_SHARE,
            causes=(top["cause"],),
        )


def diagnose(timeline: ProcessTimeline, pieces: pd.DataFrame) -> Diagnosis:
    """Of pieces that have one of CAUSES, all the same."""
    top = hottest(pieces)
    if top["cause"] == "gc":
        return _collections(timeline, Intervals.of(pieces), top["worker"])
    if top["cause"] == "gil":
        return Diagnosis(
            "Another thread holds the GIL",
            "Move that thread's work to a process of its own, or into calls that release the GIL, as NumPy's do.",
            "The line is the holder's." if isinstance(top["file"], str) else "",
        )
    if top["cause"] == "python":
        return _python(timeline, pieces, top)
    found = _WAITS.get(top["detail"], _ANY_WAIT)
    if top["detail"] == "lock" and not top["worker"]:
        other = timeline.explanation.meanwhile(Intervals.of(pieces))
        return found._replace(
            evidence="" if other is None else f"Meanwhile another thread was at {line_label(*other[_SITE])}."
        )
    is_unusual = found is _ANY_WAIT and isinstance(top["detail"], str)
    return found._replace(evidence=f"It waited in {label(top['detail'])}.") if is_unusual else found


def where(pieces: pd.DataFrame) -> str:
    """Such as ", 3 ms of it at train.py:9 in main". Empty if no line is known."""
    top = hottest(pieces)
    if not isinstance(top["file"], str):
        return ""
    on_line = pieces[(pieces["file"] == top["file"]) & (pieces["line"] == top["line"])]
    line_ns, libraries = on_line["duration_ns"].sum(), Groups(on_line, ["library_file", "library_function"])
    in_library_ns = libraries.sum(on_line["duration_ns"])
    file, function = libraries.tuples()[in_library_ns.argmax()]
    inside = f", inside {function} ({short_file(file)})" if file and in_library_ns.max() * 2 > line_ns else ""
    part = f" {took(line_ns)} of it" if line_ns < 0.95 * pieces["duration_ns"].sum() else ""
    return f",{part} at {line_label(*top[_SITE])}{inside}"


def _in_steps(timeline: ProcessTimeline, pieces: pd.DataFrame) -> str:
    some, steps = pieces["step"].nunique(), timeline.explanation.pieces["step"].nunique()
    return f" in {some:,} of {steps:,} steps" if some * 2 < steps else ""


def _after_syncs(timeline: ProcessTimeline, saved: Intervals) -> str:
    """A host that had not waited for the device would have been ahead of it by that much."""
    starts, ends = bounds(timeline.syncs)
    hidden_ns = saved.overlap_ns(Intervals.between(ends, ends + timeline.busy.within(starts, ends)))
    if hidden_ns * 2 <= saved.total_ns:
        return ""
    return f"Or remove the wait for the device that comes before it: queued work would then hide {took(hidden_ns)}."


def _python(timeline: ProcessTimeline, pieces: pd.DataFrame, top: pd.Series[Any]) -> Diagnosis:
    during = Intervals.of(pieces)
    if timeline.importing(during).total_ns * 2 > during.total_ns:
        return Diagnosis(
            "The program is importing modules",
            "A longer run does not pay this again. For a quicker start, import only what is used: "
            "python -X importtime lists the costliest.",
        )
    gaps = timeline.in_ops.gaps()
    is_short = gaps.ends - gaps.starts < LONG_GAP_NS
    between_ns = Intervals(gaps.starts[is_short], gaps.ends[is_short]).overlap_ns(during)
    if between_ns * 2 > during.total_ns and not top["worker"]:
        return Diagnosis(
            "The Python between ops is slow",
            "Call fewer, larger ops: use a larger batch, or torch.compile. Remove hooks that are not needed.",
        )
    is_named = isinstance(top["function"], str) and not top["function"].startswith("<")
    return Diagnosis(
        f"Python code in {label(top['function'])} is slow" if is_named else "Python code is slow",
        "Do that work once and keep the result, do it less often, or replace its loops with array operations. "
        "What the step does not need at once can go to another process.",
    )


def _collections(timeline: ProcessTimeline, during: Intervals, in_worker: bool) -> Diagnosis:
    history = Intervals.between(during.starts[:1] - _HISTORY_NS, during.ends[-1:])
    rows = timeline.scope.overlapping(GARBAGE_COLLECTIONS, timeline.rank, history, "pid", "generation", "collected")
    rows = rows[(rows["pid"] != timeline.pid) == in_worker].sort_values("start_ns")
    rows["is_called"] = _are_called(rows)
    # A worker's collections come before the wait that they cause.
    rows = rows[(timeline.whole if in_worker else during).within(*bounds(rows)) > 0]
    if rows.empty:
        return Diagnosis("Garbage collection stops the program", "Call gc.freeze() once the model is built.")
    by_generation = rows.groupby("generation")["duration_ns"].agg(["size", "sum"]).sort_values("sum", ascending=False)
    counts = [f"{size:,} of generation {it} ({took(ns)})" for it, size, ns in by_generation.itertuples()]
    evidence = f"The collections, {listed(counts)}, freed {plural(int(rows['collected'].sum()), 'object')}."
    if rows.loc[rows["is_called"], "duration_ns"].sum() * 2 > rows["duration_ns"].sum():
        return Diagnosis(
            "gc.collect() stops the program",
            "Remove the call, or make it once every few hundred steps. gc.freeze() after start-up makes it quicker.",
            f"{evidence} The program asked for them: Python would not have started full collections then.",
        )
    return Diagnosis(
        "Automatic garbage collection stops the program",
        "Call gc.freeze() once the model and data are loaded, and collect less often, as with "
        "gc.set_threshold(100_000). Or create fewer Python objects in each step.",
        f"{evidence} They came when Python starts them by itself, so the line is only where objects were made.",
    )


def _are_called(collections: pd.DataFrame) -> pd.Series[bool]:
    """Python starts a full collection only straight after one of generation 1, and after enough of those."""
    generations, pids = collections["generation"], collections["pid"]
    is_full = generations == _FULL
    younger = (generations == _FULL - 1).astype(int).groupby(pids).cumsum().where(is_full)
    since_last = younger - younger.groupby(pids).ffill().groupby(pids).shift().fillna(0)
    return is_full & ((since_last < _YOUNGER_BEFORE_FULL) | (generations.groupby(pids).shift() != _FULL - 1))
