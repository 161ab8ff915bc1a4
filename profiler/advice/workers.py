"""Chooses whose timelines to examine."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from optap.advice.scope import Scope
from optap.frameworks.framework import Role
from optap.frameworks.ops import matcher
from optap.query.columns import read, read_tasks
from optap.query.filters import PROCESS
from optap.query.grouping import matches
from optap.records import DEVICES, OPS, RANGES, STEPS

_DEVICE_COLUMNS = ("device", "name", "vendor", "family", "runtime", "cores", "memory_bytes", "simulated", "rank_id")


class Worker(NamedTuple):
    rank: int
    pid: int
    device: pd.Series[Any] | None  # its accelerator's row in the devices frame, or None if it works on the CPU


def find_workers(scope: Scope) -> list[Worker]:
    """Leaves out processes that only serve another of their rank, as a loader's do."""
    view = scope.query
    devices = read(view, DEVICES, *_DEVICE_COLUMNS)
    accelerators = devices[devices["runtime"] != "host"].drop_duplicates("device").set_index("device", drop=False)
    tasks = read_tasks(view, *PROCESS, "device", "timing")
    tasks = tasks[tasks["device"].isin(accelerators.index) & (tasks["timing"] != "enqueue")].drop_duplicates("device")
    ranges = read(view, RANGES, *PROCESS, "name")
    loading = ranges[matches(ranges["name"], matcher(Role.FETCH_FROM_WORKERS))]
    users = tasks[[*PROCESS, "device"]].to_numpy().tolist()
    workers = [Worker(rank, pid, accelerators.loc[device]) for rank, pid, device in users]
    for rows in (read(view, STEPS, *PROCESS), loading, read(view, OPS, *PROCESS)):
        if scope.asked.devices is not None:
            rows = rows[rows["rank_id"].isin(devices.loc[devices["runtime"] == "host", "rank_id"])]
        rows = rows[~rows["rank_id"].isin([worker.rank for worker in workers])]
        workers += [Worker(rank, pid, None) for rank, pid in rows[PROCESS].value_counts().index]
    return sorted(workers, key=lambda worker: worker.rank)


def spread(workers: list[Worker], ranks: pd.DataFrame, most: int) -> list[Worker]:
    """The stragglers first, whose findings decide the job's pace, then others from end to end."""
    late = set(ranks.loc[ranks["straggler"].astype(bool), "rank_id"])
    evenly = np.linspace(0, len(workers) - 1, min(most, len(workers))).round().astype(int).tolist()
    order = dict.fromkeys([*(at for at, worker in enumerate(workers) if worker.rank in late), *evenly])
    return [workers[at] for at in list(order)[:most]]
