"""What each part of each lane was doing, in the explanation's terms, and the parts that a name stands for."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from optap.analysis.activity import LONG_GAP_NS, ProcessActivity
from optap.analysis.explain.device import QUEUED, labelled_tasks
from optap.analysis.explain.explanation import explain_threads
from optap.analysis.explain.host import OWN_FRAME
from optap.analysis.explain.pieces import CAUSES, Details, covering, cut, rows_of
from optap.analysis.path.job import Job, Member
from optap.analysis.path.lanes import Lane, joined
from optap.analysis.scope import ExaminedProcess
from optap.frameworks.framework import Role
from optap.frameworks.kernel_names import short_name
from optap.frameworks.ops import display_name, matcher, unnumbered
from optap.query.columns import MISSING, read
from optap.query.filters import Filter
from optap.query.grouping import first_known, locate_rows, matches, pick, pick_text, stack
from optap.query.intervals import NEVER, Intervals, bounds
from optap.query.phases import PHASES
from optap.query.totals import categorical
from optap.records import KERNELS, OPS, RANGES, RUNTIME_CALLS, Frame
from optap.util.arrays import Flags
from optap.util.stacks import frames_of

LABELS = ["name", "cause", "phase", *OWN_FRAME]

_TIMES = ["start_ns", "duration_ns"]
_BEFORE_TASK, _BETWEEN_OPS = "wait for a kernel to begin", "between ops"

Spellings = Callable[[str], list[str]]


class _Named(NamedTuple):
    rows: pd.DataFrame
    column: str
    spellings: Spellings  # the names that a value answers to
    hands_over: bool = False  # whether the rows include the work that they give to other lanes


class Work:
    """In its frames, `start_ns` is a position."""

    def __init__(self, job: Job) -> None:
        self._job, self._lanes = job, job.lanes
        self._sources = {member: _sources(member) for member in job.members}
        self._threads = {member: [*self._of_threads(member)] for member in job.members}

    @cached_property
    def _tables(self) -> dict[Member, list[_Named]]:
        return {member: self._read_tables(member) for member in self._job.members}

    @cached_property
    def pieces(self) -> pd.DataFrame:
        """With LABELS, in order."""
        members = self._job.members
        parts = [part for it in members for part in (*self._threads[it], *self._of_streams(it))]
        return stack(*(part[[*_TIMES, *LABELS]] for part in parts)).sort_values("start_ns", ignore_index=True)

    @cached_property
    def with_syncs(self) -> pd.DataFrame:
        """As in the explanation, launches that are late only because a sync emptied the queue count for that."""
        subject = self._job.subject
        if not subject.activity.on_device or subject.activity.syncs.empty:
            return self.pieces
        emptied = NEVER
        for lane in self._lanes.numbers:
            if lane.process == subject.driver.process:
                emptied |= self._lanes.during(lane, subject.explanation.during("sync"))
        pieces = cut(self.pieces, rows_of(emptied))
        return _relabelled(
            pieces, emptied.contains(pieces["start_ns"]) & pieces["cause"].isin(["launch", "host"]), "sync"
        )

    def _of_threads(self, member: Member) -> Iterator[pd.DataFrame]:
        lanes = {(lane.pid, lane.tid): lane for lane in member.worked}
        for activity, worked in self._sources[member]:
            during = pd.concat(rows_of(it).assign(pid=lane.pid, tid=lane.tid) for lane, it in worked.items())
            for pid, tid, pieces in explain_threads(activity, during):
                yield self._lanes.placed(lanes[pid, tid], pieces.assign(name=_names(pieces, activity, tid)))
        for lane in (lane for lane in member.worked if lane.role == "worker"):
            whole = Intervals(self._lanes.outset(lane), self._lanes.at(lane, member.worked[lane].ends[-1:]))
            rows = rows_of(whole - self._lanes.during(lane, member.worked[lane]))
            texts = {"name": "between batches", "cause": "host", "phase": "data", "file": None, "function": None}
            yield rows.assign(line=MISSING, **{name: categorical([it] * len(rows)) for name, it in texts.items()})

    def _of_streams(self, member: Member) -> Iterator[pd.DataFrame]:
        if (tasks := member.tasks).empty:
            return
        details, activity, graph = Details(), member.activity, self._job.graph
        labels = labelled_tasks(activity, details).take(tasks["task"].to_numpy())
        begins, ops = tasks["begin"].to_numpy(), activity.tree.ops
        rows = pd.DataFrame({"start_ns": begins, "duration_ns": tasks["end"] - begins}).assign(
            name=categorical([*details.texts])[labels["detail"].to_numpy()],
            cause=categorical([*CAUSES])[labels["cause"].to_numpy()],
            phase=categorical([*PHASES])[labels["phase"].to_numpy()],
            file=pick_text(ops["file"], tasks["op"]),
            line=pick(ops["line"], tasks["op"]),
            function=pick_text(ops["file"], np.full(len(tasks), -1)),
        )
        # The nanosecond that keeps two tasks apart is the first one's.
        rows["duration_ns"] += np.append(begins[1:], 0) - tasks["end"] == 1
        is_first = np.diff(begins // self._lanes.stride, prepend=-1) != 0
        free = np.where(is_first, begins // self._lanes.stride * self._lanes.stride, np.roll(bounds(rows)[1], 1))
        is_held = (graph.lags(begins) >= LONG_GAP_NS) | (not member.has_host)
        gaps = rows.assign(
            start_ns=free,
            duration_ns=begins - free,
            name=categorical([_BEFORE_TASK, QUEUED])[is_held * 1],
            cause=categorical(["launch", "other"])[is_held * 1],
        )
        yield gaps[~is_held & (begins > free)]
        if is_held.any():
            yield from self._as_explained(gaps[is_held & (begins > free)], member)
        if (calls := self._job.collectives) is not None:
            waited_ns = pick(calls["wait_ns"], locate_rows(calls[["device", "start_ns"]], tasks), 0)
            waits = rows[_TIMES].assign(duration_ns=np.minimum(waited_ns * tasks["communication"], rows["duration_ns"]))
            rows = cut(rows, waits)
            rows = _relabelled(rows, covering(waits, rows["start_ns"]) >= 0, "straggler")
        yield rows

    def _as_explained(self, gaps: pd.DataFrame, member: Member) -> Iterator[pd.DataFrame]:
        """Gaps that the graph cannot account for have the explanation's causes, where the whole device was idle."""
        lanes, idle = self._lanes, member.explanation.pieces
        idle = idle.assign(name=first_known(idle["detail"], idle["function"], idle["cause"]))[~idle["busy"]]
        for number, own in gaps.groupby(gaps["start_ns"] // lanes.stride):
            known, during = lanes.placed([*lanes.numbers][np.asarray(number).item()], idle), Intervals.of(own)
            known, own = cut(known, own), cut(own, known)
            yield known[during.contains(known["start_ns"])]
            yield own[~Intervals.of(known).contains(own["start_ns"])]

    def named(self, name: str, members: list[Member]) -> Intervals:
        """All the work of these members that has the name, with what it hands to other lanes."""
        origins, starts, ends = joined(self._lanes.handed, 3)
        whole, parts = NEVER, NEVER
        for member in members:
            for rows, column, spellings, hands_over in self._tables[member]:
                chosen = Intervals.of(rows[matches(rows[column], lambda text: name in spellings(text))])  # noqa: B023
                whole, parts = (whole | chosen, parts) if hands_over else (whole, parts | chosen)
        for _ in range(2):  # a range holds a backward pass, and that holds launches
            is_inside = whole.contains(origins)
            whole |= Intervals.between(starts[is_inside], ends[is_inside])
        return whole | parts

    def names(self, members: list[Member]) -> set[str]:
        tables = (table for member in members for table in self._tables[member])
        return {
            it
            for rows, column, spellings, _ in tables
            for text in rows[column].dropna().unique()
            for it in spellings(text)
        }

    def _read_tables(self, member: Member) -> list[_Named]:
        stride, tasks = self._lanes.stride, member.tasks
        own = [number for lane, number in self._lanes.numbers.items() if lane.rank == member.driver.rank]
        pieces = self.pieces[np.isin(self.pieces["start_ns"] // stride, own)]
        tables = [_Named(pieces, column, partial(_qualified, column)) for column in ("cause", "phase")]
        tables += [_Named(rows, "stack", _function_names, True) for rows in self._threads[member] if "stack" in rows]
        if len(tasks):
            rows = tasks.assign(start_ns=tasks["begin"], duration_ns=tasks["end"] - tasks["begin"] + 1)
            captured = read(member.activity.query, KERNELS, "op_name", "capture_module", "capture_module_classes")
            at = np.where(tasks["is_kernel"], tasks["row"], -1)
            rows = rows.assign(**{column: pick_text(captured[column], at) for column in captured.columns})
            spelled = (_kernel_names, _as_it_is, _op_names, _paths, _classes)
            tables += [_Named(rows, *it) for it in zip(["name", "op_type", *map(str, captured)], spelled, strict=True)]
        for activity, _ in self._sources[member]:
            for frame, columns in _NAMED.items():
                rows = read(activity.query, frame, *_TIMES, "tid", *columns)
                # On a thread that the steps do not wait for, a name is known and has no time.
                counts = rows["tid"].isin([lane.tid for lane in member.worked])
                starts = member.positions(self._lanes, rows["tid"].to_numpy(), bounds(rows)[0])
                rows = rows.assign(start_ns=starts, duration_ns=rows["duration_ns"] * counts)
                tables += [_Named(rows, column, spellings, True) for column, spellings in columns.items()]
        return tables


def _sources(member: Member) -> list[tuple[ProcessActivity, dict[Lane, Intervals]]]:
    """The first batches were made before the steps examined, and their ops are read apart."""
    activity, early = member.activity, {}
    for lane, during in member.worked.items():
        if lane.role == "worker" and (is_early := during.starts < member.on_host.starts[0]).any():
            early[lane] = Intervals(during.starts[is_early], during.ends[is_early])
    sources = [(activity, {lane: it - early.get(lane, NEVER) for lane, it in member.worked.items()})]
    if early:
        span = min(int(it.starts[0]) for it in early.values()), max(int(it.ends[-1]) for it in early.values())
        query = activity.scope.source.at_any_time().within(Filter(span=span))
        scope = dataclasses.replace(activity.scope, query=query, source=query)
        sources.append((ProcessActivity(scope, ExaminedProcess(activity.rank, activity.pid, None)), early))
    return sources if member.worked else []


def _as_it_is(text: str) -> list[str]:
    return [text]


def _qualified(kind: str, name: str) -> list[str]:
    """`other` is both a phase and a cause."""
    return [name, f"{kind}:other"] if name == "other" else [name]


def _op_names(name: str) -> list[str]:
    return [name, unnumbered(name), display_name(name)]


def _kernel_names(name: str) -> list[str]:
    return [name, short_name(name)]


def _function_names(stack: str) -> list[str]:
    """Where a function has the name of a phase or a cause, as `forward` does, the name means that."""
    names = [frame.function for frame in frames_of(stack)]
    return [it for name in names for it in (name, name.rpartition(".")[2]) if it not in (*PHASES, *CAUSES)]


def _paths(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:depth]) for depth in range(1, len(parts) + 1)]


def _classes(classes: str) -> list[str]:
    return classes.split(".")


_NAMED: dict[Frame, dict[str, Spellings]] = {
    OPS: {"name": _op_names, "module": _paths, "module_classes": _classes},
    RANGES: {"name": _op_names},
    RUNTIME_CALLS: {"name": _as_it_is},
}


def _names(pieces: pd.DataFrame, activity: ProcessActivity, tid: int) -> pd.Series[str]:
    """The explanation has one name for all the work of launching. Here that is told apart by op."""
    is_launch, at = pieces["cause"] == "launch", pieces["start_ns"]
    names = [pieces["detail"].mask(is_launch)]
    if is_launch.any():
        ops, calls = (rows[rows["tid"] == tid] for rows in (activity.ops, activity.calls))
        for rows in (ops[matches(ops["name"], matcher(Role.BUILT_IN))], calls, ops):
            names.append(pick_text(rows["name"], np.where(is_launch, covering(rows, at), -1)).set_axis(pieces.index))
        names.append(pd.Series(categorical([None, _BETWEEN_OPS])[is_launch.to_numpy() * 1], pieces.index))
    return first_known(*names, pieces["function"], pieces["cause"])


def _relabelled(rows: pd.DataFrame, chosen: Flags, cause: str) -> pd.DataFrame:
    causes = pd.Series(categorical([None, cause])[np.asarray(chosen) * 1], rows.index)
    return rows.assign(cause=first_known(causes, rows["cause"]))
