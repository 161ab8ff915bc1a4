"""What bounds a step, and what would shorten it, for when no rule finds a fault."""

from __future__ import annotations

from optap.advice.findings import label, largest, listed, percent, sentences
from optap.advice.host_causes import where
from optap.advice.timeline import ProcessTimeline, main_cause

_LESS_WORK = "Only less work will shorten it: a narrower dtype, ops fused by torch.compile, or a smaller model."
_NEXT = {
    "compute": _LESS_WORK,
    "communication": "Send less, or overlap it with compute.",
    "copy": "Keep data on the device, or copy it while kernels run.",
    "launch": "Launch fewer, larger kernels, or replay them as a graph.",
}


def bound(timeline: ProcessTimeline) -> str:
    pieces = timeline.explanation.pieces
    if not (length_ns := timeline.length_ns):
        return ""
    if length_ns < pieces["duration_ns"].sum():
        pieces = timeline.pieces_in(timeline.whole, *pieces["cause"].cat.categories)
    main = main_cause(pieces)
    cause = main["cause"].iloc[0]
    what = ("kernels" if timeline.on_device else "ops on the CPU") if cause == "compute" else f"the cause `{cause}`"
    named = main[main["detail"].notna()]
    parts = [
        f"{label(name)} ({percent(ns / length_ns)})" for name, ns in largest(named["detail"], named["duration_ns"])
    ]
    busy_ns = pieces.loc[pieces["busy"], "duration_ns"].sum()
    return sentences(
        timeline.on_device and f"The device is busy {busy_ns / length_ns:.1%} of the time.",
        f"The {'step' if len(timeline.steps) else 'run'} is bound by {what}, with "
        f"{percent(main['duration_ns'].sum() / length_ns)} of the time{where(main)}.",
        parts and f"The largest {'parts are' if len(parts) > 1 else 'part is'} {listed(parts)}.",
        _NEXT.get(cause, "optap explain has the details."),
    )
