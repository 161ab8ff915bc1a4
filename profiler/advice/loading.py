"""The rule for kernels that are loaded onto the device when they are first launched."""

from __future__ import annotations

import re
from collections.abc import Iterator

import pandas as pd

from optap.advice.findings import Finding, kernel_label, largest, listed, sentences, took
from optap.advice.timeline import ProcessTimeline
from optap.analysis.activity import LONG_GAP_NS
from optap.query.grouping import matches
from optap.query.intervals import Intervals, bounds
from optap.util.text import plural

_LOAD_RANGES = ["Lazy Function Loading", "Runtime Triggered Module Loading"]  # CUPTI's names, which importers keep
_LOAD_CALL = re.compile(r"(cu|cuda|hip)(Module|Library)Load|aclrtBinaryLoad")
_SLOWER_THAN_USUAL = 20


def kernel_loading(timeline: ProcessTimeline) -> Iterator[Finding]:
    if not timeline.on_device:
        return
    # An import has its loads in both frames, and one by an older release only as ranges.
    stated, calls = timeline.overheads if len(timeline.overheads) else timeline.ranges, timeline.calls
    loads = pd.concat([stated[stated["name"].isin(_LOAD_RANGES)], calls[matches(calls["name"], _LOAD_CALL.match)]])
    launches = _first_launches(timeline)
    if len(loads):
        loading = Intervals.of(loads)
        launches = launches[loading.within(*bounds(launches)) > 0]
        found = f"{plural(len(loads), 'load')} of kernels or their modules took {took(loading.total_ns)}"
    else:
        launches = launches[launches["is_slow"]]
        loading = Intervals.of(launches)
        found = f"The first launch of {plural(len(launches), 'kernel')} took {took(loading.total_ns)} in all"
    if not (waiting := loading & timeline.waiting_for_host()).total_ns:
        return
    kernels = [kernel_label(name) for name, _ in largest(launches["name"], launches["duration_ns"])]
    yield Finding(
        "kernel_loading",
        "Kernels are loaded at their first launch, which delays it",
        sentences(
            f"{found}, and the device was idle for {took(waiting.total_ns)} of that.",
            kernels and f"The slowest to start: {listed(kernels)}.",
            loads.empty and "Other launches were quick, so loading is the likely cause. It was not recorded.",
        ),
        "Each kernel is loaded once, so a longer run does not pay this again. Warm up with the same shapes before "
        "measuring or serving"
        + (", or load all at start-up with CUDA_MODULE_LOADING=EAGER." if _is_cuda(timeline) else "."),
        waiting,
        source=timeline.source(launches["op"], launches["duration_ns"]),
    )


def _is_cuda(timeline: ProcessTimeline) -> bool:
    return timeline.device is not None and bool(timeline.device["runtime"] == "cuda")


def _first_launches(timeline: ProcessTimeline) -> pd.DataFrame:
    """The call that first launched each kernel, and whether it took far longer than launches usually do."""
    tasks = timeline.tasks
    kernels = tasks[tasks["is_kernel"] & tasks["launched"] & (tasks["call"] >= 0)].drop_duplicates("call")
    kernels = kernels.assign(
        start_ns=kernels["launch_start_ns"], duration_ns=kernels["launch_end_ns"] - kernels["launch_start_ns"]
    )
    is_first = ~kernels["name"].duplicated()
    # With no later launch to compare with, nothing shows that the first was special.
    usual_ns = kernels["duration_ns"][~is_first].quantile(0.9)
    firsts = kernels[is_first]
    is_slow = (firsts["duration_ns"] >= LONG_GAP_NS) & (firsts["duration_ns"] > _SLOWER_THAN_USUAL * usual_ns)
    # Where earlier steps are not examined, these may not be the first.
    return firsts.assign(is_slow=is_slow & timeline.begins_with_run)
