"""Chooses the processes to examine, each with one of its devices."""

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


class ExaminedProcess(NamedTuple):
    rank: int
    pid: int
    device: pd.Series[Any] | None  # its accelerator's row in the devices frame, or None if it runs on the CPU


def find_processes(scope: Scope) -> list[ExaminedProcess]:
    """Leaves out processes that only serve another of their rank, as a loader's do."""
    query = scope.query
    devices = read(query, DEVICES, *_DEVICE_COLUMNS)
    accelerators = devices[devices["runtime"] != "host"].drop_duplicates("device").set_index("device", drop=False)
    tasks = read_tasks(query, *PROCESS, "device", "timing")
    tasks = tasks[tasks["device"].isin(accelerators.index) & (tasks["timing"] != "enqueue")].drop_duplicates("device")
    ranges = read(query, RANGES, *PROCESS, "name")
    loading = ranges[matches(ranges["name"], matcher(Role.FETCH_FROM_WORKERS))]
    users = tasks[[*PROCESS, "device"]].to_numpy().tolist()
    processes = [ExaminedProcess(rank, pid, accelerators.loc[device]) for rank, pid, device in users]
    for rows in (read(query, STEPS, *PROCESS), loading, read(query, OPS, *PROCESS)):
        if scope.asked.devices is not None:
            rows = rows[rows["rank_id"].isin(devices.loc[devices["runtime"] == "host", "rank_id"])]
        rows = rows[~rows["rank_id"].isin([process.rank for process in processes])]
        processes += [ExaminedProcess(rank, pid, None) for rank, pid in rows[PROCESS].value_counts().index]
    return sorted(processes, key=lambda process: process.rank)


def choose_processes(processes: list[ExaminedProcess], ranks: pd.DataFrame, most: int) -> list[ExaminedProcess]:
    """The stragglers first, since they decide the job's speed, then others spread evenly over the ranks."""
    late = set(ranks.loc[ranks["straggler"].astype(bool), "rank_id"])
    evenly = np.linspace(0, len(processes) - 1, min(most, len(processes))).round().astype(int).tolist()
    order = dict.fromkeys([*(at for at, process in enumerate(processes) if process.rank in late), *evenly])
    return [processes[at] for at in list(order)[:most]]
