"""Tells a second run of a job from another rank or host of the first, when both give one session name.

Each run has a slot in its job: the rank that its launcher gave it, or else its host. A run repeats the job if others
have had its slot, and none of them ran at the same time.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

from optap.transport.packets import Ping
from optap.transport.status import MAX_SLOT, Status

_IN_JOB = (
    "RANK",
    "OPTAP_RANK",
    "NODE_RANK",
    "GROUP_RANK",
    "PET_NODE_RANK",
    "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMIX_RANK",
    "SLURM_PROCID",
    "SLURM_ARRAY_TASK_ID",
    "JOB_COMPLETION_INDEX",
)
_ON_HOST = "LOCAL_RANK"
_NUMBER = "[0-9]{1,7}"
_IN_COMMAND = re.compile(
    rf"(?<!\S)(--(?:node[-_]|machine[-_])?rank(?=[= ])|(?:{'|'.join((*_IN_JOB, _ON_HOST))})(?==)).({_NUMBER})(?![^\s;])"
)
_STILL_RUNNING = 2**63


def find_slot(host: str, command: Sequence[str], environment: Mapping[str, str]) -> str:
    """Such as "RANK=3" or "node7". Only ranks are taken from the command, so it holds no secret."""
    ranks = {
        name: environment[name] for name in (*_IN_JOB, _ON_HOST) if re.fullmatch(_NUMBER, environment.get(name, ""))
    }
    ranks |= _IN_COMMAND.findall(" ".join(command))
    where = [] if ranks.keys() - {_ON_HOST} else [host]
    return " ".join(where + [f"{name}={rank}" for name, rank in sorted(ranks.items())])[:MAX_SLOT]


class JobRun(NamedTuple):
    """Times are on its own host's clock, which the delays of a bus do not blur."""

    slot: str
    started_ns: int
    until_ns: int  # as far as is known

    @classmethod
    def of(cls, status: Status, shift_ns: int = 0) -> Self:
        until_ns = max(status.started_ns, status.collected_until_ns)
        return cls(status.slot or _older_slot(status), status.started_ns - shift_ns, until_ns - shift_ns)

    @classmethod
    def asking(cls, ping: Ping) -> Self:
        return cls(ping.slot, ping.time_ns - ping.age_ns, ping.ended_ns or _STILL_RUNNING)

    def overlaps(self, other: JobRun) -> bool:
        return self.started_ns <= other.until_ns and other.started_ns <= self.until_ns

    def repeats(self, others: Iterable[JobRun]) -> bool:
        in_slot = [other for other in others if self.slot and other.slot == self.slot]
        return bool(in_slot) and not any(map(self.overlaps, in_slot))


def _older_slot(status: Status) -> str:
    """Older sessions and spools name none, but they say which ranks were recorded."""
    ranks = sorted({rank.rank_id for rank in status.health.ranks} - {0})
    return " ".join([status.host, *map(str, ranks)])[:MAX_SLOT]
