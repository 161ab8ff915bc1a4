"""What is known about a session besides its records."""

import secrets
import time
from typing import Literal

import msgspec

from optap.transport.status import BudgetAccount, Clock, Count, Status

# Ids are renumbered in blocks, so that neither producers nor ids per producer need a fixed share of 2**53.
ID_BLOCK_BITS = 32


def new_session_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


class ProducerInfo(msgspec.Struct, kw_only=True):
    """What the consumer knows of one producer."""

    status: Status = msgspec.field(default_factory=Status)
    sequence: Count = 0  # the last packet taken in
    id_blocks: dict[int, Count] = {}  # the producer's numbering to the session's, as is devices
    devices: dict[int, Count] = {}
    rows: Count = 0  # in the packets up to `sequence`
    unwritten: Count = 0  # those of the session's that are known to be among them
    clock: Clock | None = None  # the latest estimate
    shift_ns: int = 0  # what has been added to its times

    def session_id(self, own_id: int) -> int:
        block, offset = divmod(own_id, 1 << ID_BLOCK_BITS)
        return self.id_blocks.get(block, block) << ID_BLOCK_BITS | offset


class SessionInfo(msgspec.Struct, kw_only=True):
    name: str
    producers: dict[str, ProducerInfo] = {}
    unwritten: Count = 0  # records that reached the consumer but not the disk
    rejected_packets: Count = 0
    skipped: Count = 0  # packet kinds and columns from a newer producer
    warnings: list[str] = []

    @property
    def running(self) -> bool:
        """By its producers' last status, which stays "running" if one was killed."""
        return any(status.state == "running" for status in self._statuses)

    @property
    def has_ended(self) -> bool:
        """With or without an error. A session that no producer has reached yet has not."""
        return bool(self.producers) and not self.running

    @property
    def finished(self) -> bool:
        """Whether it is whole: every producer ended by itself, and no process went unrecorded."""
        return self.has_ended and not self.interrupted and not self.unrecorded

    @property
    def interrupted(self) -> bool:
        return any(status.state == "interrupted" for status in self._statuses)

    @property
    def outcome(self) -> Literal["finished", "incomplete", "interrupted"]:
        """Of a session that has ended."""
        return "interrupted" if self.interrupted else "incomplete" if self.unrecorded else "finished"

    @property
    def unrecorded(self) -> int:
        return sum(status.unrecorded for status in self._statuses)

    @property
    def world_size(self) -> int:
        return max((status.world_size for status in self._statuses), default=0)

    @property
    def budgets(self) -> list[BudgetAccount]:
        """Empty unless only a sample of the run was recorded."""
        return [status.budget for status in self._statuses if status.budget]

    @property
    def dropped(self) -> int:
        return self.unwritten + sum(status.dropped for status in self._statuses)

    @property
    def invalid(self) -> int:
        return sum(status.invalid for status in self._statuses)

    @property
    def all_warnings(self) -> list[str]:
        from_producers = [warning for status in self._statuses for warning in status.warnings]
        return list(dict.fromkeys(from_producers + self.warnings))

    @property
    def _statuses(self) -> list[Status]:
        return [producer.status for producer in self.producers.values()]
