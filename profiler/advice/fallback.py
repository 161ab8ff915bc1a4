"""The rule for operators that Ascend runs on its AI CPU, the device's Arm cores, in place of its AI cores."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import pandas as pd

from optap.advice.findings import Finding, label, listed, sentences, took
from optap.advice.timeline import ProcessTimeline
from optap.frameworks.tensors import OpArguments, TensorSpec
from optap.hardware.placement import find_rule
from optap.query.grouping import Groups, first_known, pick_text
from optap.query.intervals import Intervals
from optap.util.text import plural

# What the AI cores accept, by Huawei's advisor for CANN 8.0. Another dtype is to blame; these may fall back too.
_EVERYWHERE = {"float32", "float16", "bfloat16", "bool", "int32", "uint8"}
_USUALLY = {"int64", "int8", "int16", "complex64", "complex128"}
_ALSO_ACCEPTED = {
    "cast": {"uint32", "int64", "uint64"},
    "tensorequal": {"int8"},
    "equal": {"int8", "int64"},
    "mul": {"int64", "int8", "complex64"},
}
_REPLACEMENTS = {"float64": "float32", "complex128": "complex64", "complex64": "pairs of float32"}
_REWRITES = {
    "index": "Use torch.index_select or torch.gather in place of indexing with a tensor.",
    "indexput": "Use torch.where, masked_fill or scatter in place of assigning through an index.",
    "nonzero": "Multiply by the mask or use torch.where, in place of selecting with it.",
    "argmin": "Upgrade CANN, or take the argmax of the negated tensor.",
}
_ANY_REWRITE = "Replace it with an equivalent that runs on the AI cores, move it out of the loop, or try a later CANN."
_MOST_FALLBACKS = 10
_TASKS_NAMED, _LONGEST_TASK = 8, 200
_INPUTS = ["input_shapes", "input_dtypes"]


class _Cause(NamedTuple):
    kind: str
    blamed: str  # a dtype, or empty
    dtypes: str
    remedy: str


def ai_cpu_fallback(timeline: ProcessTimeline) -> Iterator[Finding]:
    tasks = timeline.kernels[timeline.kernels["engine"] == "ai_cpu"]
    if tasks.empty or timeline.device is None:
        return
    elsewhere = Intervals.of(timeline.kernels[timeline.kernels["engine"] != "ai_cpu"])
    of_ops = {f"op_{name}": pick_text(timeline.tree.ops[name], tasks["op"]).array for name in _INPUTS}
    tasks = tasks.assign(kind=first_known(tasks["op_type"], tasks["name"]), **of_ops)
    variants = Groups(tasks, ["kind", *_INPUTS, "output_dtypes", *of_ops])
    causes = pd.DataFrame(_cause(task, timeline.device["family"]) for task in variants.keys.to_dict("records"))
    tasks = tasks.assign(**{name: causes[name].to_numpy()[variants.codes] for name in _Cause._fields})
    groups = sorted((own for _, own in tasks.groupby(["kind", "blamed"])), key=lambda own: -own["duration_ns"].sum())
    for own in groups[:_MOST_FALLBACKS]:
        cause = _Cause(*own[list(_Cause._fields)].iloc[own["duration_ns"].argmax()])
        ops = timeline.called_op(own["op"])
        callers = timeline.op_names(ops).dropna()
        alone = Intervals.of(own) - elsewhere
        yield Finding(
            "ai_cpu_fallback",
            f"{label(cause.kind)} falls back to the AI CPU{cause.blamed and f' because of {cause.blamed}'}",
            sentences(
                f"{plural(len(own), 'task')} took {took(own['duration_ns'].sum())} on the device's Arm cores.",
                _named(own),
                alone.total_ns < own["duration_ns"].sum() and f"For {took(alone.total_ns)}, no other kernel ran.",
                len(callers) and f"The caller is {label(callers.mode()[0])}.",
                cause.blamed and f"The AI cores have no {cause.blamed} version of it.",
                not cause.blamed and cause.dtypes and f"Its dtypes ({cause.dtypes}) are not a known cause.",
            ),
            cause.remedy,
            alone,
            f"{cause.kind} {cause.blamed}",
            timeline.source(ops, own["duration_ns"]),
            least_share=0,
        )


def _named(tasks: pd.DataFrame) -> str:
    """As the profile has them, so that they can be looked up."""
    totals = tasks.groupby("name", observed=True)["duration_ns"].sum().sort_values(ascending=False, kind="stable")
    names = [f"{str(name)[:_LONGEST_TASK]} ({took(ns)})" for name, ns in totals.head(_TASKS_NAMED).items()]
    more = [f"{len(totals) - _TASKS_NAMED:,} more"] * (len(totals) > _TASKS_NAMED)
    return f"{'They are' if len(tasks) > 1 else 'It is'} {listed(names + more)}."


def _cause(task: dict[Any, Any], family: str) -> _Cause:
    kind = task["kind"]
    if kind.startswith("aclnn"):  # as in aclnnReduceSum_CastAiCpu_Cast
        kind = kind.rpartition("_")[2] or kind
    # A Python number reaches an op as a float64 tensor with no axes.
    inputs = _tensors(task["input_dtypes"], task["input_shapes"]) or [
        tensor for tensor in _tensors(task["op_input_dtypes"], task["op_input_shapes"]) if tensor.shape
    ]
    dtypes = list(dict.fromkeys(tensor.dtype for tensor in inputs + _tensors(task["output_dtypes"])))
    rule = find_rule(kind)
    if rule and inputs and (fast := rule.fast_dtypes(family)):
        blamed = "" if inputs[0].dtype in fast else inputs[0].dtype
        instead = listed(fast, "or")
    else:
        accepted = _EVERYWHERE | _ALSO_ACCEPTED.get(kind.lower(), _USUALLY)
        blamed = "float64" if "float64" in dtypes else next((dtype for dtype in dtypes if dtype not in accepted), "")
        instead = _REPLACEMENTS.get(blamed, "int32" if "int" in blamed else "float32")
    if blamed:
        remedy = f"Use {instead} in place of {blamed}, from where the tensor is created."
    elif kind == "Cast" and task["input_shapes"] == "[[]]":
        remedy = (
            "It converts a single number. If that is yours, create it in the dtype that is needed. If dropout follows, "
            "it is the seed, and only less dropout or a later CANN will help."
        )
    else:
        remedy = _REWRITES.get(kind.lower().removesuffix("v2"), _ANY_REWRITE)
    return _Cause(kind, blamed, ", ".join(dtypes), remedy)


def _tensors(dtypes: object, shapes: object = None) -> list[TensorSpec]:
    if isinstance(dtypes, str):
        no_axes = f"[{','.join(['[]'] * (dtypes.count(',') + 1))}]"
        for known in (shapes, no_axes):  # a size may be unknown
            with suppress(ValueError, TypeError):
                if isinstance(known, str):
                    return OpArguments(known, dtypes).tensors()
    return []
