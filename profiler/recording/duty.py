"""A duty cycle: recording for N seconds in every M."""

from __future__ import annotations

from typing import NamedTuple

from optap.errors import OptapError

_SHORTEST_S, _LONGEST_S = 0.1, 86400


class Duty(NamedTuple):
    on_ns: int
    period_ns: int

    @classmethod
    def parse(cls, text: str) -> Duty:
        try:
            on_s, period_s = map(float, text.split("/"))
        except ValueError:
            raise OptapError(f"--duty takes N/M, for N seconds in every M, such as 5/300, not {text!r}") from None
        if not _SHORTEST_S <= on_s < period_s <= _LONGEST_S:
            raise OptapError(f"--duty N/M needs {_SHORTEST_S} <= N < M <= {_LONGEST_S}, not {text!r}")
        return cls(round(on_s * 1e9), round(period_s * 1e9))

    def phase(self, wall_ns: int) -> tuple[bool, int]:
        """Whether to record now, and for how much longer that holds. Counted from the epoch, so all hosts agree."""
        elapsed_ns = wall_ns % self.period_ns
        is_on = elapsed_ns < self.on_ns
        return is_on, (self.on_ns if is_on else self.period_ns) - elapsed_ns
