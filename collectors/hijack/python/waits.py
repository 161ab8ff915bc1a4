"""Works out a thread's time off the CPU: from its context switches, or from the kernel's totals alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from optap.collectors.hijack.python.switches import Switch

_OWN_ROW_NS = 200_000  # shorter waits are summed
_LONGEST_SUM_NS = 10_000_000
_CORRECTABLE_NS = 300_000_000
_NOISE = 0.01  # of an interval; interrupts, too, are neither running nor waiting


class Totals(NamedTuple):
    """A reading of a thread's schedstat. A wait for a core counts only once it has ended."""

    time_ns: int
    running_ns: int
    ready_ns: int
    turns: int  # on a core


@dataclass(slots=True)
class Span:
    start_ns: int
    end_ns: int
    preempted_ns: int = 0
    blocked_ns: int = 0

    @property
    def duration_ns(self) -> int:
        return self.end_ns - self.start_ns


def _preempted(start_ns: int, end_ns: int) -> Span:
    return Span(start_ns, end_ns, preempted_ns=end_ns - start_ns)


def _blocked(start_ns: int, end_ns: int) -> Span:
    return Span(start_ns, end_ns, blocked_ns=end_ns - start_ns)


class WaitsFromSwitches:
    """No record marks when a thread was woken. But the total wait for a core, less the preemptions, is what it waited
    after waking. That is shared among the ends of the times that it was blocked."""

    source = "switch"

    def __init__(self, since_ns: int) -> None:
        self._since_ns = since_ns
        self._out: Switch | None = None
        self._has_switched = self._has_run = False
        self._after_waking_ns = 0

    def add(self, switches: Sequence[Switch], ready_ns: int, *, has_run: bool = True) -> list[Span]:
        self._has_run |= has_run
        waits = list(self._pair(switches))
        self._after_waking_ns += ready_ns - sum(wait.preempted_ns for wait in waits)
        blocked = sorted((wait for wait in waits if wait.blocked_ns), key=lambda wait: wait.blocked_ns)
        for place, wait in enumerate(blocked):
            wait.preempted_ns = min(wait.blocked_ns, max(0, self._after_waking_ns) // (len(blocked) - place))
            wait.blocked_ns -= wait.preempted_ns
            self._after_waking_ns -= wait.preempted_ns
        if not self._out:  # or else a move to another core's queue may have counted a part of this wait early
            self._after_waking_ns = 0
        return _sum_short(waits)

    def finish(self, now_ns: int) -> list[Span]:
        if self._out:
            return _sum_short([_wait(self._out, now_ns)])
        return [] if self._has_run else _sum_short([_blocked(self._since_ns, now_ns)])

    def _pair(self, switches: Sequence[Switch]) -> Iterator[Span]:
        for switch in switches:
            if switch.time_ns <= self._since_ns:
                continue
            if not switch.is_out and self._out:
                yield _wait(self._out, switch.time_ns)
            elif not switch.is_out and not self._has_switched:  # it was off the CPU when the records began
                yield _blocked(self._since_ns, switch.time_ns)
            self._out, self._has_switched = switch if switch.is_out else None, True


def _wait(out: Switch, end_ns: int) -> Span:
    return (_preempted if out.is_preemption else _blocked)(out.time_ns, end_ns)


def _sum_short(waits: list[Span]) -> list[Span]:
    spans: list[Span] = []
    summing = False
    for wait in waits:
        woken_ns = wait.start_ns + wait.blocked_ns
        for part in (_blocked(wait.start_ns, woken_ns), _preempted(woken_ns, wait.end_ns)):
            if part.duration_ns <= 0:
                continue
            is_short = part.duration_ns < _OWN_ROW_NS
            if is_short and summing and part.end_ns - (last := spans[-1]).start_ns <= _LONGEST_SUM_NS:
                last.end_ns = part.end_ns
                last.preempted_ns += part.preempted_ns
                last.blocked_ns += part.blocked_ns
            else:
                spans.append(part)
            summing = is_short
    return spans


class WaitsFromTotals:
    """Time that the totals do not account for was spent blocked, or in a wait for a core that had not ended. So spans
    are held for a while, until a later reading can tell."""

    source = "schedstat"

    def __init__(self) -> None:
        self._held: list[Span] = []
        self._early_ready_ns = 0  # which did not fit in the time before it was read

    def add(self, before: Totals, now: Totals) -> list[Span]:
        span = Span(before.time_ns, now.time_ns)
        ready_ns = now.ready_ns - before.ready_ns + self._early_ready_ns
        off_ns = span.duration_ns - (now.running_ns - before.running_ns)
        span.preempted_ns = min(ready_ns, max(0, off_ns))
        span.blocked_ns = max(0, off_ns - ready_ns)
        self._early_ready_ns = self._correct(ready_ns - span.preempted_ns, max(0, -off_ns))
        if self._held and _is_idle(span) and _is_idle(last := self._held[-1]):
            self._held[-1] = _blocked(last.start_ns, span.end_ns)
        else:
            self._held.append(span)
        return self._release(now.time_ns - _CORRECTABLE_NS)

    def finish(self, now_ns: int) -> list[Span]:
        return self._release(now_ns)

    def _correct(self, ready_ns: int, running_ns: int) -> int:
        """Takes what was counted late out of the time that seemed blocked. Returns the wait that is left over."""
        for place in reversed(range(len(self._held)) if ready_ns or running_ns else ()):
            span = self._held[place]
            moved_ns = min(ready_ns, span.blocked_ns)
            ready_ns -= moved_ns
            if _is_idle(span) and 0 < moved_ns < span.blocked_ns:
                woken_ns = span.end_ns - moved_ns
                self._held[place : place + 1] = _blocked(span.start_ns, woken_ns), _preempted(woken_ns, span.end_ns)
                continue
            ran_ns = min(running_ns, span.blocked_ns - moved_ns)
            running_ns -= ran_ns
            span.preempted_ns += moved_ns
            span.blocked_ns -= moved_ns + ran_ns
        return ready_ns

    def _release(self, until_ns: int) -> list[Span]:
        count = sum(span.end_ns <= until_ns for span in self._held)
        spans, self._held = self._held[:count], self._held[count:]
        for span in spans:
            span.blocked_ns *= span.blocked_ns > _NOISE * span.duration_ns
        return spans


def _is_idle(span: Span) -> bool:
    return span.blocked_ns == span.duration_ns
