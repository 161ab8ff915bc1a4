"""What is known about a session besides its records."""

import re
from typing import Annotated, Literal

import msgspec

from optap.masking import mask_command
from optap.vitals import Vitals

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]

# Ids are renumbered in blocks, so that neither producers nor ids per producer need a fixed share of 2**53.
ID_BLOCK_BITS = 32

_DEVICE_LAG_NS = 300_000_000  # runtimes hand over finished work a few times a second

# Safe as a file name and as one level of an MQTT topic.
NAME_PATTERN = re.compile(r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,127}\Z")
Name = Annotated[str, msgspec.Meta(pattern=NAME_PATTERN.pattern)]

MAX_SLOT = 256
Slot = Annotated[str, msgspec.Meta(max_length=MAX_SLOT)]


class Status(msgspec.Struct, kw_only=True):
    """A producer's account of itself. Counts are totals, so each status replaces the one before."""

    host: str = ""
    slot: Slot = ""  # its place in the job, which a second run of the job takes again
    command: list[str] = []  # empty in a status that leaves it as it was
    full_command: bool = False  # the user asked for it to be kept unmasked
    state: Literal["running", "finished", "interrupted"] = "running"
    exit_status: int | None = None  # negative for a signal
    started_ns: Count = 0
    collected_until_ns: Count = 0  # every record made before this time precedes this status
    paused: bool = False
    switched_ns: Count = 0  # when `paused` last changed; zero for a job that records throughout
    dropped: Count = 0
    invalid: Count = 0
    unrecorded: Count = 0  # processes that ran PyTorch or a device runtime unseen; the warnings name them
    world_size: Count = 0  # how many ranks the job has, recorded or not; zero if unknown
    checks: list[str] = []  # the sanitizer's checks that it records for
    warnings: list[str] = []
    stuck: dict[str, list[dict[str, int | bool | str | None]]] = {}  # by frame: rows that have been open for long
    vitals: Vitals = Vitals()

    def __post_init__(self) -> None:
        """Also runs on decoding, which masks what older sessions, spools and producers hold whole."""
        if self.command and not self.full_command:
            self.command = mask_command(self.command)


def has_device_work_until(status: Status, moment_ns: int) -> bool:
    """Whether all that was finished by then precedes this status, or the producer has ended."""
    return status.state != "running" or status.collected_until_ns >= moment_ns + _DEVICE_LAG_NS


class Clock(msgspec.Struct, frozen=True):
    """The daemon's clock less a producer's. The truth is within `uncertainty_ns` of it."""

    offset_ns: Annotated[int, msgspec.Meta(ge=-(2**61), le=2**61)]
    uncertainty_ns: Count


class Producer(msgspec.Struct, kw_only=True):
    """The consumer's account of one producer."""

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
    producers: dict[str, Producer] = {}
    unwritten: Count = 0  # records that reached the consumer but not the disk
    rejected_packets: Count = 0
    skipped: Count = 0  # packet kinds and columns from a newer producer
    warnings: list[str] = []

    @property
    def running(self) -> bool:
        """By its producers' last word. One that was killed never said otherwise."""
        return any(status.state == "running" for status in self._statuses)

    @property
    def has_ended(self) -> bool:
        """Well or badly. A session that no producer has reached yet has not."""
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
