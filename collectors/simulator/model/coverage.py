"""Keeps count of what had no cost model, so that it is never silently free."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable

_NAMES_KEPT, _NAMES_SHOWN, _LONGEST_NAME = 1000, 20, 100
_OTHERS = "others"


class ModelCoverage:
    def __init__(self, measure: str) -> None:
        self._measure = measure  # what the shares are of
        self.modelled = 0
        self.unmodelled: Counter[str] = Counter()

    def add_unmodelled(self, amounts: Iterable[tuple[Hashable, int]]) -> None:
        for name, amount in amounts:
            has_room = name in self.unmodelled or len(self.unmodelled) < _NAMES_KEPT
            self.unmodelled[str(name) if has_room else _OTHERS] += amount

    @property
    def total(self) -> int:
        return self.modelled + self.unmodelled.total()

    def warnings(self) -> list[str]:
        if not self.unmodelled:
            return []
        ranked = sorted(self.unmodelled.items(), key=lambda item: (-item[1], item[0]))
        listed = [f"{name[:_LONGEST_NAME]} {self._share(amount)}" for name, amount in ranked[:_NAMES_SHOWN]]
        if rest := ranked[_NAMES_SHOWN:]:
            listed.append(f"{len(rest):,} more {self._share(sum(amount for _, amount in rest))}")
        share = self._share(self.unmodelled.total())
        return [f"simulated time leaves out what has no cost model, {share} of {self._measure}: {', '.join(listed)}"]

    def _share(self, amount: int) -> str:
        share = amount / max(1, self.total)
        return f"{share:.1%}" if share >= 0.0005 else "<0.1%"
