"""What a producer says of itself beside its records."""

import re
from typing import Annotated, Literal

import msgspec

from optap.transport.health import JobHealth
from optap.util.masking import mask_command

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1e18)]  # bounds keep out NaN, which JSON cannot store

LONGEST_INTERVAL_NS = 9 * 10**9  # between statuses, under a budget
_DEVICE_LAG_NS = 300_000_000  # runtimes hand over finished work a few times a second

# Safe as a file name and as one level of an MQTT topic.
NAME_PATTERN = re.compile(r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,127}\Z")
Name = Annotated[str, msgspec.Meta(pattern=NAME_PATTERN.pattern)]

MAX_SLOT = 256
Slot = Annotated[str, msgspec.Meta(max_length=MAX_SLOT)]


class BudgetAccount(msgspec.Struct, kw_only=True):
    """What optap has cost a job under `--budget`. Shares are fractions, and the totals leave out optap's own start."""

    budget: Share
    elapsed_ns: Count = 0
    own_cpu_ns: Count = 0
    added_ns: Count = 0  # inside the program
    slowdown: Share = 0  # of recorded work, as best known
    measured: Annotated[float, msgspec.Meta(ge=-1e18, le=1e18)] | None = None  # the same, by comparing steps alone
    error: Share = 0  # of that

    @property
    def spent(self) -> float | None:
        """None in the first seconds."""
        return (self.own_cpu_ns + self.added_ns) / self.elapsed_ns if self.elapsed_ns else None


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
    budget: BudgetAccount | None = None
    dropped: Count = 0
    invalid: Count = 0
    unrecorded: Count = 0  # processes that ran PyTorch or a device runtime unseen; the warnings name them
    world_size: Count = 0  # how many ranks the job has, recorded or not; zero if unknown
    checks: list[str] = []  # the sanitizer's checks that it records for
    warnings: list[str] = []
    stuck: dict[str, list[dict[str, int | bool | str | None]]] = {}  # by frame: rows that have been open for long
    health: JobHealth = msgspec.field(default=JobHealth(), name="vitals")  # as it is sent and stored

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
