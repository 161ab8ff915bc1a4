"""Each device's idle time by the explanation's causes. The rest of a long session is summed, and not explained."""

from __future__ import annotations

import pandas as pd

from optap.analysis.activity import ProcessActivity
from optap.analysis.explain.explanation import Explanation, explain_process
from optap.analysis.explain.pieces import CAUSES
from optap.analysis.idle import idle_by_launch
from optap.analysis.scope import MOST_EXAMINED, Scope, choose_scope, find_processes
from optap.analysis.windows import observed
from optap.query.columns import read_tasks
from optap.query.intervals import Intervals, bounds
from optap.query.query import Query
from optap.query.rows import Filtered

CAUSE_COLUMNS = {cause: f"cause_{cause}_ns" for cause in CAUSES if cause not in ("compute", "copy")}

_MOST_DEVICES = 16
_TIMES = ["start_ns", "duration_ns"]


class IdleTime:
    """The idle pieces of a scope's devices. One whose explanation has been noted is not explained again."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._pieces: dict[int, pd.DataFrame] = {}

    def note(self, found: Explanation) -> None:
        if (device := found.activity.device) is not None:
            self._pieces[int(device["device"])] = found.pieces.loc[~found.pieces["busy"], [*_TIMES, "cause"]]

    def by_device(self) -> dict[int, pd.DataFrame]:
        for process in find_processes(self.scope):
            is_new = process.device is not None and process.device["device"] not in self._pieces
            if is_new and len(self._pieces) < _MOST_DEVICES:
                self.note(explain_process(ProcessActivity(self.scope, process)))
        return self._pieces


def idle_summary(query: Query, explained: IdleTime | None = None) -> pd.DataFrame:
    """CAUSE_COLUMNS and `unexamined_ns` add up to `idle_ns`."""
    rows = idle_by_launch(query).set_index("device")
    rows[list(CAUSE_COLUMNS.values())] = 0
    idle = (explained or IdleTime(choose_scope(query, MOST_EXAMINED))).by_device() if rows["idle_ns"].any() else {}
    if idle:
        # The breakdown's idle time lies between a device's tasks, whichever steps launched those.
        near = Intervals.of(pd.concat([pieces[_TIMES] for pieces in idle.values()]))
        tasks = read_tasks(Filtered(query, _TIMES, lambda table: near.within(*bounds(table)) > 0), "device", *_TIMES)
        windows = observed(query, ["device"])
        for device, pieces in idle.items():
            own = rows.loc[[device]]
            span = windows[device,] if windows else Intervals.between(own["first_ns"], own["last_ns"])
            counted_ns = (span - Intervals.of(tasks[tasks["device"] == device])).within(*bounds(pieces))
            for cause, column in CAUSE_COLUMNS.items():
                rows.loc[device, column] = counted_ns[pieces["cause"] == cause].sum()
    rows["unexamined_ns"] = rows["idle_ns"] - rows[list(CAUSE_COLUMNS.values())].sum(axis=1)
    return rows.drop(columns=["first_ns", "last_ns"]).reset_index()
