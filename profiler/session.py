"""A recorded session as pandas frames."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import pyarrow as pa

from optap import records
from optap.analysis.breakdown import breakdown
from optap.analysis.counters import spread_counters
from optap.analysis.diff import diff
from optap.analysis.idle import idle_summary
from optap.analysis.launches import launch_summary
from optap.analysis.memory import memory_holders, memory_summary, memory_timeline
from optap.analysis.narrowing import Names, Narrowing, Numbers, Seconds
from optap.analysis.pieces import over_steps
from optap.analysis.range_names import warn_of_unknown_ranges
from optap.analysis.ranges import range_summary
from optap.analysis.ranks import collective_summary, rank_summary
from optap.analysis.rates import flop_summary
from optap.analysis.repeats import repeated_in
from optap.analysis.shapes import shape_summary
from optap.analysis.sources import line_summary, module_summary
from optap.analysis.steps import step_summary
from optap.analysis.summaries import CallSummary, KernelSummary, KernelTypeSummary, OpSummary, summarize
from optap.analysis.transfers import transfer_summary
from optap.analysis.view import View
from optap.analysis.windows import Windows
from optap.errors import OptapError
from optap.records import Frame
from optap.store.engines import DaskCluster
from optap.store.manifest import MANIFEST
from optap.store.scratch import ScratchFolder
from optap.store.snapshot import Snapshot
from optap.text import format_duration

if TYPE_CHECKING:
    from optap.charts.plots import Plots


@dataclass(frozen=True, eq=False)
class Integrity:
    """Whether the session is whole. Produced = stored + dropped + invalid."""

    finished: bool
    """False while the program runs, and after it or optap was killed, or a process went unrecorded.

    `dropped` is then a lower bound.
    """
    dropped: int
    invalid: int
    """Records with impossible times, which are in no frame."""
    open_ops: pd.DataFrame
    """Ops that never ended, or that had been open for a second when the session was last written."""
    warnings: list[str]
    unrecorded: int = 0
    """Processes that ran PyTorch or a device runtime and were not recorded. The warnings name them."""


class Session:
    """Made by `load` or `profile`. Each frame is read on first use; docs/frames.md lists the columns."""

    def __init__(self, open_view: Callable[[], View]) -> None:
        self._open_view = open_view

    @cached_property
    def _view(self) -> View:
        return self._open_view()

    @property
    def path(self) -> Path:
        return self._view.snapshot.directory

    @cached_property
    def devices(self) -> pd.DataFrame:
        return self._frame(records.DEVICES)

    @cached_property
    def ops(self) -> pd.DataFrame:
        return self._frame(records.OPS)

    @cached_property
    def runtime_calls(self) -> pd.DataFrame:
        return self._frame(records.RUNTIME_CALLS)

    @cached_property
    def kernels(self) -> pd.DataFrame:
        return spread_counters(self._frame(records.KERNELS))

    @cached_property
    def transfers(self) -> pd.DataFrame:
        return self._frame(records.TRANSFERS)

    @cached_property
    def syncs(self) -> pd.DataFrame:
        return self._frame(records.SYNCS)

    @cached_property
    def overheads(self) -> pd.DataFrame:
        return self._frame(records.OVERHEADS)

    @cached_property
    def memory(self) -> pd.DataFrame:
        return self._frame(records.MEMORY)

    @cached_property
    def memory_calls(self) -> pd.DataFrame:
        return self._frame(records.MEMORY_CALLS)

    @cached_property
    def ranges(self) -> pd.DataFrame:
        return self._frame(records.RANGES)

    @cached_property
    def steps(self) -> pd.DataFrame:
        return self._frame(records.STEPS)

    @cached_property
    def windows(self) -> pd.DataFrame:
        return to_pandas(records.WINDOWS, Windows(self._view).table)

    @cached_property
    def mstx(self) -> pd.DataFrame:
        return self._frame(records.MSTX)

    @cached_property
    def integrity(self) -> Integrity:
        info = self._view.snapshot.info
        open_ops = self._unfinished(records.OPS)
        return Integrity(info.finished, info.dropped, info.invalid, open_ops, info.all_warnings, info.unrecorded)

    @cached_property
    def plot(self) -> Plots:
        """The HTML report's charts as plotly figures, such as `plot.timeline()`."""
        from optap.charts.plots import Plots

        return Plots(self)

    def narrow(
        self,
        *,
        steps: Numbers = None,
        ranks: Numbers = None,
        devices: Numbers = None,
        time: Seconds = None,
        ranges: Names = None,
    ) -> Session:
        """The part of this session that meets all that is given, as in `load`. Warns of a range that it lacks."""
        origin_ns = 0 if time is None else self._view.origin_ns
        narrowing = Narrowing.asked(origin_ns, steps, ranks, devices, time, ranges)
        for names in narrowing.ranges:
            warn_of_unknown_ranges(self._view, names)
        return _opened(self._view.within(narrowing))

    def op_summary(self, *, by_shape: bool = False) -> pd.DataFrame:
        """A row per op name, or per name and inputs, costliest first by self time on host and device together."""
        return self._analyze(shape_summary if by_shape else partial(summarize, OpSummary))

    def line_summary(self) -> pd.DataFrame:
        """A row per Python line that called ops, with their backward ops. Needs `--stacks`."""
        return self._analyze(line_summary)

    def module_summary(self) -> pd.DataFrame:
        """A row per `nn.Module`, with and without the modules inside it. Needs `--stacks`."""
        return self._analyze(module_summary)

    def kernel_summary(self, *, by_type: bool = False) -> pd.DataFrame:
        """A row per kernel name, or per type of kernel, costliest first."""
        return self._analyze(partial(summarize, KernelTypeSummary if by_type else KernelSummary))

    def call_summary(self) -> pd.DataFrame:
        """A row per function of a device's runtime, with the host's time in it, costliest first."""
        return self._analyze(partial(summarize, CallSummary))

    def step_summary(self) -> pd.DataFrame:
        """A row per step of each process, with the device work that it launched."""
        return self._marked(over_steps(self._view, step_summary))

    def range_summary(self) -> pd.DataFrame:
        """A row per range name, with the device work launched inside it."""
        return self._analyze(range_summary)

    def breakdown(self) -> pd.DataFrame:
        """A row per device that ran anything: its span, and how much was idle, compute, communication or both."""
        return self._analyze(breakdown)

    def idle_summary(self) -> pd.DataFrame:
        """A row per device: its idle time, split into host not launching, host in a sync, and other."""
        return self._analyze(idle_summary)

    def launch_summary(self) -> pd.DataFrame:
        """A row per kernel name: the host's time in its launches, and the delay until it started."""
        return self._analyze(launch_summary)

    def transfer_summary(self) -> pd.DataFrame:
        """A row per direction and device, with the bandwidth reached."""
        return self._analyze(transfer_summary)

    def memory_summary(self) -> pd.DataFrame:
        """A row per allocator, process and device, with its peak."""
        return self._analyze(memory_summary)

    def memory_holders(self) -> pd.DataFrame:
        """The ops that held each allocator's memory at its peak."""
        return self._analyze(memory_holders)

    def memory_timeline(self) -> pd.DataFrame:
        """Each allocator's bytes in use after every allocation, free and sample."""
        return self._analyze(memory_timeline)

    def rank_summary(self) -> pd.DataFrame:
        """A row per rank: how long it waited in collectives, how long it kept others waiting, and if it straggles."""
        return self._analyze(rank_summary)

    def collective_summary(self) -> pd.DataFrame:
        """A row per kind of collective and group: time, waiting, and the rank most waited for."""
        return self._analyze(collective_summary)

    def flop_summary(self) -> pd.DataFrame:
        """FLOPs, bytes and achieved rates of matmul, convolution, attention and elementwise ops, by shape."""
        return self._analyze(flop_summary)

    def advice(self) -> pd.DataFrame:
        """What to change, largest saving first, with evidence and a remedy. `attrs["scope"]` says what was examined."""
        from optap.advice.advisor import advise

        return self._analyze(advise)

    def check(self, checks: str | Iterable[str] | None = None) -> pd.DataFrame:
        """A row per fault that the sanitizer's `checks` find, errors first. Warns if some may have been missed."""
        from optap.sanitizer.checks import check_session

        return check_session(self._view, checks).frame()

    def diff(self, other: Session) -> pd.DataFrame:
        """The step, then its ranges, ops and kernels: whether each is new, gone, slower or faster in `other`."""
        changes = self._marked(diff(self._view, other._view))
        changes.attrs["simulated"] |= bool(other.devices["simulated"].any())
        return changes

    def __repr__(self) -> str:
        if "_view" not in vars(self):
            return "<optap.Session>"
        return f"<optap.Session {str(self.path)!r}{'' if self._view.snapshot.info.finished else ', unfinished'}>"

    def _repr_html_(self) -> str | None:
        from optap.charts.summary import summary_html

        try:
            return str(summary_html(self._view))
        except OptapError:  # inside its profile() block, or damaged: the plain repr is shown instead
            return None

    def _analyze(self, analysis: Callable[[View], pd.DataFrame]) -> pd.DataFrame:
        return self._marked(analysis(self._view))

    def _marked(self, result: pd.DataFrame) -> pd.DataFrame:
        for name in result.select_dtypes("category"):
            result[name] = _tidy(result[name])
        result.attrs["simulated"] = bool(self.devices["simulated"].any())
        return result

    def _never_ended(self) -> list[str]:
        """A line for each open runtime call, and each open op that has no open op inside it."""
        ops = self.integrity.open_ops
        return [
            f"{row['name'][:200]} (rank {row['rank_id']}, pid {row['pid']}, thread {row['tid']}), "
            f"open for {format_duration(row['duration_ns'])}"
            for rows in (self._unfinished(records.RUNTIME_CALLS), ops[~ops["id"].isin(ops["parent"].dropna())])
            for row in rows.to_dict("records")
        ]

    def _unfinished(self, frame: Frame) -> pd.DataFrame:
        return to_pandas(frame, self._view.unfinished(frame))

    def _frame(self, frame: Frame) -> pd.DataFrame:
        rows = to_pandas(frame, self._view.table(frame))
        rows.attrs["simulated"] = bool((rows if frame is records.DEVICES else self.devices)["simulated"].any())
        return rows


def load(
    path: str | os.PathLike[str],
    *,
    steps: Numbers = None,
    ranks: Numbers = None,
    devices: Numbers = None,
    time: Seconds = None,
    ranges: Names = None,
    cluster: object = None,
) -> Session:
    """Opens a session as it stands now, finished or not, or another profiler's file or folder.

    `steps`, `ranks` and `devices` each take a number or several, `ranges` a name or several, and `time` a start and
    an end in seconds after the first record. They narrow every frame.
    `cluster` is a Dask client, cluster or scheduler address, on which the summaries then run.
    """
    whole = _opened(View(_snapshot(Path(path)), Narrowing()))
    if cluster is not None:
        whole._view.snapshot.engine = DaskCluster(cluster)
    return whole.narrow(steps=steps, ranks=ranks, devices=devices, time=time, ranges=ranges)


def _opened(view: View) -> Session:
    session = Session(lambda: view)
    session._view = view
    return session


def _snapshot(path: Path) -> Snapshot:
    if os.path.lexists(path / MANIFEST):
        return Snapshot(path)
    from optap.pipeline.importing import import_traces

    folder = ScratchFolder()
    import_traces([path], folder.path)
    return Snapshot(folder)


def to_pandas(frame: Frame, table: pa.Table) -> pd.DataFrame:
    # Stored in the order they ended. A parent sorts before a child that starts in the same nanosecond.
    order = [(name, "ascending") for name in ("start_ns", "id") if name in table.column_names]
    table = table.unify_dictionaries().combine_chunks()
    if order:
        table = table.sort_by(order)
    columns = {}
    for column in frame.columns:
        if column.name == "repeated":  # a live view may bring rows that were stored without it
            columns[column.name] = pd.Series(repeated_in(table), copy=True)
        elif column.type == "text":
            columns[column.name] = _tidy(table[column.name].to_pandas())
        else:
            nullable = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}.get if column.nullable else None
            columns[column.name] = table[column.name].to_pandas(types_mapper=nullable)
    return pd.DataFrame(columns)


def _tidy(texts: pd.Series[Any]) -> pd.Series[Any]:
    used = texts.cat.remove_unused_categories()
    return used.cat.set_categories(pd.Index(sorted(used.cat.categories), dtype=str))
