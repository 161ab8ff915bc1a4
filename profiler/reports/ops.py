"""Reports of ops: by name, shape, source line and module, and their FLOPs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import pandas as pd

from optap.analysis.rates import flop_summary, share_with_formula
from optap.analysis.sampling import scaled
from optap.analysis.shapes import shape_summary, with_shapes
from optap.analysis.sources import line_summary, module_summary
from optap.analysis.summaries import (
    OP_NAMES,
    has_ops,
    op_summary,
)
from optap.query.grouping import ratio
from optap.records import OPS
from optap.reports import columns as shared
from optap.reports.columns import ReportColumn
from optap.reports.data import TIMED_FRAMES, ReportData
from optap.reports.declaration import Report

_NAME = ReportColumn("name", "name", "op", "The op. `(unattributed)` holds the device work that no known op launched.")
_CALLS = ReportColumn("calls", "count", "calls", "Calls that ended.")
_HOST = ReportColumn("total_ns", "ns", "host", "Host time, including the ops that it called.")
_SELF_HOST = ReportColumn("self_ns", "ns", "self host", "Host time, excluding the ops that it called.")
_DEVICE = ReportColumn("device_ns", "ns", "device", "Time of the kernels and transfers launched anywhere inside it.")
_SELF_DEVICE = ReportColumn(
    "self_device_ns", "ns", "self device", "Time of the kernels and transfers that it launched."
)
_TIMES = [_CALLS, _HOST, _SELF_HOST, _DEVICE, _SELF_DEVICE, shared.P50, shared.P99]
_OWN_OPS = [
    ReportColumn("ops", "count", "ops", "The ops that it called itself. A backward op counts for its forward op."),
    _SELF_HOST._replace(meaning="Host time of those ops."),
    _SELF_DEVICE._replace(meaning="Time of the kernels and transfers that those ops launched."),
]
_TOP_OP = ReportColumn("top_op", "name", "top op", "The costliest of those ops.")
_SHARE = ReportColumn("share", "share", "share", "Its share of all device time or, with no device, of all host time.")
_RATE = ReportColumn("tflop_per_s", "TFLOP/s", "TFLOP/s", "The achieved rate of arithmetic.")


def _with_host_share(rows: pd.DataFrame) -> pd.DataFrame:
    return rows if rows["self_device_ns"].any() else rows.assign(share=ratio(rows["self_ns"], rows["self_ns"].sum()))


OP = Report(
    name="op",
    title="Ops by name",
    method="op_summary()",
    analysis=scaled(op_summary),
    columns=[_NAME, *_TIMES],
    derived=[_SHARE._replace(meaning="Its share of all self host time. Shown if there is no device time.")],
    prepare=_with_host_share,
    shown="name calls self_device_ns? self_ns? share device_ns? total_ns? p50_ns? p99_ns?",
    bars="self_device_ns self_ns",
    needs="ops or kernels",
    remarks=lambda rows, _: (
        ["no kernel names the op that launched it: try --by type or --by kernel"] * (not has_ops(rows))
    ),
    section="Ops",
    inputs=OP_NAMES,
    excerpt_of=(),
)

SHAPE = replace(
    OP,
    name="shape",
    title="Ops by shape",
    method="op_summary(by_shape=True)",
    analysis=scaled(shape_summary),
    columns=[_NAME, shared.INPUT_SHAPES, shared.INPUT_DTYPES, *_TIMES],
    derived=[shared.SHAPES, shared.DTYPE],
    prepare=with_shapes,
    shown="name shapes? calls self_device_ns? self_ns? dtype? device_ns? total_ns? p50_ns? p99_ns?",
    remarks=lambda rows, _: ["no shapes were recorded"] * bool(rows["input_shapes"].isna().all()),
    rows_shown=40,
    inputs={OPS: ["input_shapes"]},
    excerpt_of=TIMED_FRAMES,
)


def _with_source(rows: pd.DataFrame) -> pd.DataFrame:
    source = (rows["file"].astype("string") + (":" + rows["line"].astype("string")).fillna("")).fillna("(no line)")
    cost = rows["self_device_ns" if rows["self_device_ns"].any() else "self_ns"]
    short = ["/".join(path.split("/")[-2:]) for path in source]
    return rows.assign(source=source, short_name=short, share=ratio(cost, cost.sum()))


LINE = Report(
    name="line",
    title="Ops by line",
    method="line_summary()",
    analysis=scaled(line_summary),
    columns=[
        ReportColumn("file", "name", "", "The Python file."),
        ReportColumn("line", "id", "", "The line in that file."),
        *_OWN_OPS,
        _TOP_OP,
    ],
    derived=[ReportColumn("source", "name", "line", "The Python file and line."), _SHARE],
    prepare=_with_source,
    shown="source ops self_device_ns? self_ns share top_op",
    bars="self_device_ns self_ns",
    misleading_on_cpu=["self_device_ns"],
    needs="source lines: record with --stacks",
    rows_shown=40,
    section="Ops",
    inputs={OPS: ["file"]},
)


def _with_module_share(rows: pd.DataFrame) -> pd.DataFrame:
    cost, own = ("device_ns", "self_device_ns") if rows["device_ns"].any() else ("total_ns", "self_ns")
    key = "module" if "module" in rows else "module_class"
    names = rows[key].astype(object).fillna("(no module)")
    return rows.assign(**{key: names}, share=ratio(rows[cost], rows[own].sum()))


MODULE = replace(
    LINE,
    name="module",
    title="Ops by module",
    method="module_summary()",
    analysis=scaled(module_summary),
    columns=[
        ReportColumn("module", "name", "module", "The module's path in the model."),
        *_OWN_OPS,
        _HOST._replace(meaning="Host time of its ops, including the modules inside it."),
        _DEVICE._replace(meaning="Device time of its ops, including the modules inside it."),
        _TOP_OP,
    ],
    derived=[_SHARE],
    prepare=_with_module_share,
    shown="module device_ns? total_ns share self_device_ns? self_ns ops top_op",
    misleading_on_cpu=["device_ns", "self_device_ns"],
    needs="ops in modules: record with --stacks",
)

CLASS = replace(
    MODULE,
    name="class",
    title="Ops by module class",
    method="module_summary(by_class=True)",
    analysis=scaled(partial(module_summary, by_class=True)),
    columns=[
        ReportColumn("module_class", "name", "class", "The class, or `(unknown)` if an older optap recorded the ops."),
        ReportColumn("modules", "count", "modules", "How many modules of this class ran."),
        *MODULE.columns[1:],
    ],
    shown="module_class modules device_ns? total_ns share self_device_ns? self_ns ops top_op",
    inputs={OPS: ["module_classes"]},
)


def _with_rates(rows: pd.DataFrame) -> pd.DataFrame:
    rows = with_shapes(rows).assign(tflop_per_s=rows["tflop_per_s"].where(rows["flops"] > 0))
    if rows["on_device"].any():  # beside kernels, the host's own arithmetic is bookkeeping
        return rows[rows["on_device"]]
    return rows.assign(gflop_per_s=rows["tflop_per_s"] * 1000).drop(columns="tflop_per_s")


def _coverage(rows: pd.DataFrame, data: ReportData) -> Iterator[str]:
    if rows["on_device"].any():
        share = share_with_formula(data.query, rows)
        yield f"ops with a cost formula take {share:.0%} of the device time outside collectives"
    else:
        yield "rates are computed from host time"


FLOPS = Report(
    name="flops",
    title="FLOPs and bytes",
    method="flop_summary()",
    analysis=scaled(flop_summary),
    columns=[
        _NAME._replace(meaning="The op, or the type of a kernel that has no op."),
        shared.INPUT_SHAPES,
        ReportColumn("kind", "text", "", "Which formula gave its cost."),
        shared.DTYPE._replace(meaning="The data type that it computed in."),
        ReportColumn("on_device", "flag", "", "Whether it launched device work."),
        _CALLS,
        ReportColumn("time_ns", "ns", "time", "Its device time or, if it launched nothing, its host time."),
        ReportColumn("flops", "count", "", "The floating-point operations of all its calls."),
        ReportColumn("bytes", "bytes", "", "The least that they move: each input read and each output written once."),
        _RATE,
        ReportColumn("gb_per_s", "GB/s", "GB/s", "The achieved memory bandwidth."),
        ReportColumn("flops_per_byte", "FLOP/B", "FLOP/B", "Arithmetic intensity: FLOPs for each byte moved."),
    ],
    derived=[
        shared.SHAPES,
        ReportColumn("gflop_per_s", "GFLOP/s", "GFLOP/s", "The achieved rate of arithmetic, on a CPU."),
        ReportColumn("roof_share", "share", "of peak", "In HTML, its share of the rate that the roofline allows."),
    ],
    prepare=_with_rates,
    shown="name shapes time_ns tflop_per_s gflop_per_s gb_per_s calls dtype flops_per_byte roof_share",
    bars="time_ns",
    needs="ops with both shapes and a cost formula",
    remarks=_coverage,
    rows_shown=40,
)
