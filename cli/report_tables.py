"""Each report as people see it: what matters first, under short headings, without columns that say nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from optap.analysis.breakdown import runs_on_cpu
from optap.analysis.memory import EARLIER, SMALL_OR_EARLIER
from optap.analysis.shapes import with_shapes
from optap.analysis.summaries import UNATTRIBUTED, tells_engines
from optap.hardware.device_names import device_names, product_name
from optap.query.grouping import ratio
from optap.records import KERNELS, TRANSFERS
from optap.session import Session
from optap.sinks.results import ops_for_people
from optap.util.text import format_duration

_TIME_SLICES = 20
_BAR_WIDTH = 24
_DEVICES_NAMED = 4
# There they tell only of collectives, and would pass for all the work.
_MISLEADING_ON_CPU = {
    "line": ["self_device_ns"],
    "module": ["device_ns", "self_device_ns"],
    "step": ["busy_ns"],
    "rank": ["idle_ns"],
}


def for_people(by: str, result: pd.DataFrame, *, on_cpu: bool = False) -> pd.DataFrame:
    return _TABLES[by](result.assign(**dict.fromkeys(_MISLEADING_ON_CPU.get(by, []), 0)) if on_cpu else result)


def with_device_names(table: pd.DataFrame, session: Session) -> pd.DataFrame:
    if "device" not in table:
        return table
    names = device_names(session.devices.to_dict("records"))
    return table.assign(device=[names.get(device, "unknown") for device in table["device"]])


def remarks(by: str, result: pd.DataFrame, session: Session) -> Iterator[str]:
    """What a reader would otherwise misread or miss. The result is not empty."""
    if "device" in result and result["device"].nunique() <= _DEVICES_NAMED:
        devices = session.devices.to_dict("records")
        names = device_names(devices)
        for row in devices:
            if (result["device"] == row["device"]).any() and (row["runtime"] != "host" or row["name"] != "cpu"):
                yield f"{names[row['device']]}: {product_name(row)}"
    if by == "shape" and result["input_shapes"].isna().all():
        yield "no shapes were recorded"
    elif by == "op" and (result["name"] == UNATTRIBUTED).all():
        yield "the kernels name no op that launched them: try --by type or --by kernel"
    elif by in ("device", "idle") and runs_on_cpu(session.devices):
        yield "a CPU's only tasks are collectives, so its time in ops counts as idle here: see --by rank or --by step"
    elif by == "idle" and result["idle_ns"].any() and result["other_ns"].equals(result["idle_ns"]):
        yield "no gap ends in a task that the host is known to have launched late, so all count as other"
    elif by == "flops" and result["on_device"].any():
        tasks = (rows for frame in (KERNELS, TRANSFERS) for rows in session.query.scan(frame, ["duration_ns"]))
        device_ns = sum(rows["duration_ns"].to_numpy().sum() for rows in tasks)
        device_ns -= session.breakdown()["communication_ns"].sum()
        share = result["time_ns"][result["on_device"]].sum() / max(1, device_ns)
        yield f"ops with a cost formula take {share:.0%} of the device time outside collectives"
    elif by == "flops":
        yield "rates are by time on the host"
    elif by == "memory-holder" and result["blocks"][~result["name"].isin([EARLIER, SMALL_OR_EARLIER])].isna().any():
        yield "for a sampled allocator, a holder is the op in which usage rose and stayed up until the peak"
    elif by == "rank":
        for row in result[result["straggler"]].to_dict("records"):
            waited = format_duration(row["caused_wait_ns"])
            reason = f"the others waited {waited} for it" if row["matched"] else "it takes longer than most"
            yield f"rank {row['rank_id']} is a straggler: {reason}"


def _choose(rows: pd.DataFrame, *columns: str, **sources: str) -> pd.DataFrame:
    """Columns in order, each taken from `sources` if named there. Those ending in ? are left out when blank."""
    chosen = {}
    for column in columns:
        name = column.removesuffix("?")
        values = rows[sources.get(name, name)]
        if name == column or any(value != 0 for value in values.dropna().tolist()):
            chosen[name] = values
    return pd.DataFrame(chosen)


def _varying(rows: pd.DataFrame, *columns: str) -> list[str]:
    return [name for name in columns if rows[name].nunique(dropna=False) > 1]


def _share(rows: pd.DataFrame, column: str) -> pd.DataFrame:
    return rows.assign(share=ratio(rows[column], rows[column].sum()))


def _shapes(rows: pd.DataFrame) -> pd.DataFrame:
    times = ["self_device_ns?", "self_ns?", "dtype?", "device_ns?", "total_ns?", "p50_ns?", "p99_ns?"]
    return _choose(with_shapes(rows), "name", "shapes?", "calls", *times)


def _lines(rows: pd.DataFrame) -> pd.DataFrame:
    places = zip(rows["file"], rows["line"], strict=True)
    names = [_place(file, line) if isinstance(file, str) else "(none)" for file, line in places]
    rows = _share(rows.assign(line=names), "self_device_ns" if rows["self_device_ns"].any() else "self_ns")
    return _choose(rows, "line", "ops", "self_device_ns?", "self_ns", "share", "top_op")


def _place(file: str, line: int) -> str:
    return "/".join(file.split("/")[-2:]) + ("" if pd.isna(line) else f":{line}")


def _modules(rows: pd.DataFrame) -> pd.DataFrame:
    cost, own = ("device_ns", "self_device_ns") if rows["device_ns"].any() else ("total_ns", "self_ns")
    rows = rows.assign(module=rows["module"].astype(object).fillna("(none)"), share=ratio(rows[cost], rows[own].sum()))
    return _choose(rows, "module", "device_ns?", "total_ns", "share", "self_device_ns?", "self_ns", "ops", "top_op")


def _kernels(rows: pd.DataFrame) -> pd.DataFrame:
    times = ["mean_ns", "p50_ns", "p99_ns", "min_ns", "max_ns"]
    engine = ["engine"] * tells_engines(rows)
    return _choose(_share(rows, "total_ns"), "name", *engine, "calls", "total_ns", "share", *times, name="short_name")


def _calls(rows: pd.DataFrame) -> pd.DataFrame:
    return _kernels(rows.assign(short_name=rows["name"]))


def _flops(rows: pd.DataFrame) -> pd.DataFrame:
    if rows["on_device"].any():  # beside kernels, the host's own arithmetic is bookkeeping
        rows = rows[rows["on_device"]]
    rows = with_shapes(rows).assign(tflop_per_s=rows["tflop_per_s"].where(rows["flops"] > 0))
    rate = "tflop_per_s"
    if not rows["on_device"].any():
        rows, rate = rows.assign(gflop_per_s=rows[rate] * 1000), "gflop_per_s"
    return _choose(rows, "name", "shapes", "time_ns", rate, "gb_per_s", "calls", "dtype", "flops_per_byte")


def _steps(rows: pd.DataFrame) -> pd.DataFrame:
    shares_rank = rows.duplicated(["step", "rank_id"]).any()
    who = [*_varying(rows, "rank_id"), *(["pid"] if shares_rank else [])]
    device = ["busy_ns?", "compute_ns?", "comm_ns?", "overlap_ns?", "kernels?"]
    names = {"comm_ns": "communication_ns", "in_ops_ns": "op_ns"}
    return _choose(rows, "step", *who, "duration_ns", *device, "in_ops_ns?", "ops?", **names)


def _ranges(rows: pd.DataFrame) -> pd.DataFrame:
    return _choose(rows, "name", "calls", "total_ns", "device_ns?", "kernels?", "p50_ns", "p99_ns")


def _devices(rows: pd.DataFrame) -> pd.DataFrame:
    exposed_ns = rows["communication_ns"] - rows["overlap_ns"]
    rows = rows.assign(
        idle_share=ratio(rows["idle_ns"], rows["span_ns"]),
        exposed_ns=exposed_ns,
        copies_ns=rows["span_ns"] - rows["idle_ns"] - rows["compute_ns"] - exposed_ns,
    )
    communication = ["comm_ns?", "overlap_ns?", "exposed_ns?", "copies_ns?"]
    columns = ["device", "span_ns", "idle_ns", "idle_share", "compute_ns", *communication]
    return _choose(rows, *columns, comm_ns="communication_ns")


def _idle(rows: pd.DataFrame) -> pd.DataFrame:
    columns = ["device", "idle_ns", "host_late_ns", "in_sync_ns", "other_ns", "after_sync_ns?", "gaps", "longest_ns"]
    return _choose(rows, *columns, host_late_ns="host_ns", in_sync_ns="sync_ns", longest_ns="longest_gap_ns")


def _launches(rows: pd.DataFrame) -> pd.DataFrame:
    delays = ["delay_p50_ns", "delay_p99_ns", "delay_min_ns", "delay_max_ns"]
    return _choose(rows, "name", "calls", "launch_ns", "device_ns", *delays, name="short_name")


def _transfers(rows: pd.DataFrame) -> pd.DataFrame:
    sizes = ["bytes?", "gb_per_s?", "best_gb_per_s?", "mean_bytes?"]
    return _choose(rows, "direction", *_varying(rows, "device"), "calls", "total_ns", *sizes)


def _pool(rows: pd.DataFrame) -> list[str]:
    shares_device = rows.groupby("device")["pid"].nunique().max() > 1
    return ["device", *(["pid"] if shares_device else []), "allocator?"]


def _memory(rows: pd.DataFrame) -> pd.DataFrame:
    columns = [*_pool(rows), "peak_bytes", "last_bytes", "reserved_bytes?", "peak_op", "top_holder"]
    return _choose(rows, *columns, reserved_bytes="peak_reserved_bytes")


def _holders(rows: pd.DataFrame) -> pd.DataFrame:
    return _choose(rows, "name", *_pool(rows), "bytes", "share", "blocks?")


def _memory_over_time(rows: pd.DataFrame) -> pd.DataFrame:
    """The highest point in each slice of the run."""
    pool = ["device", "pid", "allocator"]
    rows = rows.assign(after_ns=rows["start_ns"] - (rows["start_ns"].min() if len(rows) else 0))
    slices = rows["after_ns"] // (rows["after_ns"].max() // _TIME_SLICES + 1)
    rows = rows.loc[rows.assign(slice=slices).groupby([*pool, "slice"], observed=True, dropna=False)["bytes"].idxmax()]
    peaks = rows.groupby(pool, observed=True, dropna=False)["bytes"].transform("max")
    lengths = np.nan_to_num(ratio(rows["bytes"], peaks) * _BAR_WIDTH).round().astype(int)
    rows = rows.assign(of_peak=["#" * length for length in lengths])
    return _choose(rows, *_pool(rows), "after_ns", "bytes", "reserved_bytes?", "of_peak")


def _ranks(rows: pd.DataFrame) -> pd.DataFrame:
    waiting = ["waited_ns?", "awaited_ns?", "last_in?"]
    columns = ["rank_id", "step_p50_ns?", "compute_ns?", "comm_ns?", *waiting, "idle_ns?", "in_ops_ns?", "steps?"]
    columns.append("skew_ns?")
    names = {"waited_ns": "wait_ns", "awaited_ns": "caused_wait_ns", "last_in": "arrived_last"}
    return _choose(rows, *columns, comm_ns="communication_ns", in_ops_ns="op_ns", skew_ns="clock_skew_ns", **names)


def _collectives(rows: pd.DataFrame) -> pd.DataFrame:
    columns = ["name", *_varying(rows, "group"), "calls", "total_ns", "wait_ns?", "for_rank?", "bytes?", "gb_per_s?"]
    rows = rows.assign(for_rank=rows["waited_for"].astype("string"))
    return _choose(rows, *columns, name="short_name")


_TABLES: dict[str, Callable[[pd.DataFrame], pd.DataFrame]] = {
    "op": ops_for_people,
    "shape": _shapes,
    "line": _lines,
    "module": _modules,
    "kernel": _kernels,
    "type": _kernels,
    "call": _calls,
    "flops": _flops,
    "step": _steps,
    "range": _ranges,
    "device": _devices,
    "idle": _idle,
    "launch": _launches,
    "transfer": _transfers,
    "memory": _memory,
    "memory-holder": _holders,
    "memory-time": _memory_over_time,
    "rank": _ranks,
    "collective": _collectives,
}
