"""How much of the machine's CPU a process may use. None where that is unknown, as after the process has ended."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path


def allowed_cores(pid: int) -> int | None:
    with suppress(OSError, OverflowError):
        return len(os.sched_getaffinity(pid))
    return None


def quota_millicores(pid: int, root: Path = Path("/")) -> int | None:
    """The tightest limit of its cgroup and those above it. None also if there is none."""
    quotas = []
    for line in _read(root / f"proc/{pid}/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container may see only its own group, mounted as the root.
        for folder in (Path(group), *Path(group).parents):
            files = root / "sys/fs/cgroup" / controllers / str(folder).lstrip("/")
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            with suppress(ValueError):  # no such file, or "max"
                quota_us, period_us = map(int, " ".join(_read(files / name) for name in names).split())
                quotas += [1000 * quota_us // period_us] * (quota_us > 0)
    return min(quotas, default=None)


def _read(file: Path) -> str:
    with suppress(OSError):
        return file.read_text(errors="replace")
    return ""
