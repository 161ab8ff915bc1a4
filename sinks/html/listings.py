"""The report's tables: the analysis behind each, and its columns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

import pandas as pd

from optap.analysis.launches import launch_summary
from optap.analysis.memory import summary_and_holders
from optap.analysis.ranges import range_summary
from optap.analysis.ranks import collective_summary, rank_summary
from optap.analysis.shapes import shape_summary, with_shapes
from optap.analysis.sources import line_summary, module_summary
from optap.analysis.steps import step_summary
from optap.analysis.summaries import UNATTRIBUTED, CallSummary, summarize, tells_engines
from optap.analysis.transfers import transfer_summary
from optap.charts.bars import TIMED_FRAMES
from optap.charts.roofline import rates
from optap.charts.style import NothingToShow
from optap.frameworks.kernel_names import with_short_names
from optap.hardware.device_names import device_name
from optap.query.columns import read
from optap.query.grouping import Groups, first_known, largest_first, locate, pick_text, ratio
from optap.query.query import Query
from optap.records import DEVICES, KERNELS, MEMORY, OPS, RANGES, RUNTIME_CALLS
from optap.reports.data import ReportData
from optap.sinks.html.tables import HtmlTable

_OP_TIMES = "calls self_device_ns device_ns self_ns host_total_ns p50_ns p99_ns"
_KERNEL_TIMES = "calls total_ns share mean_ns p50_ns p99_ns min_ns max_ns"
_INPUTS = ["input_shapes", "input_dtypes"]


class Listings:
    def __init__(self, data: ReportData) -> None:
        self._data = data

    def ops(self) -> HtmlTable:
        if (self._data.ops["name"] == UNATTRIBUTED).all():
            raise NothingToShow("There are no ops.")
        return _of_ops(self._data.ops, "name")

    def shapes(self) -> HtmlTable:
        if not self._data.rows(OPS):
            raise NothingToShow("There are no ops.")
        rows, notes = self._data.analyze(shape_summary, *TIMED_FRAMES)
        return _of_ops(_needing_shapes(rows), "name shapes dtype", notes)

    def lines(self) -> HtmlTable:
        rows, notes = self._from_stacks(line_summary)
        source = (rows["file"].astype("string") + ":" + rows["line"].astype("string")).fillna("(no line)")
        return _of_ops(rows.assign(source=source), "source top_op ops", notes)

    def modules(self) -> HtmlTable:
        rows, notes = self._from_stacks(module_summary)
        return _of_ops(
            rows.assign(module=rows["module"].astype("string").fillna("(no module)")), "module top_op ops", notes
        )

    def kernels(self) -> HtmlTable:
        return _of_kernels(self._data.kernels, "name")

    def kernel_types(self) -> HtmlTable:
        return _of_kernels(self._data.kernel_types, "name")

    def kernel_shapes(self) -> HtmlTable:
        if not self._data.rows(KERNELS):
            raise NothingToShow("There are no kernels.")
        rows, notes = self._data.analyze(_kernels_by_shape, *TIMED_FRAMES)
        table = _of_kernels(_needing_shapes(rows), "name op_name shapes dtype")
        columns = f"name {'engine ' * tells_engines(rows)}op_name shapes dtype calls total_ns share p50_ns p99_ns"
        return HtmlTable(table.rows, columns, notes, table.bars)

    def launches(self) -> HtmlTable:
        if not self._data.rows(RUNTIME_CALLS):
            raise NothingToShow("There are no runtime calls.")
        rows, notes = self._analyze(launch_summary, "kernels with a launch call")
        return HtmlTable(rows, "name calls launch_ns device_ns delay_p50_ns delay_p99_ns", notes, "launch_ns")

    def calls(self) -> HtmlTable:
        return _of_kernels(_needed(summarize(CallSummary, self._data.query), "runtime calls"), "name")

    def transfers(self) -> HtmlTable:
        rows = self._on_devices(_needed(transfer_summary(self._data.query), "transfers"))
        return HtmlTable(rows, "direction on calls total_ns bytes mean_bytes gb_per_s best_gb_per_s", bars="total_ns")

    def ranges(self) -> HtmlTable:
        if not self._data.rows(RANGES):
            raise NothingToShow("There are no ranges. They come from record_function, optap.range and NVTX.")
        rows, notes = self._data.analyze(range_summary, RANGES, *TIMED_FRAMES)
        rows = _needed(rows, "ranges that ended").rename(columns={"total_ns": "host_total_ns"})
        return HtmlTable(
            rows, "name calls host_total_ns device_ns kernels p50_ns p99_ns", notes, "host_total_ns device_ns"
        )

    def steps(self) -> HtmlTable:
        rows, notes = self._analyze(step_summary, "steps")
        who = "rank_id " * (rows["rank_id"].nunique() > 1) + "pid " * bool(rows.duplicated(["step", "rank_id"]).any())
        times = "duration_ns busy_ns compute_ns communication_ns overlap_ns op_ns kernels ops"
        return HtmlTable(rows, f"step {who}{times}", notes, "duration_ns")

    def peaks(self) -> HtmlTable:
        return self._of_memory(self._memory[0], "on pid allocator peak_bytes last_bytes peak_reserved_bytes top_holder")

    def holders(self) -> HtmlTable:
        return self._of_memory(self._memory[1], "name on pid allocator bytes share blocks")

    def rates(self) -> HtmlTable:
        rows, _, notes = rates(self._data)
        rows = with_shapes(rows).assign(gflop_per_s=rows["tflop_per_s"] * 1000)
        rate = "tflop_per_s" if rows["on_device"].any() else "gflop_per_s"
        return HtmlTable(
            rows, f"name shapes dtype calls time_ns {rate} gb_per_s flops_per_byte roof_share", notes, "time_ns"
        )

    def ranks(self) -> HtmlTable:
        rows, notes = self._analyze(rank_summary, "ranks")
        idle = "" if self._data.on_cpu else "idle_ns "
        times = f"step_p50_ns compute_ns communication_ns {idle}op_ns wait_ns caused_wait_ns arrived_last"
        return HtmlTable(rows, f"rank_id straggler steps {times}", notes, "caused_wait_ns")

    def collectives(self) -> HtmlTable:
        rows, notes = self._analyze(collective_summary, "collectives")
        return HtmlTable(rows, "name group calls matched total_ns wait_ns waited_for bytes gb_per_s", notes, "total_ns")

    def devices(self) -> HtmlTable:
        rows = _needed(self._data.query.table(DEVICES).to_pandas(integer_object_nulls=False), "devices")
        rows = rows.rename(columns={"name": "product"}).astype({"cores": "Int64", "memory_bytes": "Int64"})
        rows["on"] = list(map(device_name, rows.to_dict("records")))
        columns = "on product simulated vendor arch runtime cores memory_bytes host rank_id pid"
        return HtmlTable(rows.sort_values("device"), columns)

    def _analyze(self, analysis: Callable[[Query], pd.DataFrame], what: str) -> tuple[pd.DataFrame, Sequence[str]]:
        rows, notes = self._data.analyze(analysis, *TIMED_FRAMES)
        return _needed(rows, what), notes

    def _from_stacks(self, analysis: Callable[[Query], pd.DataFrame]) -> tuple[pd.DataFrame, Sequence[str]]:
        if all(rows["file"].null_count == len(rows) for rows in self._data.excerpt_for(OPS).query.scan(OPS, ["file"])):
            raise NothingToShow("No source lines were recorded.")
        return self._analyze(analysis, "source lines")

    @cached_property
    def _memory(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        if not self._data.rows(MEMORY):
            raise NothingToShow("There are no memory records.")
        return summary_and_holders(self._data.query)

    def _of_memory(self, rows: pd.DataFrame, columns: str) -> HtmlTable:
        return HtmlTable(self._on_devices(_needed(rows, "sized memory records")), columns, bars="bytes peak_bytes")

    def _on_devices(self, rows: pd.DataFrame) -> pd.DataFrame:
        return rows.assign(on=[self._data.device_label(device) for device in rows["device"]])


def _needed(rows: pd.DataFrame, what: str) -> pd.DataFrame:
    if rows.empty:
        raise NothingToShow(f"There are no {what}.")
    return rows


def _needing_shapes(rows: pd.DataFrame) -> pd.DataFrame:
    if rows["input_shapes"].isna().all():
        raise NothingToShow("No shapes were recorded.")
    return with_shapes(rows)


def _of_ops(rows: pd.DataFrame, keys: str, notes: Sequence[str] = ()) -> HtmlTable:
    return HtmlTable(
        rows.rename(columns={"total_ns": "host_total_ns"}), f"{keys} {_OP_TIMES}", notes, "self_device_ns self_ns"
    )


def _of_kernels(rows: pd.DataFrame, keys: str) -> HtmlTable:
    share = ratio(_needed(rows, "kernels")["total_ns"], rows["total_ns"].sum())
    return HtmlTable(
        rows.assign(share=share), f"{keys} {'engine ' * tells_engines(rows)}{_KERNEL_TIMES}", bars="total_ns"
    )


def _kernels_by_shape(query: Query) -> pd.DataFrame:
    """A kernel that does not give its own inputs takes those of the op that launched it."""
    kernels = read(query, KERNELS, "name", "engine", "op", "op_name", *_INPUTS, "duration_ns")
    ops = read(query, OPS, "id", *_INPUTS)
    launchers = locate(ops["id"], kernels["op"])
    kernels = kernels.assign(**{name: first_known(kernels[name], pick_text(ops[name], launchers)) for name in _INPUTS})
    groups = Groups(kernels, ["name", "engine", "op_name", *_INPUTS])
    summary = groups.keys.join(groups.duration_stats(kernels["duration_ns"]))
    return with_short_names(largest_first(summary, summary["total_ns"]))
