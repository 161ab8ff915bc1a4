"""A recorded session as pandas frames."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import pandas as pd

from optap import records
from optap.analysis.gate import check_threshold, gate
from optap.errors import OptapError
from optap.query.counters import spread_counters
from optap.query.derived import WithDerivedColumns
from optap.query.engines import DaskCluster, Threads
from optap.query.filters import Filter, Names, Numbers, Seconds
from optap.query.frames import to_pandas
from optap.query.query import Query
from optap.query.selection import warn_of_unknown_ranges
from optap.records import Frame
from optap.reports.catalog import REPORTS
from optap.reports.comparison import compare
from optap.reports.declaration import finished
from optap.reports.path import predict
from optap.store.manifest import MANIFEST
from optap.store.scratch import ScratchFolder

if TYPE_CHECKING:
    from optap.charts.plots import Plots

_Method = TypeVar("_Method", bound=Callable[..., pd.DataFrame])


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


def _documents(*names: str) -> Callable[[_Method], _Method]:
    """Adds to a method's docstring those of the reports that it returns."""

    def documented(method: _Method) -> _Method:
        method.__doc__ = "\n\n".join(filter(None, [method.__doc__, *(REPORTS[name].docstring for name in names)]))
        return method

    return documented


def _report(name: str) -> Callable[[Session], pd.DataFrame]:
    def method(self: Session) -> pd.DataFrame:
        return REPORTS[name].run(self.query)

    method.__name__ = str(REPORTS[name].method).removesuffix("()")
    method.__qualname__ = f"Session.{method.__name__}"
    return _documents(name)(method)


class Session:
    """Made by `load` or `profile`. Each frame is read on first use; docs/frames.md lists the columns."""

    def __init__(self, open_query: Callable[[], Query]) -> None:
        self._open_query = open_query

    @cached_property
    def query(self) -> Query:
        """The query layer's object for these rows, which every analysis takes. It is for optap's own use."""
        return self._open_query()

    @property
    def path(self) -> Path:
        return self.query.directory

    if TYPE_CHECKING:  # the frames, which `_add_frames` makes into properties

        def __getattr__(self, frame: str) -> pd.DataFrame: ...

    @cached_property
    def integrity(self) -> Integrity:
        info = self.query.info
        open_ops = to_pandas(self.query.unfinished(records.OPS))
        return Integrity(info.finished, info.dropped, info.invalid, open_ops, info.all_warnings, info.unrecorded)

    @cached_property
    def plot(self) -> Plots:
        """The HTML report's charts as plotly figures, such as `plot.timeline()`."""
        from optap.charts.plots import Plots

        return Plots(self.query)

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
        origin_ns = 0 if time is None else self.query.origin_ns
        row_filter = Filter.from_arguments(origin_ns, steps, ranks, devices, time, ranges)
        for names in row_filter.ranges:
            warn_of_unknown_ranges(self.query, names)
        return _opened(self.query.within(row_filter))

    @_documents("op", "shape")
    def op_summary(self, *, by_shape: bool = False) -> pd.DataFrame:
        return REPORTS["shape" if by_shape else "op"].run(self.query)

    @_documents("kernel", "type")
    def kernel_summary(self, *, by_type: bool = False) -> pd.DataFrame:
        return REPORTS["type" if by_type else "kernel"].run(self.query)

    @_documents("module", "class")
    def module_summary(self, *, by_class: bool = False, depth: int | None = None) -> pd.DataFrame:
        """With `depth`, a module whose path has more parts than that counts as the one around it."""
        return REPORTS["class" if by_class else "module"].run(self.query, depth=depth)

    @_documents("function", "python-line")
    def function_summary(self, *, by_line: bool = False) -> pd.DataFrame:
        return REPORTS["python-line" if by_line else "function"].run(self.query)

    @_documents("memory-holder", "peak-line")
    def memory_holders(self, *, by_line: bool = False) -> pd.DataFrame:
        return REPORTS["peak-line" if by_line else "memory-holder"].run(self.query)

    thread_summary = _report("thread")
    line_summary = _report("line")
    compile_summary = _report("compile")
    fusion_summary = _report("fusion")
    flop_summary = _report("flops")
    launch_summary = _report("launch")
    call_summary = _report("call")
    transfer_summary = _report("transfer")
    step_summary = _report("step")
    request_summary = _report("request")
    range_summary = _report("range")
    breakdown = _report("device")
    idle_summary = _report("idle")
    memory_summary = _report("memory")
    memory_lines = _report("memory-line")
    out_of_memory = _report("oom")
    out_of_memory_holders = _report("oom-holder")
    memory_timeline = _report("memory-time")
    rank_summary = _report("rank")
    collective_summary = _report("collective")
    prediction = _report("prediction")
    critical_path = _report("path")

    def explain(self) -> pd.DataFrame:
        """Why the step takes as long as it does: its time by phase, cause and line. See docs/explain.md.

        `time_ns` adds up to `attrs["examined_ns"]`. `attrs["verdict"]` is the summary, in words, and `attrs["scope"]`
        says which steps and which rank were examined.
        """
        from optap.reports.explanation import explain

        return explain(self.query).rows

    def what_if(self, speedups: Mapping[str, float] | None = None, *, device: str | None = None) -> pd.DataFrame:
        """One row: `step_ns`, `predicted_ns` after a change, and the cause that is the `bound` then.

        `speedups` says how many times as fast each op, kernel, range, module, function, phase or cause becomes.
        `device` gives kernels the simulator's times for one of the catalog. See docs/what-if.md.
        """
        return predict(self.query, speedups, device)

    def advice(self) -> pd.DataFrame:
        """What to change, largest saving first, with evidence and a remedy. `attrs["scope"]` says what was examined."""
        from optap.advice.advisor import advise

        return finished(advise(self.query), self.query)

    def check(self, checks: str | Iterable[str] | None = None) -> pd.DataFrame:
        """A row per fault that the sanitizer's `checks` find, errors first. Warns if some may have been missed."""
        from optap.sanitizer.checks import check_session

        return check_session(self.query, checks).frame()

    def diff(self, other: Session) -> pd.DataFrame:
        """The step, then its causes, ranges, ops and kernels: which are new, gone, slower or faster in `other`."""
        return compare(self.query, other.query)

    def regressions(self, other: Session, *, fail_above: float) -> pd.DataFrame:
        """The rows of `diff(other)` that fail `optap diff --fail-above`, with `attrs["reasons"]` in words.

        Empty if `other` passes. Raises OptapError if a regression cannot be ruled out, as when `other` is incomplete.
        """
        check_threshold(fail_above)
        changes = compare(self.query, other.query, with_causes=False)
        result = gate(changes, [self.query, other.query], ["the baseline", "the new run"], fail_above)
        if result.doubt:
            raise OptapError(result.doubt)
        found = result.regressions.reset_index(drop=True)
        found.attrs["reasons"] = result.reasons
        return found

    def sql(self, query: str) -> pd.DataFrame:
        """Runs a query in DuckDB's SQL, in which each frame is a table. See docs/sql.md."""
        from optap.query.sql import run_sql

        result = run_sql(self.query, query)
        result.attrs["simulated"] = bool(self.devices["simulated"].any())
        return result

    def __repr__(self) -> str:
        if "query" not in vars(self):
            return "<optap.Session>"
        return f"<optap.Session {str(self.path)!r}{'' if self.query.info.finished else ', unfinished'}>"

    def _repr_html_(self) -> str | None:
        from optap.charts.summary import summary_html

        try:
            return str(summary_html(self.query))
        except OptapError:  # inside its profile() block, or damaged: the plain repr is shown instead
            return None

    @cached_property
    def _with_derived(self) -> WithDerivedColumns:
        return WithDerivedColumns(self.query)

    def _frame(self, frame: Frame) -> pd.DataFrame:
        rows = to_pandas(self._with_derived.table(frame))
        rows.attrs["simulated"] = bool((rows if frame is records.DEVICES else self.devices)["simulated"].any())
        return spread_counters(rows) if frame is records.KERNELS else rows


def _add_frames() -> None:
    for name, frame in records.FRAMES.items():
        rows = cached_property(partial(Session._frame, frame=frame))
        rows.__doc__ = frame.about
        rows.__set_name__(Session, name)
        setattr(Session, name, rows)


_add_frames()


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
    an end in seconds after the first record. They filter every frame.
    `cluster` is a Dask client, cluster or scheduler address, on which the summaries then run.
    """
    engine = Threads() if cluster is None else DaskCluster(cluster)
    whole = _opened(Query.open(_as_stored(Path(path)), engine))
    return whole.narrow(steps=steps, ranks=ranks, devices=devices, time=time, ranges=ranges)


def _opened(query: Query) -> Session:
    session = Session(lambda: query)
    session.query = query
    return session


def _as_stored(path: Path) -> Path | ScratchFolder:
    """Another profiler's trace is imported into a temporary folder."""
    if os.path.lexists(path / MANIFEST):
        return path
    from optap.ingest.importing import import_traces

    folder = ScratchFolder()
    import_traces([path], folder.path)
    return folder
