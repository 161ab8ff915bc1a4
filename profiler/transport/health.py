"""How a producer's ranks and devices are doing. Part of each status, so that a listener needs no history."""

from typing import Annotated, Literal, NamedTuple

import msgspec

MAX_TEXT = 256
MAX_MEMBERS = 4096
RECENT_STEPS = 32
MAX_STACKS, MAX_FRAMES = 6, 10  # of a rank, and of a stack

Amount = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Number = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Text = Annotated[str, msgspec.Meta(max_length=MAX_TEXT)]
Life = Literal["alive", "exited", "died"]


class Process(NamedTuple):
    """`died` is any end that skips the exit handlers."""

    pid: int
    rank_id: int
    life: Life
    callbacks_ns: int = 0  # the probe's mean time for an op; zero if unknown


StackFrame = tuple[Text, Amount, Text]  # file, line and function


class ThreadStack(msgspec.Struct, kw_only=True, omit_defaults=True, frozen=True):
    """Where one or more threads stand: the program's own frames and then a library's, outermost first."""

    kind: Text  # `main`, another `thread` of the rank's process, or one of a `worker` process
    state: Text
    blocked_in: Text = ""
    frames: Annotated[tuple[StackFrame, ...], msgspec.Meta(max_length=MAX_FRAMES)] = ()
    tid: Number = 0  # of the first
    count: Amount = 1


class RankHealth(msgspec.Struct, kw_only=True, omit_defaults=True, frozen=True):
    """The figures of a rank that has ended stay as they were at its end."""

    rank_id: Number
    pid: Number = 0
    life: Life = "alive"
    ended_ago_ns: Amount = 0
    idle_ns: Amount = 0  # since it last finished an op, a device task or a step. With no ops, since it ran
    last: Text = ""  # which that was
    inside: Text = ""  # the innermost op or call that has been open for long
    region: Text = ""  # the same for ranges
    awaiting: Text = ""  # a collective that it has joined and that has not completed
    awaiting_ns: Amount = 0
    step: Number | None = None  # the last to end
    step_ns: Amount = 0
    usual_step_ns: Amount = 0
    callbacks_ns: Amount = 0  # the probe's mean time for an op in that process, lately; zero if unknown
    stacks: Annotated[list[ThreadStack], msgspec.Meta(max_length=MAX_STACKS)] = []  # only while it stands still
    locked: bool = False  # its threads wait for each other, and not for work


class GpuReading(msgspec.Struct, kw_only=True, omit_defaults=True, frozen=True):
    """As the columns of `metrics`. None is unknown."""

    utilization_percent: Amount | None = None
    used_bytes: Amount | None = None
    power_watts: Amount | None = None
    power_limit_watts: Amount | None = None
    clock_mhz: Amount | None = None
    max_clock_mhz: Amount | None = None
    memory_clock_mhz: Amount | None = None
    temperature_celsius: Number | None = None
    throttle_reasons: Text | None = None


class ProcessReading(msgspec.Struct, kw_only=True, omit_defaults=True, frozen=True):
    """Likewise."""

    rank_id: Number = 0
    pid: Number = 0
    process: Text
    interval_ns: Amount
    cpu_ns: Amount
    cpu_percent: Amount
    resident_bytes: Amount | None = None
    read_bytes: Amount | None = None
    written_bytes: Amount | None = None
    disk_read_bytes: Amount | None = None
    disk_written_bytes: Amount | None = None


class DeviceHealth(msgspec.Struct, kw_only=True, omit_defaults=True, frozen=True):
    rank_id: Number
    runtime: Text
    ordinal: Number
    name: Text
    simulated: bool = False
    busy_ns: Amount | None = None  # in all
    busy_share: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None  # lately
    used_bytes: Amount | None = None
    memory_bytes: Amount | None = None
    reading: GpuReading | None = None  # the latest, while it is fresh


class JobHealth(msgspec.Struct, kw_only=True, omit_defaults=True, frozen=True):
    at_ns: Amount = 0  # by the producer's clock
    records: Amount = 0
    ranks: Annotated[list[RankHealth], msgspec.Meta(max_length=MAX_MEMBERS)] = []
    devices: Annotated[list[DeviceHealth], msgspec.Meta(max_length=MAX_MEMBERS)] = []
    processes: Annotated[list[ProcessReading], msgspec.Meta(max_length=MAX_MEMBERS)] = []
    steps_ns: Annotated[list[Amount], msgspec.Meta(max_length=RECENT_STEPS)] = []  # the lowest rank's latest

    def __deepcopy__(self, _memo: object) -> "JobHealth":
        return self  # never changed, and the consumer copies every status at every commit
