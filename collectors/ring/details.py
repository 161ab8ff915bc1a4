"""The columns that come from a task's detail: its context and resources, and where in a graph it was captured."""

from __future__ import annotations

import functools
from collections import OrderedDict
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from optap.collectors.ring.devices import ProcessDevices
from optap.collectors.ring.layout import DETAIL
from optap.collectors.ring.reader import Records
from optap.collectors.ring.texts import Texts, name_and_stack
from optap.records import KERNELS, Frame
from optap.util.arrays import Integers, factorize, int_array, text_array

_MOST_CAPTURES = 1 << 18
_UNKNOWN = bytes(DETAIL.itemsize)


class _CaptureSite(NamedTuple):
    stack: tuple[str, ...] = ()
    module: str | None = None
    module_classes: str | None = None
    file: str | None = None
    line: int | None = None


_NO_CAPTURE = _CaptureSite()
# A server captures the same layers for each of many batch sizes, and those share one entry.
_capture = functools.lru_cache(1 << 14)(_CaptureSite)


class Details:
    def __init__(self, texts: Texts, devices: ProcessDevices) -> None:
        self._texts, self._devices = texts, devices
        self._captures: OrderedDict[int, _CaptureSite] = OrderedDict()  # by op, the longest unused first

    def note_captures(self, rows: Records) -> None:
        sources = self._texts.inputs(rows["inputs"])
        places = (
            sources[name].to_pylist() if name in sources else [None] * len(rows) for name in _CaptureSite._fields[1:]
        )
        for op, stack, *place in zip(rows["op"].tolist(), rows["stack"].tolist(), *places, strict=True):
            self._captures[op] = _capture(self._texts.stack(stack), *place)
        while len(self._captures) > _MOST_CAPTURES:
            self._captures.popitem(last=False)

    def columns(self, frame: Frame, rows: Records) -> dict[str, pa.Array]:
        """Of kernels or transfers. Where any were captured, these include `op_name` and `op_stack`."""
        codes, ids = factorize(rows["detail"])
        if not ids.any():
            return {}
        texts = (self._texts.raw(id) for id in ids.tolist())
        details = np.frombuffer(b"".join(raw if len(raw) == len(_UNKNOWN) else _UNKNOWN for raw in texts), DETAIL)
        columns = {}
        for name in ("context", "graph", "graph_node", "capture_op", *(["registers"] if frame is KERNELS else [])):
            if details[name].any():
                values = details[name].take(codes)
                columns[name] = int_array(values, values != 0)
        if "registers" in columns:
            known = (details["registers"] != 0).take(codes)
            columns["shared_memory_bytes"] = int_array(details["shared_memory_bytes"].take(codes), known)
        for name in () if frame is KERNELS else ("source_device", "destination_device"):
            columns[name] = self._devices.accelerators(details[name]).take(codes)
        if "capture_op" in columns:
            columns |= self._captured(details["capture_op"].take(codes), rows["origin"]["stack"])
        return columns

    def _captured(self, ops: Integers, launch_stacks: Integers) -> dict[str, pa.Array]:
        (op_codes, ops), (stack_codes, stacks) = factorize(ops), factorize(launch_stacks)
        captures = [self._recall(op) for op in ops.tolist()]
        launches = [self._texts.stack(id) for id in stacks.tolist()]
        codes, pairs = factorize(op_codes.astype(np.int64) * len(stacks) + stack_codes)
        named = [_joined(launches[pair % len(stacks)], captures[pair // len(stacks)].stack) for pair in pairs.tolist()]
        return {
            "op_name": text_array(codes, [name for name, _ in named]),
            "op_stack": text_array(codes, [stack for _, stack in named]),
            "capture_module": text_array(op_codes, [capture.module for capture in captures]),
            "capture_module_classes": text_array(op_codes, [capture.module_classes for capture in captures]),
            "capture_file": text_array(op_codes, [capture.file for capture in captures]),
            "capture_line": pa.array([capture.line for capture in captures], pa.int64()).take(op_codes),
        }

    def _recall(self, op: int) -> _CaptureSite:
        if op in self._captures:
            self._captures.move_to_end(op)
        return self._captures.get(op, _NO_CAPTURE)


@functools.lru_cache(1 << 12)
def _joined(launch: tuple[str, ...], capture: tuple[str, ...]) -> tuple[str | None, str | None]:
    """A compiled region captures and replays under the same ops, which must not be named twice."""
    shared = sum(takewhile(bool, map(str.__eq__, launch, capture)))
    return name_and_stack(launch + capture[shared:])
