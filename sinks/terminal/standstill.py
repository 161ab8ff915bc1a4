"""What `attach` prints of a process that stood still, or did not let optap in: where its threads are."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Set
from pathlib import Path
from typing import NamedTuple

from optap.monitor.wording import stack_lines
from optap.query.query import Query
from optap.records import SAMPLES
from optap.sinks.terminal.messages import say
from optap.transport.health import ThreadStack
from optap.util.stacks import frames_of, short_file, shown_path
from optap.util.text import plural

_MOST_PROCESSES, _MOST_STACKS, _MOST_FRAMES = 4, 8, 16
_PROCESS_WAITS = (
    "multiprocessing/connection.py",
    "multiprocessing/popen_",
    "multiprocessing/resource_",
    "subprocess.py",
)


class _Place(NamedTuple):
    is_main: bool
    state: str
    blocked_in: str
    stack: str
    is_in_own_code: bool


def say_stacks(directory: Path, names: Mapping[int, str], unentered: Set[int]) -> None:
    """Of the processes in `names`. Those that wait for another process come last, and only if nothing has moved."""
    places, moved = _last_places(directory)
    found = [pid for pid in names if pid in places and (pid in unentered or not moved)]
    waiting = [pid for pid in found if any(map(_waits_for_process, places[pid].values()))]
    shown = [pid for pid in found if pid not in waiting] + ([] if moved - {*waiting} else waiting)
    for pid in shown[:_MOST_PROCESSES]:
        alike = defaultdict(list)
        for tid, place in sorted(places[pid].items(), key=lambda item: not item[1].is_main):
            alike[place].append(tid)
        say(f"{names[pid]} {'could not be entered' if pid in unentered else 'stood still'}, and is at:")
        for (is_main, state, blocked_in, stack, _), tids in list(alike.items())[:_MOST_STACKS]:
            frames = tuple((shown_path(file), line, name) for file, line, name in frames_of(stack)[-_MOST_FRAMES:])
            doing = {"kind": "main" if is_main else "thread", "state": state, "blocked_in": blocked_in}
            say(*stack_lines(ThreadStack(frames=frames, tid=tids[0], count=len(tids), **doing), True))
    if rest := len(shown[_MOST_PROCESSES:]):
        say(f"the `samples` frame has the stacks of {plural(rest, 'more process')}")


def _last_places(directory: Path) -> tuple[dict[int, dict[int, _Place]], set[int]]:
    """By process and thread. Also the processes whose main thread or own code ran."""
    places: dict[int, dict[int, _Place]] = defaultdict(dict)
    columns, moved = ["pid", "tid", "state", "blocked_in", "python_stack", "file"], set()
    for table in Query.open(directory).scan(SAMPLES, columns):  # a thread's rows are stored in order
        for pid, tid, state, blocked_in, stack, file in zip(*(table[it].to_pylist() for it in columns), strict=True):
            place = _Place(tid == pid, state, blocked_in or "", stack, file is not None)
            has_moved = state != "blocked" or places[pid].get(tid, place).stack != stack
            if has_moved and (place.is_main or place.is_in_own_code):
                moved.add(pid)
            places[pid][tid] = place
    return places, moved


def _waits_for_process(place: _Place) -> bool:
    innermost = (short_file(frame.file) for frame in frames_of(place.stack)[-2:])
    return place.is_main and place.state == "blocked" and any(file.startswith(_PROCESS_WAITS) for file in innermost)
