"""Kernel names that a person can read: no return type, namespaces, template arguments or parameters."""

from __future__ import annotations

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:  # the recorder needs short_name, and starts without pandas
    import pandas as pd

_READ_CHARACTERS = 4096
_MOST_DIFFERENCES = 3
_SERIAL = re.compile(r"_+(\d+_\d+(_\d+)?)?$")
_WORD = re.compile(r"\w+")
_IDENTIFIER = re.compile(r"[A-Za-z_]\w*(?!\w|::)")
_CUBLAS = re.compile(r"(sm\d+)_xmma_(\w+?)_tilesize(\d+x\d+x\d+)")
_TENSILE = re.compile(r"(Cijk_A[a-z]+_B[a-z]+_[A-Z0-9]+)(?:_\w*?)?(_MT\d+x\d+x\d+)")
# Kernels that run whatever their template arguments say.
_LAUNCHER = re.compile(
    r"\w*elementwise_kernel\w*|reduce_kernel|multi_tensor_apply_kernel|[Kk]ernel2?|device_kernel|kentry"
)
_BOILERPLATE = re.compile(
    r"gpu_\w*kernel\w*|[AB]?UnaryFunctor|BinaryFunctor|ReduceOp|func_wrapper_t|\w*Tensor(Scalar)?List\w*Metadata\w*"
    r"|TensorIterator\w*|enable_sm\w+|lambda|operator|const|unsigned|signed|true|false|void|bool|char|short|int|long"
    r"|float|double|Half|BFloat16|__half|complex|[Aa]rray"
)


def without_serials(collectives: pd.Series[str]) -> pd.Series[str]:
    """HCCL numbers each call, and differently in each run, as in hcom_allReduce__868_0_1."""
    import pandas as pd

    names = [_SERIAL.sub("", name) or name for name in collectives.cat.categories]
    codes, plain = pd.Index(names, dtype=str).factorize(sort=True)
    renamed = pd.Categorical.from_codes(np.append(codes, -1)[collectives.cat.codes], pd.Index(plain))
    return pd.Series(renamed, index=collectives.index)


def with_short_names(summary: pd.DataFrame) -> pd.DataFrame:
    import pandas as pd

    short = short_names(summary["name"])
    return summary.assign(short_name=pd.Categorical([short[name] for name in summary["name"]]))


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Names that would look the same get the first words in which they differ."""
    alike = defaultdict(list)
    for name in dict.fromkeys(names):
        alike[short_name(name)].append(name)
    return {
        name: f"{short} [{' '.join(words)}]" if words else short
        for short, group in alike.items()
        for name, words in _differences(group, _MOST_DIFFERENCES).items()
    }


@functools.lru_cache(maxsize=1 << 14)
def short_name(name: str) -> str:
    text = name[:_READ_CHARACTERS].replace("(anonymous namespace)::", "")
    if tensile := _TENSILE.match(text):
        return tensile[1] + tensile[2]
    if cublas := _CUBLAS.match(text):
        return "_".join(cublas.groups())
    function, arguments = _split_mangled(text) if text.startswith("_Z") else _split_signature(text)
    if not function:
        return name.removesuffix(" [clone .kd]").removesuffix(".kd") or name
    if _LAUNCHER.fullmatch(function):
        work = next((word for word in _IDENTIFIER.findall(arguments) if not _BOILERPLATE.fullmatch(word)), None)
        if work:
            family = re.search("elementwise|reduce|multi_tensor", function)
            return f"{family[0]}<{work}>" if family else work
    return function


def _split_signature(text: str) -> tuple[str, str]:
    """A C++ function's own name and its template arguments, or nothing if the text is not one."""
    if "(" not in text and "::" not in text and not text.startswith("void "):  # saves the slow loop below
        return "", ""
    outside, arguments = "", ""
    angles = parentheses = opened_at = 0
    for position, character in enumerate(text):
        if character == "(" and not angles and not parentheses:
            break
        parentheses += (character == "(") - (character == ")")
        if parentheses:  # where < and > may be comparisons
            continue
        if character == "<":
            opened_at = opened_at if angles else position
            angles += 1
        elif character == ">" and angles:
            angles -= 1
        elif not angles:
            outside, opened_at = outside + character, 0
        if opened_at and not angles:
            arguments = text[opened_at : position + 1]
    else:
        if "::" not in outside and not outside.startswith("void "):
            return "", ""
        arguments = text[opened_at:] if angles else arguments
    function = re.split(r"::|\s", outside)[-1]
    if not function.isidentifier():
        return "", ""
    return function, re.sub(r"\b\d\w*", "", arguments if opened_at else "")


def _split_mangled(text: str) -> tuple[str, str]:
    """The same from a mangled name, where each identifier follows its length."""
    scopes, position = [], len(re.split(r"\d", text, maxsplit=1)[0])
    while length := re.match(r"[1-9]\d{0,3}", text[position:]):
        position += len(length[0]) + int(length[0])
        scopes.append(text[position - int(length[0]) : position])
        if not text.startswith("_ZN"):
            break
    if not scopes or position > len(text):
        return "", ""
    first_argument = re.search(r"NS\d*_([1-9]\d?)([A-Za-z]\w*)", text[position:])
    return scopes[-1], first_argument[2][: int(first_argument[1])] if first_argument else ""


def _differences(names: list[str], most: int) -> dict[str, list[str]]:
    if len(names) > 1 and most:
        for words in itertools.zip_longest(*map(_words, names), fillvalue=""):
            if len(set(words)) > 1:
                by_word = defaultdict(list)
                for name, word in zip(names, words, strict=True):
                    by_word[word].append(name)
                return {
                    name: [word[:24], *further] if word else further
                    for word, group in by_word.items()
                    for name, further in _differences(group, most - 1).items()
                }
    return {name: [] for name in names}


def _words(name: str) -> list[str]:
    if _TENSILE.match(name) or _CUBLAS.match(name):
        return name.split("_")
    if name.startswith("_Z"):
        return re.findall(r"[A-Z][a-z\d]*", name[:_READ_CHARACTERS])
    return [word.removesuffix("elementwise_kernel").strip("_") for word in _WORD.findall(name[:_READ_CHARACTERS])]
