"""Gathers records as their raw structs, and spreads them into columns a kind at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from optap.records import MSTX, Batch
from optap.sanitizer.interfaces import CHOICES, ERROR, Interface, Site
from optap.util.arrays import int_array, text_array
from optap.util.text import from_bytes

INVALID = "invalid"  # stands for a number that is none of its field's choices

_TYPES = {column.name: column.type for column in MSTX.columns}


class ReportRows:
    def __init__(self) -> None:
        self._sites: list[Site] = []
        self._launches: list[int] = []
        self._kernels: list[str | None] = []
        self._by_kind: dict[Interface, tuple[list[int], bytearray]] = defaultdict(lambda: ([], bytearray()))

    def __len__(self) -> int:
        return len(self._sites)

    def add(self, site: Site, launch: int, kernel: str | None, interface: Interface, buffer: bytes) -> None:
        places, structs = self._by_kind[interface]
        places.append(len(self._sites))
        structs += buffer
        self._sites.append(site)
        self._launches.append(launch)
        self._kernels.append(kernel)

    def batch(self, rank: int, pid: int) -> Batch:
        if not self._sites:
            return Batch(MSTX, MSTX.schema.empty_table())
        devices, _, blocks, files, lines, pcs, starts = zip(*self._sites, strict=True)
        launches = np.array(self._launches)
        kinds, errors = np.zeros(len(self), np.int32), np.zeros(len(self), np.bool_)
        for code, (interface, (places, _)) in enumerate(self._by_kind.items()):
            kinds[places], errors[places] = code, interface is ERROR
        return MSTX.batch(
            len(self),
            kind=text_array(kinds, [interface.kind for interface in self._by_kind]),
            error=errors,
            kernel=_texts(self._kernels),
            launch=int_array(launches, launches > 0),
            device=np.array(devices),
            block=int_array(np.array(blocks), launches > 0),
            file=_texts(files),
            line=int_array(line_numbers := np.array(lines), line_numbers > 0),
            pc=np.array(pcs, np.uint64).view(np.int64),
            start_ns=np.array(starts),
            rank_id=rank,
            pid=pid,
            **self._fields(),
        )

    def _fields(self) -> dict[str, pa.Array]:
        numbers: dict[str, npt.NDArray[np.int64]] = defaultdict(lambda: np.zeros(len(self), np.int64))
        present: dict[str, npt.NDArray[np.bool_]] = defaultdict(lambda: np.zeros(len(self), np.bool_))
        names: list[str] = []
        for interface, (places, structs) in self._by_kind.items():
            rows = np.array(places)
            for name, (code, offset) in interface.fields.items():
                if name not in _TYPES:
                    continue
                dtype = f"S{code[:-1]}" if code.endswith("s") else "u1" if code == "?" else f"<{code}"
                values: Any = np.ndarray(len(rows), dtype, structs, offset, (interface.size,))
                if code.endswith("s"):
                    distinct, values = np.unique(values, return_inverse=True)
                    values += len(names)
                    names += [from_bytes(raw.partition(b"\0")[0]) for raw in distinct.tolist()]
                numbers[name][rows], present[name][rows] = values.astype(np.int64), True
        return {name: _column(name, values, present[name], names) for name, values in numbers.items()}


def _column(name: str, values: npt.NDArray[np.int64], present: npt.NDArray[np.bool_], names: list[str]) -> pa.Array:
    if choices := CHOICES.get(name):
        known = (values >= 0) & (values < len(choices))
        return text_array(np.where(known, values, len(choices)), [*choices, INVALID], present)
    if _TYPES[name] == "text":
        return text_array(values, [text or None for text in names], present)
    return pa.array(values != 0, mask=~present) if _TYPES[name] == "bool" else int_array(values, present)


def _texts(values: Sequence[str | None]) -> pa.Array:
    return pa.array(values, pa.string()).dictionary_encode()
