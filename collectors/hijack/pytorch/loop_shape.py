"""Reads from the program's frames what the order of its events cannot tell: which loop an iteration belongs to."""

from __future__ import annotations

import dis
import functools
import inspect
from types import CodeType, FrameType

_MOST_OPTIMIZERS = 8  # more are one for each parameter

_Place = tuple[tuple[CodeType, int], ...]


def calls_next(frame: FrameType | None) -> bool:
    """Whether the program asks for this batch by a call. A for loop, or a library's trainer, takes one an iteration."""
    while frame and (frame.f_code.co_flags & inspect.CO_GENERATOR or frame.f_code.co_name == "__next__"):
        frame = frame.f_back
    if frame is None or "-packages" in frame.f_code.co_filename:
        return False
    return frame.f_code.co_code[frame.f_lasti] != dis.opmap["FOR_ITER"]


class StepCalls:
    """Tells `if i % 5 == 0: generator.step()` from a critic that has an inner loop of five turns."""

    def __init__(self) -> None:
        self._places: dict[int, _Place] = {}  # of each optimizer's last call
        self._steady: dict[int, bool] = {}  # whether the one before was there too

    def are_in_one_loop(self, optimizer: int, frame: FrameType | None) -> bool:
        """With this call, whether each optimizer has one place of its own in the body of the same loop."""
        if len(self._places) > _MOST_OPTIMIZERS:
            return False
        place = _place_in_loop(frame)
        self._steady[optimizer] = bool(place) and self._places.get(optimizer) == place
        self._places[optimizer] = place
        places = set(self._places.values())
        return all(self._steady.values()) and len(places) == len(self._places) > 1 == len({it[-1] for it in places})

    def forget(self, optimizer: int) -> None:
        self._places.pop(optimizer, None)
        self._steady.pop(optimizer, None)


def _place_in_loop(frame: FrameType | None) -> _Place:
    """The calls that lead here from the innermost loop, and last that loop. Empty outside any."""
    calls = []
    while frame:
        calls.append((frame.f_code, frame.f_lasti))
        if (start := _loop_around(*calls[-1])) >= 0:
            return (*calls, (frame.f_code, start))
        frame = frame.f_back
    return ()


@functools.lru_cache(maxsize=1024)
def _loop_around(code: CodeType, offset: int) -> int:
    """Where the innermost begins, or -1. A loop ends in a jump backwards."""
    jumps = (it for it in dis.get_instructions(code) if it.opcode in dis.hasjrel or it.opcode in dis.hasjabs)
    return max((jump.argval for jump in jumps if jump.argval <= offset < jump.offset), default=-1)
