"""A budget for overhead: what optap has cost so far, and how likely the next step should therefore be recorded."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from optap.errors import OptapError
from optap.transport.status import BudgetAccount

SAMPLING_SHARE = 0.02  # of a core: the most that stack samples take while a step is recorded

_AIM = 0.85  # of the budget. The rest is for chance, and for errors of measurement
_MOST_CHANCE = 0.875  # some steps stay unrecorded, to be compared with
_HORIZON_NS = 10 * 10**9  # in which a debt is repaid, or savings are spent
_BASELINE_STEPS, _LEAST_WINDOWS, _MOST_WINDOWS = 5, 5, 256

# Where nothing has been measured yet: the share of the time that is always spent, and what recording adds to a step.
_FIRST_BASE, _FIRST_PRICE = 0.008, 1.0
# In the program, for an event and for telling of a step; and in optap's process, for an event.
_EVENT_NS, _STEP_NS, _STORING_NS = 1000, 20_000, 600


def parse_budget(text: str) -> float:
    """As a share of the program's time."""
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 < percent <= 100:
        raise OptapError(f"--budget takes a percentage above 0 and up to 100, such as 2%, not {text!r}")
    return percent / 100


class Round(NamedTuple):
    """What has happened since the last one."""

    elapsed_ns: int
    own_cpu_ns: int
    steps: Iterable[tuple[int, bool]] = ()  # of one process, in order: the duration, and whether it was recorded
    recorded_ns: int = 0  # of that process, in steps or not
    events: int = 0  # of that process
    all_events: int = 0


class StepCost:
    """What recording adds to a step. The machine's speed drifts, so each is compared with the steps just before."""

    def __init__(self) -> None:
        self._unrecorded: deque[int] = deque(maxlen=_BASELINE_STEPS)
        self._in_a_row, self._in_a_row_ns = 0, 0
        self._shares: deque[float] = deque(maxlen=_MOST_WINDOWS)

    def add(self, duration_ns: int, is_recorded: bool) -> None:
        if is_recorded:
            self._in_a_row, self._in_a_row_ns = self._in_a_row + 1, self._in_a_row_ns + duration_ns
            return
        if self._in_a_row and len(self._unrecorded) > 2:  # so that the first step, which is long, is not the median
            # The next step counts too: it finds the caches cold, or makes up time while the device is still busy.
            usual_ns = max(1, statistics.median(self._unrecorded))
            self._shares.append(((self._in_a_row_ns + duration_ns) / usual_ns - 1) / self._in_a_row - 1)
        self._in_a_row = self._in_a_row_ns = 0
        self._unrecorded.append(duration_ns)

    def measured(self) -> tuple[float, float] | None:
        """As a share of an unrecorded step, with about twice its standard error, and more while there are few."""
        if len(self._shares) < _LEAST_WINDOWS:
            return None
        low, median, high = statistics.quantiles(self._shares)
        return median, 1.86 * (high - low) / math.sqrt(len(self._shares) - _LEAST_WINDOWS + 1)


def _own_cost_ns(recorded_ns: float, events: float) -> float:
    """A guess at the part of optap's CPU time that is due to recording. The rest is taken to be spent in any case."""
    return 0.75 * SAMPLING_SHARE * recorded_ns + _STORING_NS * events


class Governor:
    """Counts all of optap's CPU time as the program's loss, which it is on a machine with no core to spare."""

    def __init__(self, budget: float) -> None:
        self.account = BudgetAccount(budget=budget)
        self.chance = min(max(0.0, _AIM * budget - _FIRST_BASE) / _FIRST_PRICE, _MOST_CHANCE)
        self._step_cost = StepCost()
        self._balance_ns = 0.0
        self._base: float | None = None
        self._recorded_ns = self._events = self._all_events = 0.0  # mostly of late

    @property
    def can_follow_up(self) -> bool:
        """On a slow step, which is worth a debt."""
        return self.account.budget > (self._base or _FIRST_BASE) and self._balance_ns > -self._most_savings_ns

    @property
    def _most_savings_ns(self) -> float:
        return self.account.budget * _HORIZON_NS

    def take(self, news: Round) -> None:
        steps = 0
        for duration_ns, is_recorded in news.steps:
            self._step_cost.add(duration_ns, is_recorded)
            steps += 1
        if news.events or news.recorded_ns:
            self._recorded_ns = 0.8 * self._recorded_ns + news.recorded_ns
            self._events, self._all_events = 0.8 * self._events + news.events, 0.8 * self._all_events + news.all_events
        slowdown = self._slowdown()
        added_ns = news.recorded_ns * slowdown / (1 + slowdown)
        storing_ns = min(_own_cost_ns(news.recorded_ns, news.all_events), news.own_cpu_ns)
        base_ns = news.own_cpu_ns - storing_ns + _STEP_NS * steps
        allowed = _AIM * self.account.budget
        earned_ns = max(0, allowed * news.elapsed_ns - base_ns)
        self._balance_ns = min(self._balance_ns + earned_ns - added_ns - storing_ns, self._most_savings_ns)
        if news.elapsed_ns:
            self._note_costs(news, round(added_ns) + _STEP_NS * steps, base_ns / news.elapsed_ns)
        self.account.slowdown = slowdown
        if self._events and self._recorded_ns:
            price = slowdown + _own_cost_ns(self._recorded_ns, self._all_events) * (1 + slowdown) / self._recorded_ns
            spare = allowed - (self._base or _FIRST_BASE) + self._balance_ns / _HORIZON_NS
            self.chance = min(max(0.0, spare) / price, _MOST_CHANCE)

    def _note_costs(self, news: Round, added_ns: int, base: float) -> None:
        self.account.elapsed_ns += news.elapsed_ns
        self.account.own_cpu_ns += news.own_cpu_ns
        self.account.added_ns += added_ns
        weight = min(news.elapsed_ns / _HORIZON_NS, 1)
        self._base = (1 - weight) * (self._base or _FIRST_BASE) + weight * base

    def _slowdown(self) -> float:
        """Of recorded work. A measurement that is lost in its noise only bounds the guess from the count of events."""
        guessed_ns = min(_EVENT_NS * self._events, self._recorded_ns / 2)
        guess = guessed_ns / max(self._recorded_ns - guessed_ns, 1)
        if not (measured := self._step_cost.measured()):
            return guess
        self.account.measured, self.account.error = share, error = measured
        return share if error < share else min(max(guess, share - error / 2), max(share, 0) + error)
