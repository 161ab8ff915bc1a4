"""One process's streams. A task starts once it is launched and its stream and its engine are free."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass

QUEUE_DEPTH = 1024  # a launch blocks while this many are waiting
TASK_GAP_NS = 1000
_MOST_EVENTS = 1 << 14

Stream = tuple[int, int]  # a device, and a stream on it


def engine_of(name: str, engine: str, communication: bool) -> str:
    """What a task has to itself while it runs. Tasks on different engines can overlap."""
    if communication:
        return "link"
    if engine == "copy" and "host" in name:
        return name
    return engine if engine in ("dsa", "ai_cpu") else "cores"


@dataclass
class Meeting:
    """One collective. It ends on all its ranks together, its transfer's time after the last has arrived."""

    launched_ns: int  # as recorded, by the first
    members: int = 0  # whose launches have been seen
    arrived: int = 0
    last_ns: int = 0
    is_over: bool = False


class Queues:
    def __init__(self) -> None:
        self.streams: defaultdict[Stream, int] = defaultdict(int)  # when each has run all that it was given
        self._engines: defaultdict[tuple[int, str], int] = defaultdict(int)
        self._starts: deque[int] = deque(maxlen=QUEUE_DEPTH)
        self._events: OrderedDict[int, dict[Stream, int]] = OrderedDict()
        self.states_waits = False  # otherwise `imply_waits` guesses them
        self._computes_on: Stream | None = None
        self._unawaited: dict[Stream, bool] = {}  # collectives' streams, and whether a backward pass began them

    def room_ns(self) -> int:
        return self._starts[0] if len(self._starts) == QUEUE_DEPTH else 0

    def start(self, stream: Stream, engine: str, launched_ns: int) -> int:
        start_ns = max(launched_ns, self.streams[stream], self._engines[stream[0], engine]) + TASK_GAP_NS
        self._starts.append(start_ns)
        return start_ns

    def finish(self, stream: Stream, engine: str, end_ns: int) -> None:
        self.streams[stream] = self._engines[stream[0], engine] = end_ns

    def wait(self, stream: Stream, until_ns: int) -> None:
        self.streams[stream] = max(self.streams[stream], until_ns)

    def record_event(self, call: int) -> None:
        """Only a wait for the event tells which stream it is on."""
        self._events[call] = dict(self.streams)
        if len(self._events) > _MOST_EVENTS:
            self._events.popitem(last=False)

    def event_ns(self, call: int, stream: Stream) -> int:
        return self._events.get(call, {}).get(stream, 0)

    def idle_ns(self, device: int | None = None) -> int:
        return max((end_ns for (of, _), end_ns in self.streams.items() if device in (of, None)), default=0)

    def imply_waits(self, stream: Stream, engine: str, in_backward: bool) -> None:
        """A collective follows the kernels before it, and the next kernel follows it, unless both are in backward."""
        if engine == "link":
            self.wait(stream, self.streams[self._computes_on] if self._computes_on else 0)
            self._unawaited[stream] = in_backward
        elif engine == "cores":
            self._computes_on = stream
            for other in [other for other, overlaps in self._unawaited.items() if not (overlaps and in_backward)]:
                self.wait(stream, self.streams[other])
                del self._unawaited[other]
