"""Huawei's words for cores, types, shapes, counters and collectives, in the frames' terms."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from optap.collectors.importers.limits import cached_if_short
from optap.collectors.importers.parsing.cells import Rows

_ENGINES = {
    **dict.fromkeys(("AI_CORE", "AICORE", "AIC", "CUBE"), "ai_core"),
    **dict.fromkeys(("AI_VECTOR_CORE", "AIVEC", "AIV", "VECTOR"), "ai_vector"),
    **dict.fromkeys(("MIX_AIC", "MIX_AIV", "MIX"), "mixed"),
    **dict.fromkeys(("AI_CPU", "AICPU"), "ai_cpu"),
    **dict.fromkeys(("DSA_SQE", "DSA"), "dsa"),
    **dict.fromkeys(("HCCL", "COMMUNICATION"), "link"),
}
# CANN's names and those of torch's C++ side. The rest are PyTorch's names already, once in lower case.
_DTYPES = {
    **dict.fromkeys(("float", "fp32"), "float32"),
    **dict.fromkeys(("half", "fp16"), "float16"),
    **dict.fromkeys(("bf16", "bfp16"), "bfloat16"),
    **dict.fromkeys(("double", "fp64"), "float64"),
    **dict.fromkeys(("long int", "long"), "int64"),
    "int": "int32",
    "short int": "int16",
    "signed char": "int8",
    "unsigned char": "uint8",
    **dict.fromkeys(("undefined", "none", "n/a"), ""),
}
_COUNTER = re.compile(
    r"(aic|aiv|aicore)_.*|.*_(time\(us\)|ratio|rate|cycles|fops|bound|utilization)(\(%\))?|.*\((gb/s|kb|%)\)"
)
_LONGEST_COUNTER = 200  # every row repeats the titles
_NOT_COUNTERS = re.compile("(task)?(start|wait|end)time.*")
# hcom_allReduce__586_3_1 is collective 3 of the group whose id ends in 586.
_COLLECTIVE = re.compile(r"hcom_\w+?__(\d+)_(\d{1,18})(_\d+)?")


def engine(task_type: str | None) -> str:
    return _ENGINES.get((task_type or "").upper().removeprefix("KERNEL_"), "unknown")


def dtype(name: str) -> str:
    bare = name.strip().lower().removeprefix("dt_").removeprefix("c10::")
    return name.strip() if bare.startswith(("scalar", "tensorlist", "genericlist")) else _DTYPES.get(bare, bare)


def dtypes_json(listed: str) -> str:
    return json.dumps([dtype(name) for name in listed.strip('"').split(";")])


@cached_if_short(1 << 12)
def shapes_json(listed: str, separator: str = ";") -> str | None:
    """``"32,1000;;32"`` is ``[[32, 1000], [], [32]]``. None for text that is not a list of shapes."""
    try:
        return json.dumps([_shape(shape) for shape in listed.strip('"').split(separator)])
    except ValueError:
        return None


def counter_columns(rows: Rows) -> dict[str, str]:
    """The key of each hardware counter's column, by its title in lower case."""
    titles = (unicodedata.normalize("NFKC", title).lower() for title in rows.titles)
    pairs = sorted(zip((title.replace(" (", "(").replace(" ", "_") for title in titles), rows.keys, strict=True))
    pairs = [(title, key) for title, key in pairs if len(title) <= _LONGEST_COUNTER]
    return {title: key for title, key in pairs if _COUNTER.fullmatch(title) and not _NOT_COUNTERS.fullmatch(key)}


def collective_columns(names: Sequence[str]) -> dict[str, list[Any]]:
    found = [_COLLECTIVE.fullmatch(name) for name in names]
    return {"group": [name and name[1] for name in found], "sequence": [name and int(name[2]) for name in found]}


def _shape(listed: str) -> list[Any]:
    if ";" in listed:  # a list of tensors, in a timeline
        return [_shape(shape) for shape in listed.split(";")]
    return [int(size) for size in listed.split(",")] if listed.strip() else []
