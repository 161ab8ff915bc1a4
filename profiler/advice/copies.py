"""Rules for copies: too small, from pageable memory, or with nothing running beside them."""

from __future__ import annotations

from collections.abc import Iterator

import pandas as pd

from optap.advice.findings import Finding, commonest, label, largest, sentences, took
from optap.advice.timeline import ProcessTimeline
from optap.analysis.activity import LONG_GAP_NS
from optap.frameworks.framework import Role
from optap.frameworks.ops import matcher
from optap.query.grouping import first_known, matches, pick
from optap.query.intervals import Intervals, bounds
from optap.util.text import format_bytes

_SMALL_BYTES = 64 << 10  # a copy of this size takes about as long to move as to set up
_LEAST_SMALL, _LEAST_SMALL_A_STEP = 20, 5
_WHERE = {
    "host_to_device": "to the device",
    "device_to_host": "to the host",
    "device_to_device": "within the device",
    "peer_to_peer": "between devices",
}
_GATHER = {
    "host_to_device": "Stack the tensors on the host and copy them once. Move constants out of the loop.",
    "device_to_host": "Stack the results on the device and copy them once.",
}


def small_copies(timeline: ProcessTimeline) -> Iterator[Finding]:
    if (copies := _copies(timeline)).empty:
        return
    # The copy behind .item() is host_sync's.
    reads_scalar = matches(timeline.op_names(copies["op"]), matcher(Role.ITEM_COPY))
    small = copies[copies["bytes"].between(0, _SMALL_BYTES - 1) & ~reads_scalar]
    ops = timeline.called_op(small["op"])
    callers = first_known(timeline.op_names(pick(timeline.tree.parents, ops)), timeline.op_names(ops))
    small = small.assign(called=ops, caller=callers.array, from_ddp=matches(callers, matcher(Role.GRADIENT_COPY)))
    for (direction, from_ddp), own in small.groupby(["name", "from_ddp"], observed=True):
        if len(own) < max(_LEAST_SMALL, _LEAST_SMALL_A_STEP * len(timeline.steps)):
            continue
        gaps = timeline.late_launches
        gaps = gaps[gaps["task"].isin(own.index) & (gaps["lost_ns"] < LONG_GAP_NS)]
        waiting = Intervals.of(gaps) & timeline.waiting_for_host()
        ops = own["called"].to_numpy()
        yield Finding(
            "small_copies",
            f"Many small copies {'of gradients ' if from_ddp else ''}{_WHERE[str(direction)]}",
            sentences(
                f"{len(own):,} copies, with a median size of {format_bytes(int(own['bytes'].median()))}, took "
                f"{took(own['duration_ns'].sum())}, and the device waited {took(waiting.total_ns)} for the host to "
                "issue them.",
                (ops >= 0).any() and f"They came from {commonest(own['caller'])}.",
            ),
            "Pass gradient_as_bucket_view=True to DistributedDataParallel, which then does not copy gradients back."
            if from_ddp
            else _GATHER.get(str(direction), "Keep the tensors in one buffer and copy that, or use views of it."),
            waiting | _exposed(timeline, own),
            f"{direction}{' of gradients' if from_ddp else ''}",
            timeline.source(ops),
        )


def pageable_copies(timeline: ProcessTimeline) -> Iterator[Finding]:
    if (copies := _copies(timeline)).empty:
        return
    pageable = copies[(copies["host_memory"] == "pageable") & (copies["bytes"] >= _SMALL_BYTES)]
    # Without steps, copies that all come before the first kernel are the loading of the model.
    if not len(timeline.steps) and len(timeline.kernels):
        pageable = pageable[pageable["start_ns"] > timeline.kernels["start_ns"].iloc[0]]
    for direction, own in pageable.groupby("name", observed=True):
        halves = Intervals.ending_at(bounds(own)[1], own["duration_ns"] // 2)
        yield Finding(
            "pageable_copies",
            f"Copies {_WHERE[str(direction)]} use pageable memory",
            f"{_moved(own)} The driver stages each through a buffer of its own, while the host waits.",
            "Use pinned memory, which is about twice as fast and lets the copy run beside kernels: "
            + (
                "give the DataLoader pin_memory=True or call .pin_memory(), then .to(device, non_blocking=True)."
                if direction == "host_to_device"
                else "copy into a buffer made with pin_memory=True, with non_blocking=True."
            ),
            halves - Intervals.of(timeline.kernels),
            str(direction),
            timeline.source(own["op"], own["duration_ns"]),
        )


def exposed_copies(timeline: ProcessTimeline) -> Iterator[Finding]:
    if (copies := _copies(timeline)).empty or timeline.kernels.empty:
        return
    copies = copies[(copies["name"] != "device_to_device") & (copies["bytes"] >= _SMALL_BYTES)]
    if not len(timeline.steps):
        first, last = timeline.kernels["start_ns"].iloc[[0, -1]]
        copies = copies[copies["start_ns"].between(first, last)]
    for direction, own in copies.groupby("name", observed=True):
        saved, compute_ns = _exposed(timeline, own), Intervals.of(timeline.kernels).total_ns
        ops = timeline.called_op(own["op"])
        callers = largest(timeline.op_names(ops), own["duration_ns"], 1)
        too_much_to_hide = saved.total_ns > compute_ns
        yield Finding(
            "exposed_copies",
            f"Kernels wait for copies {_WHERE[str(direction)]}",
            sentences(
                _moved(own),
                f"No kernel ran during {took(saved.total_ns)} of that; all kernels took {took(compute_ns)}.",
                callers and f"Most came from {label(callers[0][0])}.",
            ),
            "There is too little compute to hide them, so move less: keep weights and data that are used again on the "
            "device, or send a narrower dtype."
            if too_much_to_hide
            else "Copy the next batch on a stream of its own while this one computes, or send a narrower dtype.",
            saved,
            str(direction),
            timeline.source(ops, own["duration_ns"]),
            least_share=0.05,
        )


def _copies(timeline: ProcessTimeline) -> pd.DataFrame:
    tasks = timeline.tasks
    return tasks[~tasks["is_kernel"] & tasks["name"].isin(_WHERE) & timeline.on_device]


def _exposed(timeline: ProcessTimeline, copies: pd.DataFrame) -> Intervals:
    return timeline.faster(copies, copies["duration_ns"]) - Intervals.of(timeline.kernels)


def _moved(copies: pd.DataFrame) -> str:
    moved, time_ns = int(copies["bytes"].sum()), int(copies["duration_ns"].sum())
    count = f"{len(copies):,} copies" if len(copies) > 1 else "1 copy"
    return f"{count} moved {format_bytes(moved)} in {took(time_ns)} ({moved / max(time_ns, 1):.1f} GB/s)."
