"""Rules for ops and kernels that are so small that dispatching them takes most of the time."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd

from optap.advice.findings import Finding, commonest, kernel_label, largest, listed, percent, sentences, took
from optap.advice.timeline import ProcessTimeline
from optap.analysis.activity import LONG_GAP_NS
from optap.frameworks.framework import Role
from optap.frameworks.ops import matcher
from optap.query.grouping import first_known, matches
from optap.query.intervals import Intervals, bounds
from optap.util.arrays import Flags
from optap.util.text import plural

_NEIGHBOURS = 17
_TINY_KERNEL_NS = 100_000
_LEAST_LATE_LAUNCHES = 20
_TINY_OP_NS = 20_000
_PYTHON_BETWEEN_OPS_NS = 50_000
_DISPATCH_NS = 3_000
_LEAST_TINY_OPS = 200
_IS_READ = matcher(Role.ITEM, Role.CONDITION)
_LEAST_READS, _LEAST_READS_A_STEP = 100, 20

_FUSED_OPTIMIZER = "Create the optimizer with fused=True, or foreach=True, so that one call updates many parameters."


def launch_bound(timeline: ProcessTimeline) -> Iterator[Finding]:
    tasks = timeline.tasks
    if not timeline.on_device:
        return
    idle = timeline.waiting_for_host()
    gaps = timeline.late_launches
    gaps = gaps[(gaps["lost_ns"] < LONG_GAP_NS) & (idle.within(*bounds(gaps)) > 0)]
    is_late = np.zeros(len(tasks), np.bool_)
    is_late[gaps["task"]] = True
    among_tiny = _common(is_late, 0.25) & _common(tasks["duration_ns"].to_numpy() < _TINY_KERNEL_NS, 0.5)
    gaps = gaps[among_tiny[gaps["task"]]]
    optimizing = timeline.in_optimizer.contains(tasks["launch_start_ns"].to_numpy()[gaps["task"]])
    for of_optimizer, own in ((False, gaps[~optimizing]), (True, gaps[optimizing])):
        if len(own) < _LEAST_LATE_LAUNCHES:
            continue
        late = tasks.take(own["task"].to_numpy())
        ops = timeline.called_op(late["op"])
        kinds = first_known(late["op_type"], late["name"])
        kernels = [f"{kernel_label(name)} ({count:,})" for name, count in largest(kinds)]
        yield Finding(
            "launch_bound",
            f"The {'optimizer' if of_optimizer else 'host'} cannot launch tiny kernels fast enough",
            sentences(
                f"The device waited for {len(own):,} of {len(tasks):,} launches: a median of "
                f"{took(own['lost_ns'].median())} for a task of {took(late['duration_ns'].median())}.",
                f"The commonest callers were {commonest(timeline.op_names(ops))}."
                if (ops >= 0).mean() >= 0.5
                else f"The commonest were {listed(kernels)}.",
                not timeline.knows_launches and "No launch was recorded, so this is inferred from the gaps.",
                not timeline.simulated and _own_cost(timeline, Intervals.of(own)),
            ),
            _FUSED_OPTIMIZER if of_optimizer else _fewer_launches(timeline),
            Intervals.of(own) & idle,
            "optimizer" if of_optimizer else "",
            timeline.source(ops, own["lost_ns"]),
            least_share=0.02 if of_optimizer else 0.05,
            causes=("launch", "sync", "other"),  # the last where the host was not recorded
        )


def _own_cost(timeline: ProcessTimeline, during: Intervals) -> str:
    if timeline.pieces_in(during, "profiler")["detail"].eq("recording ops").any():
        cost_ns = timeline.explanation.during("profiler").overlap_ns(during)
        return f"The profiler's own cost there, {took(cost_ns)}, is not counted."
    return "Profiling slows the host by an unknown amount, so the real gain is smaller."


def _fewer_launches(timeline: ProcessTimeline) -> str:
    runtime = "" if timeline.device is None else timeline.device["runtime"]
    if timeline.on_ascend:
        how = "Use fused operators and optimizers, or capture the step in a graph and replay it (torch.npu.graph)."
    elif runtime == "opencl":
        how = "Merge kernels, or give each launch more work."
    elif len(timeline.ops):
        how = 'Fuse ops with torch.compile; its mode="reduce-overhead" also replays them as one graph.'
    else:
        how = f"Fuse kernels, or capture them once in a {'HIP' if runtime == 'hip' else 'CUDA'} graph and replay it."
    return f"{how} A larger batch gives each launch more to do."


def scalar_reads(timeline: ProcessTimeline) -> Iterator[Finding]:
    """On the CPU, .item() waits for nothing, and matters only when it is called very often."""
    if (
        not (timeline.on_cpu or timeline.is_projected)
        or matches(timeline.top_ops["name"], _IS_READ).sum() < _LEAST_READS
    ):
        return
    ops = _main_thread(timeline)
    is_read = matches(ops["name"], _IS_READ) & ~timeline.in_optimizer.contains(ops["start_ns"])
    if is_read.sum() < max(_LEAST_READS, _LEAST_READS_A_STEP * len(timeline.steps)):
        return
    picks_element = matches(ops["name"], matcher(Role.ELEMENT)) & np.r_[is_read[1:], False]
    chosen = ops[is_read | picks_element]
    saved = Intervals.between(chosen["start_ns"] - chosen["python_ns"], bounds(chosen)[1])
    yield Finding(
        "host_sync",
        "Values are read one at a time with .item()",
        f"{plural(int(is_read.sum()), 'call')} took {took(saved.total_ns)}, with the indexing and the Python "
        "around them. On the CPU that is all they cost; on an accelerator each would also wait for the device.",
        "Read a whole tensor at once with .tolist() or .numpy(), or do the arithmetic on tensors.",
        saved,
        source=timeline.source(ops.index[is_read]),
    )


def tiny_ops(timeline: ProcessTimeline) -> Iterator[Finding]:
    if not timeline.on_cpu:
        return
    ops = _main_thread(timeline)
    is_tiny = ops["duration_ns"].to_numpy() < _TINY_OP_NS
    tiny = ops[is_tiny & _common(is_tiny, 0.75)]
    optimizing = timeline.in_optimizer.contains(tiny["start_ns"])
    for of_optimizer, own in ((False, tiny[~optimizing]), (True, tiny[optimizing])):
        if len(own) < _LEAST_TINY_OPS:
            continue
        starts = own["start_ns"].to_numpy()
        # Recording an op makes it longer, and the dispatch comes on top of that.
        dispatch_ns = _DISPATCH_NS + timeline.explanation.during("profiler").within(*bounds(own))
        saved = Intervals.between(starts - own["python_ns"], starts + np.minimum(own["duration_ns"], dispatch_ns))
        yield Finding(
            "tiny_ops",
            f"{'The optimizer' if of_optimizer else 'The program'} spends its time calling tiny ops",
            f"{plural(len(own), 'op')} ({percent(len(own) / len(timeline.top_ops))} of those called) took a median of "
            f"{took(own['duration_ns'].median())} each, with {took(own['python_ns'].median())} of Python between "
            f"them. The commonest were {commonest(own['name'])}. {_own_cost(timeline, saved)}",
            _FUSED_OPTIMIZER
            if of_optimizer
            else "Replace loops over elements or samples with ops on whole tensors, use a larger batch, or fuse the "
            "ops with torch.compile.",
            saved,
            "optimizer" if of_optimizer else "",
            timeline.source(own.index),
            least_share=0.05 if of_optimizer else 0.1,
        )


def _main_thread(timeline: ProcessTimeline) -> pd.DataFrame:
    """Its unclaimed top-level ops, each with the time since the last one, or 0 if that is too long to be dispatch."""
    ops = timeline.top_ops
    if len(ops):
        ops = ops[ops["tid"] == ops.groupby("tid")["duration_ns"].sum().idxmax()]
    starts, ends = bounds(ops)
    before = starts - np.r_[starts[:1], ends[:-1]]
    ops = ops.assign(python_ns=np.where(before < _PYTHON_BETWEEN_OPS_NS, np.maximum(before, 0), 0))
    return ops[~timeline.claimed.contains(starts)]


def _common(flags: Flags, share: float) -> Flags:
    """Whether at least that share of each row's neighbours have the flag."""
    around = pd.Series(flags, dtype=float).rolling(_NEIGHBOURS, center=True, min_periods=1).mean()
    return (around >= share).to_numpy()
