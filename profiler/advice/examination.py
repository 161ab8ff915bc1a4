"""The part of a session that is examined, read and explained once for the verdict and the advice."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from optap.advice.findings import Finding, took
from optap.advice.growth import memory_growth
from optap.advice.timeline import ProcessTimeline
from optap.analysis.activity import ProcessActivity
from optap.analysis.explain.subject import choose_process
from optap.analysis.idle_causes import IdleTime
from optap.analysis.scope import MOST_EXAMINED, ExaminedProcess, choose_scope, last_stored, outside_steps_ns
from optap.query.excerpts import EVENT_FRAMES
from optap.query.query import Query
from optap.records import DEVICES, STEPS
from optap.util.text import plural

NOTHING = "There are no ops, kernels, transfers or stack samples to examine."
PROJECTED = "The CPU's time in ops is replaced by that of the simulated kernels."

_MUCH_OUTSIDE_STEPS = 0.2  # of the time examined
_ENOUGH_STEPS = 20


@dataclass(frozen=True)
class Effort:
    events: int
    timelines: int
    only_last_stored: bool = False  # reads nothing else, so that the cost does not grow with the run


THOROUGH = Effort(events=MOST_EXAMINED, timelines=8)
AT_A_GLANCE = Effort(events=150_000, timelines=1)
AT_EXIT = Effort(AT_A_GLANCE.events, timelines=1, only_last_stored=True)


class Examination:
    """`first` is the process that `optap explain` explains, or None if there is nothing to examine."""

    def __init__(self, query: Query, effort: Effort) -> None:
        self.query, self.effort = query, effort
        events = _enough_events(query, effort.events) if effort.only_last_stored else effort.events
        # Twice as many rows as are examined, since they arrive a little out of order.
        self.within_reach = last_stored(query, 2 * events) if effort.only_last_stored else query
        self.scope = choose_scope(self.within_reach, events)
        self.process, self.is_straggler = choose_process(self.scope)
        self.first = ProcessTimeline(self.scope, self.process) if self.process else None
        self._idle_time = IdleTime(self.scope)

    @cached_property
    def leaks(self) -> list[tuple[Finding, int, bool]]:
        """Each with its rank, and whether its device is simulated."""
        return [*memory_growth(last_stored(self.within_reach, self.effort.events // 4))]

    def timeline(self, process: ExaminedProcess) -> ProcessTimeline:
        if self.first and process is self.process:
            return self.first
        timeline = ProcessTimeline(self.scope, process)
        self._idle_time.note(timeline.explanation)
        return timeline

    def idle_time(self) -> IdleTime:
        """With all that has been explained so far."""
        if self.first:
            self._idle_time.note(self.first.explanation)
        return self._idle_time

    def scope_sentence(self, steps: int, length_ns: int, whose: str = "") -> str:
        what = f"{plural(steps, 'step')} ({took(length_ns)})" if steps else took(length_ns)
        if self.scope.is_cut_short:
            return f"Examined the last {what.removeprefix('1 ') if steps == 1 else what}{whose}."
        return f"Examined {what}{whose}{', leaving out the first step as warm-up' * self.scope.skips_warm_up}."

    def outside_steps(self, processes: Iterable[ExaminedProcess | ProcessActivity], length_ns: int) -> str:
        """A sentence, if one of these spent much time there."""
        most_ns = max((outside_steps_ns(self.within_reach, self.scope, it.rank, it.pid) for it in processes), default=0)
        if most_ns <= _MUCH_OUTSIDE_STEPS * length_ns:
            return ""
        return f"Another {took(most_ns)} between or after the steps was not examined: choose it with --time."


def _enough_events(query: Query, most: int) -> int:
    """A run that does not fit is known only by its end in any case. If its steps are small, fewer events will do."""
    events, steps = sum(map(query.snapshot.rows, EVENT_FRAMES)), query.snapshot.rows(STEPS)
    if events <= most or not steps:
        return most
    ranks = len(query.values(DEVICES, "rank_id"))
    return min(max(_ENOUGH_STEPS * ranks * events // steps, most // 3), most)
