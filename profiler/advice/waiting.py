"""Rules for a host that is held up by something with a name: a compiler, a data loader or the device."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from optap.advice import host_causes
from optap.advice.findings import LEAST_REPEATS, NO_SOURCE, OWN_WORK, Finding, label, sentences, took
from optap.advice.timeline import ProcessTimeline, hottest, main_cause
from optap.analysis.explain.device import COMPILERS
from optap.analysis.path.loaders import workers_at_once
from optap.frameworks.framework import Role
from optap.frameworks.ops import has_role, matcher
from optap.query.grouping import first_known, matches
from optap.query.intervals import Intervals
from optap.util.text import plural

_LEAST_COMPILATIONS = 5
_LOADING = (*OWN_WORK, *host_causes.CAUSES)  # workers that lack cores are not helped by more workers

_READ_BACK = (
    "Keep the value on the device: add losses and metrics up as tensors, and read them once every so many steps."
)
_DATA_DEPENDENT = (
    "The size of its result depends on the data, so the host has to wait for it. Keep shapes fixed: use torch.where "
    "or multiply by the mask, and index with integers that are computed once."
)
_COPYING = (
    "Copy between pinned memory and the device with non_blocking=True, and create constants on the device once. "
    "Fetch results only when they are needed, several at a time."
)
_SYNC_CAUSES = {
    Role.ITEM: (".item()", _READ_BACK),
    Role.CONDITION: ("An `if` on a tensor", "Choose on the device with torch.where, or test less often."),
    Role.COPY: ("A blocking copy (.to, .cpu)", _COPYING),
    Role.DATA_DEPENDENT: (None, _DATA_DEPENDENT),
}


def recompilation(timeline: ProcessTimeline) -> Iterator[Finding]:
    calls = timeline.calls[matches(timeline.calls["name"], COMPILERS.match)]
    if not len(timeline.steps) and len(timeline.tasks):
        calls = calls[calls["start_ns"] > timeline.tasks["start_ns"].iloc[0]]
    if len(calls) < _LEAST_COMPILATIONS:
        return
    name = calls["name"].mode()[0]
    saved = Intervals.of(calls) & timeline.waiting_for_host()
    yield Finding(
        "recompilation",
        "Operators are compiled while the program runs",
        f"{plural(len(calls), 'call')} of {label(name)} took {took(calls['duration_ns'].sum())}, "
        f"and the run waited for {took(saved.total_ns)} of that.",
        "Use the precompiled operators: call torch_npu.npu.set_compile_mode(jit_compile=False) and set "
        "torch_npu.npu.config.allow_internal_format = False before the model is built."
        if name.startswith("aclop")
        else "Build each program once and keep it. Pass what varies as a kernel argument, not in the source.",
        saved,
        "runtime",
        timeline.source(timeline.tree.locate(calls["op"])),
    )


def data_wait(timeline: ProcessTimeline) -> Iterator[Finding]:
    fetches = timeline.fetches
    if len(fetches) < (1 if len(timeline.steps) else LEAST_REPEATS):
        return
    # A loader on a thread of its own holds nothing up while the other threads have work.
    others = timeline.top_ops[~timeline.top_ops["tid"].isin(fetches["tid"])]
    fetching = Intervals.of(fetches) - Intervals.of(others)
    saved = fetching & timeline.waiting_for_host()
    durations, making_ns = fetches["duration_ns"], timeline.batches["duration_ns"]
    has_workers = matches(fetches["name"], matcher(Role.FETCH_FROM_WORKERS)).any()
    if not has_workers:
        remedy = "Give the DataLoader num_workers, so that batches are made while the model runs."
    elif durations.median() * 10 < durations.mean():
        remedy = (
            "Most of the wait is for a few batches. If they begin epochs, set persistent_workers=True. "
            "Otherwise raise num_workers or prefetch_factor."
        )
    else:
        # Without the wait, a batch would be needed this often.
        interval_ns = max(1, timeline.length_ns - saved.total_ns) / len(fetches)
        needed = math.ceil(making_ns.mean() / interval_ns) if len(making_ns) else 0
        enough = f" to {needed:,} or more" if needed > workers_at_once(timeline.batches) else ""
        remedy = (
            f"The workers cannot keep up: raise num_workers{enough}, or decode and transform the data ahead of time."
        )
    if (pieces := timeline.pieces_in(saved, *_LOADING)).empty:
        return
    main = main_cause(pieces)
    evidence, cure = _slow_part(timeline, main)
    inside = timeline.top_ops[fetching.contains(timeline.top_ops["start_ns"])]
    yield Finding(
        "data_wait",
        f"The {'device' if timeline.on_device else 'program'} waits for the DataLoader",
        sentences(
            f"{plural(len(fetches), 'call')} for the next batch took {took(durations.sum())}: "
            f"median {took(durations.median())}, longest {took(durations.max())}.",
            timeline.on_device and f"The device was idle for {took(saved.total_ns)} of that.",
            len(making_ns) and f"A worker takes {took(making_ns.mean())} to make a batch.",
            not has_workers and "The loader has no worker processes.",
            evidence,
        ),
        sentences(remedy, timeline.on_cpu and "Workers need cores that the model is not using.", cure),
        saved,
        source=NO_SOURCE if evidence else timeline.source(inside.index, inside["duration_ns"]),
        least_share=0.05 if timeline.on_cpu else 0.02,
        causes=_LOADING,
    )


def _slow_part(timeline: ProcessTimeline, pieces: pd.DataFrame) -> tuple[str, str]:
    """The evidence and the remedy for the main cause of a wait for data, if samples found its line."""
    top = hottest(pieces)
    if not (place := host_causes.where(pieces)) or top["detail"] == "the loader's workers":
        return "", ""
    cause = top["cause"]
    what = f"{cause} ({label(top['detail'])})" if cause in ("blocked", "compute") and pd.notna(top["detail"]) else cause
    whose = " in a worker" * bool(top["worker"])
    evidence = f"The main cause is {what}{whose}: {took(pieces['duration_ns'].sum())}{place}."
    if cause not in host_causes.CAUSES:
        return evidence, ""
    found = host_causes.diagnose(timeline, pieces)
    return sentences(evidence, found.evidence), f"Or, at that line: {found.remedy[0].lower()}{found.remedy[1:]}"


def host_sync(timeline: ProcessTimeline) -> Iterator[Finding]:
    """A host that had not waited would be ahead by the length of the wait, and use that lead up on later gaps."""
    syncs = timeline.syncs
    if not (timeline.on_device and len(syncs)):
        return
    idle = timeline.waiting_for_host()
    starts = syncs["start_ns"].to_numpy()
    ends = Intervals.of(timeline.late_launches).advance(starts, syncs["duration_ns"].to_numpy())
    ends = np.minimum(ends, np.r_[starts[1:], ends[-1]])
    ops = timeline.called_op(timeline.tree.locate(syncs["op"]))
    causes = first_known(timeline.op_names(ops), syncs["name"].reset_index(drop=True))
    lost_ns = idle.within(starts, ends)
    for cause, rows in causes.groupby(causes, observed=True).indices.items():
        # One op may make several blocking calls.
        count = int((ops[rows] < 0).sum()) + len(np.unique(ops[rows][ops[rows] >= 0]))
        if count < (1 if len(timeline.steps) else LEAST_REPEATS) or not lost_ns[rows].any():
            continue
        name, remedy = _name_and_remedy(str(cause))
        yield Finding(
            "host_sync",
            f"{name} makes the host wait for the device",
            f"{plural(count, 'call')} blocked the host for {took(syncs['duration_ns'].to_numpy()[rows].sum())}. "
            f"That emptied the device's queue, and it then sat idle for {took(lost_ns[rows].sum())}.",
            remedy,
            Intervals.between(starts[rows], ends[rows]) & idle,
            name,
            timeline.source(ops[rows], lost_ns[rows]),
            causes=("sync", "host"),  # where samples name the host's work after it, that has a finding of its own
        )


def _name_and_remedy(cause: str) -> tuple[str, str]:
    for role, (name, remedy) in _SYNC_CAUSES.items():
        if has_role(cause, role):
            return name or cause, remedy
    return label(cause), _remedy_for_call(cause)


def _remedy_for_call(name: str) -> str:
    if "Free" in name:
        return "Freeing device memory waits for the device. Reuse buffers, and keep empty_cache() out of the loop."
    if "Memcpy" in name:
        return "Use the asynchronous copy, with pinned host memory."
    return "Wait only where the host needs a result. Order streams with events, and time with events too."
