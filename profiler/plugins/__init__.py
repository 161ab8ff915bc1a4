"""What a collector, an importer and a sink must do. Provisional: see docs/plugins.md."""

from __future__ import annotations

import sys
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from optap.errors import describe
from optap.util.text import valid

if TYPE_CHECKING:
    from optap.recording.duty import Duty
    from optap.records import Batch
    from optap.store.metadata import SessionInfo
    from optap.transport.health import GpuReading, Process, ProcessReading
    from optap.transport.status import BudgetAccount


@dataclass(frozen=True)
class Options:
    """What the user asked to have recorded."""

    shapes: bool = True
    stacks: bool = False
    sample_rate: float = 100  # of Python stacks, per second; zero for none
    paused: bool = False  # record only for captures, and for the duty cycle if there is one
    duty: Duty | None = None
    budget: float | None = None  # record a sample of the steps, at no more than this share of the program's time
    simulate: str | None = None  # the device to put in place of the real ones
    no_compute: bool = False  # the simulated device's tensors have shapes and no data
    ranks: int | None = None  # the size of the job that the one simulated process stands for
    sanitize: bool = False
    checks: Sequence[str] | None = None  # what to sanitize for; None is everything
    parent: int | None = None  # the process whose descendants are recorded; None is the collector's own


@dataclass
class Harvest:
    """What a collector has found since it was last asked."""

    batches: list[Batch] = field(default_factory=list)
    stuck: list[Batch] = field(default_factory=list)  # all ops, calls and ranges that have been open for long
    processes: list[Process] = field(default_factory=list)  # those just looked at; each end is told once
    process_readings: list[ProcessReading] = field(default_factory=list)  # the latest, for live views
    gpu_readings: dict[int, GpuReading] = field(default_factory=dict)  # likewise, by device
    paused: bool = False
    switched_ns: int = 0  # when `paused` last changed; zero if the source cannot pause
    budget: BudgetAccount | None = None
    more: bool = False  # ask again at once
    dropped: int = 0
    invalid: int = 0
    unrecorded: int = 0  # processes that ran PyTorch or a device runtime unseen; `warnings` names them
    warnings: list[str] = field(default_factory=list)  # shown, and kept in the session
    notices: list[str] = field(default_factory=list)  # only shown
    checks: tuple[str, ...] = ()  # the sanitizer's checks that the records are kept for
    interrupted: bool = False  # a process died in the middle of its work
    world_size: int = 0  # how many ranks the job has, recorded or not; zero if unknown
    silence: str | None = None  # why it found nothing; a warning, unless another source found something
    holds_back: bool = False  # some records are kept for a later harvest


class Source(Protocol):
    def collect(self, final: bool) -> Harvest:
        """Called on a worker thread many times a second. After `final`, called until `more` is false."""


@runtime_checkable
class Pausable(Protocol):
    """A source that `optap capture` can switch on."""

    can_pause: bool

    def record_for(self, seconds: float) -> None:
        """Zero pauses it again. Called on another thread than `collect`."""

    def is_at_rest(self) -> bool:
        """Whether it is paused and expects no more records. It is then collected only once a second."""


class Collector(Source, Protocol):
    """Records a program. Registered under ``optap.collectors``. A subclass needs only `collect`."""

    def __init__(self, options: Options) -> None:
        pass

    def prepare(self, environment: MutableMapping[str, str]) -> None:
        """Edits the environment that the program is about to get."""

    @staticmethod
    def attach(options: Options) -> AbstractContextManager[object]:
        """Records the calling process, which was already running when it got that environment."""
        return nullcontext()

    def close(self) -> None:
        """May be called twice."""


class Importer(Protocol):
    """Reads other tools' files. Registered under ``optap.importers``."""

    def __init__(self, paths: Sequence[Path]) -> None:
        """Raises OptapError unless it can read them."""

    @staticmethod
    def recognizes(paths: Sequence[Path]) -> bool: ...

    def harvests(self) -> Iterator[Harvest]: ...


class Sink(Protocol):
    """Receives a session. Registered under ``optap.sinks``, and built with the session's directory."""

    def commit(self, batches: list[Batch], info: SessionInfo) -> None:
        """Takes all of the batches, or raises and takes none."""

    def close(self) -> None: ...


FAILURES = (Exception, SystemExit)  # of another package's code


def blame(error: BaseException) -> str:
    """A plugin's error, with the last line that ran of the package which optap called."""
    import traceback

    culprit = place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == culprit or not (culprit or package == "optap" or package in sys.stdlib_module_names):
            culprit, place = package, f" ({type(error).__name__} at {frame.f_code.co_filename}:{line})"
    return valid(describe(error) + place)
