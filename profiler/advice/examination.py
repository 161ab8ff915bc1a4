"""The part of a session that is examined, read and explained once for the verdict and the advice."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from optap.advice.findings import Finding
from optap.advice.growth import memory_growth
from optap.advice.timeline import ProcessTimeline
from optap.analysis.explain.subject import choose_process
from optap.analysis.scope import MOST_EXAMINED, ExaminedProcess, choose_scope, last_stored
from optap.query.query import Query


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
        # Twice as many rows as are examined, since they arrive a little out of order.
        self.within_reach = last_stored(query, 2 * effort.events) if effort.only_last_stored else query
        self.scope = choose_scope(self.within_reach, effort.events)
        self.process, self.is_straggler = choose_process(self.scope)
        self.first = ProcessTimeline(self.scope, self.process) if self.process else None

    @cached_property
    def leaks(self) -> list[tuple[Finding, int, bool]]:
        """Each with its rank, and whether its device is simulated."""
        return [*memory_growth(last_stored(self.query, self.effort.events // 4))]

    def timeline(self, process: ExaminedProcess) -> ProcessTimeline:
        return self.first if self.first and process is self.process else ProcessTimeline(self.scope, process)
