"""Records torch.npu.mstx, which passes nothing on to mstx itself unless one of Huawei's profilers is on."""

from __future__ import annotations

import ctypes
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from ..patching import Undo, begin_range, load_core, wrap

_DEFAULT_DOMAIN = "default"
_FIRST_ID = 1 << 30  # clear of torch_npu's own, which are C ints
_MOST_OPEN = 4096


def record_mstx(functions: ModuleType) -> Undo:
    """`functions` is torch_npu._C._mstx. Each takes a message or an id first and, in newer releases, a domain last."""
    ranges, undo = _Ranges(), ExitStack()
    for name, hook in (("_mark", ranges.mark), ("_range_start", ranges.start), ("_range_push", ranges.push)):
        undo.callback(wrap(functions, name, hook))
        undo.callback(wrap(functions, f"{name}_on_host", hook))
    undo.callback(wrap(functions, "_range_end", ranges.end))
    undo.callback(wrap(functions, "_range_pop", ranges.pop))
    return undo.close


class _Pushed(threading.local):
    def __init__(self) -> None:
        self.ids: defaultdict[str, list[int]] = defaultdict(list)


class _Ranges:
    def __init__(self) -> None:
        self._core = load_core()
        self._core.optap_recording.restype = ctypes.c_bool
        self._counter = itertools.count()
        self._open: dict[int, int] = {}
        self._pushed = _Pushed()

    def mark(self, original: Callable[..., Any], message: str, *rest: Any) -> Any:
        result = self._muted(original, message, *rest)
        self._end(self._begin(message, rest))
        return result

    def start(self, original: Callable[..., Any], message: str, *rest: Any) -> int:
        """With no profiler on, torch_npu gives every range the id 0, which could not say which one ends."""
        own_id = self._muted(original, message, *rest)
        return self._begin(message, rest, own_id)

    def end(self, original: Callable[..., Any], range_id: int, *rest: Any) -> Any:
        self._end(range_id)
        return original(0 if range_id >= _FIRST_ID else range_id, *rest)

    def push(self, original: Callable[..., Any], message: str, *rest: Any) -> Any:
        depth = self._muted(original, message, *rest)
        self._pushed.ids[_domain(rest)].append(self._begin(message, rest))
        return depth

    def pop(self, original: Callable[..., Any], *rest: Any) -> Any:
        if ids := self._pushed.ids.get(_domain(rest)):
            self._end(ids.pop())
        return original(*rest)

    def _muted(self, original: Callable[..., Any], *arguments: Any) -> Any:
        """If torch_npu does pass the call on, it would be recorded again."""
        self._core.optap_mute_mstx(True)
        try:
            return original(*arguments)
        finally:
            self._core.optap_mute_mstx(False)

    def _begin(self, message: str, rest: tuple[Any, ...], range_id: int = 0) -> int:
        if not self._core.optap_recording():
            return range_id
        name = message if (domain := _domain(rest)) == _DEFAULT_DOMAIN else f"{domain}:{message}"
        if len(self._open) >= _MOST_OPEN:
            self._core.optap_count_dropped(1)
        elif scope := begin_range(self._core, name.encode()):
            range_id = range_id or _FIRST_ID + next(self._counter) % _FIRST_ID
            self._open[range_id] = scope
        return range_id

    def _end(self, range_id: int) -> None:
        self._core.optap_end(self._open.pop(range_id, None))


def _domain(rest: tuple[Any, ...]) -> str:
    return rest[-1] if rest and isinstance(rest[-1], str) else _DEFAULT_DOMAIN
